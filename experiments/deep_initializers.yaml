# Copy this file into a folder with data/fashion-mnist/ (the four IDX files).
# Then: benchharness sweep deep_initializers.yaml
description: In a deep MLP without normalization, does the start matter once training is tuned for it?
keep_checkpoints: selected

workloads:
  with_momentum: &deep_mlp
    model: fully_connected
    dataset: fashion_mnist
    data_dir: data/fashion-mnist
    hparam_overrides:
      optimizer: momentum
      batch_size: 64
      hid_sizes: &layers [32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32]
    num_train_steps: 500
    eval_frequency: 250
    eval_batch_size: 1000
    eval_train_num_batches: 0
    target: {metric: valid/error_rate, mode: below}
  with_adamw:
    <<: *deep_mlp
    hparam_overrides: {optimizer: adam, batch_size: 64, hid_sizes: *layers}

algorithms:
  lecun: {initializer: noop}  # The model's own start.
  he: {initializer: variance_scaling}
  orthogonal: {initializer: orthogonal, hparam_overrides: {init_gain: 1.414}}
  lsuv: {initializer: lsuv}
  meta_init: {initializer: meta_init}
