# Copy this file into a folder with data/fashion-mnist/ (the four IDX files).
# Then: benchharness sweep deep_initializers.yaml
description: In a deep MLP without normalization, does the start matter once AdamW is tuned for it?
pack: auto
keep_checkpoints: selected

workloads:
  deep_mlp:
    model: fully_connected
    dataset: fashion_mnist
    data_dir: data/fashion-mnist
    hparam_overrides:
      batch_size: 64
      hid_sizes: [32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32, 32]
    num_train_steps: 500
    eval_frequency: 500
    eval_batch_size: 1000
    eval_train_num_batches: 0
    target: {metric: valid/error_rate}

algorithms: [adamw]
# noop is Flax's own start. lsuv and meta_init fit here too, but take several seconds a trial.
initializers: [noop, variance_scaling, orthogonal]
