# benchharness sweep speedup
description: How much less data than AdamW does Muon need, and does that last as an MLP gets wider?
num_trials: 12
num_studies: 3
pack: auto
keep_checkpoints: selected

workloads:
  digits_mlp:
    model: fully_connected
    dataset: digits
    hparam_overrides: {batch_size: 16}
    scales:
      small: {hid_sizes: [32, 32]}
      medium: {hid_sizes: [64, 64]}
      large: {hid_sizes: [128, 128]}
    # Short, since the digits are few, and longer runs would repeat them many times.
    budgets: [20, 40]
    baseline_budgets: [80, 160]
    eval_frequency: 20
    eval_batch_size: 300
    target: {metric: valid/ce_loss, mode: below}

algorithms: [adamw, muon]
