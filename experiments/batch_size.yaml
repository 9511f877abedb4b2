# benchharness sweep batch_size
description: How much do larger batches reduce the steps to a target, when each size is tuned separately?
num_trials: 10
num_studies: 3
num_seeds: 2

workloads:
  digits_mlp:
    model: fully_connected
    dataset: digits
    hparam_overrides: {hid_sizes: [64]}
    vary: {batch_size: [4, 16, 64, 256]}
    num_train_steps: 1000
    eval_frequency: 5
    eval_batch_size: 300
    target: {metric: valid/error_rate, value: 0.05, mode: below, objective: steps}
    # Trials are compared by their steps to the target, so each stops when it gets there.
    early_stopping_target_name: valid/error_rate
    early_stopping_target_value: 0.05
    early_stopping_mode: below

algorithms:
  sgd:
    hparam_overrides: {optimizer: sgd}
    search_space:
      lr_hparams.base_lr: {min: 0.01, max: 3, scaling: log}
  adam:
    hparam_overrides: {optimizer: adam}
    search_space:
      lr_hparams.base_lr: {min: 0.001, max: 0.3, scaling: log}
