# benchharness sweep initializers
description: Does the initializer of a deep MLP still matter once the optimizer is tuned for it?
num_trials: 6
num_studies: 6  # Each repeat is one sample, and three are too few to correct for 15 pairs.
num_seeds: 3

workloads:
  deep_digits_mlp:
    model: fully_connected
    dataset: digits
    hparam_overrides: {hid_sizes: [32, 32, 32, 32, 32, 32, 32, 32], batch_size: 64}
    num_train_steps: 300
    eval_frequency: 10
    eval_batch_size: 300
    target: {metric: valid/error_rate, mode: below}

initializers:
  - noop
  - variance_scaling
  - {name: orthogonal, hparam_overrides: {init_gain: 1.414}}

algorithms:
  momentum:
    hparam_overrides: {optimizer: momentum, lr_hparams.schedule: cosine}
    search_space:
      lr_hparams.base_lr: {min: 0.003, max: 0.3, scaling: log}
  adam:
    hparam_overrides: {optimizer: adam, lr_hparams.schedule: cosine}
    search_space:
      lr_hparams.base_lr: {min: 0.0005, max: 0.05, scaling: log}
