# The study in study_format_1/ and study_format_2/.
# One point diverged, and the first retest stopped at step 5.
num_trials: 2
num_seeds: 2
workloads:
  w:
    hparam_overrides: {hid_sizes: []}
    num_train_steps: 10
    target: {metric: valid/ce_loss, mode: below}
algorithms:
  sgd:
    hparam_overrides: {optimizer: sgd}
    search_space: {lr_hparams.base_lr: {feasible_points: [1.0e+30, 0.5]}}
