# benchharness sweep quickstart
description: Momentum, Adam, Muon and Shampoo on a small MLP, each with the same tuning budget.
num_trials: 12
num_studies: 3
pack: auto
keep_checkpoints: selected

workloads:
  digits_mlp:
    model: fully_connected
    dataset: digits
    hparam_overrides: {hid_sizes: [64, 64], batch_size: 64}
    num_train_steps: 200
    eval_frequency: 4
    eval_batch_size: 300
    target: {metric: valid/error_rate, value: 0.03, mode: below, objective: steps}

algorithms: [momentum, adam, muon, shampoo]
