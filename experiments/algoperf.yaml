# Copy this file into a folder with data/ (see docs/how-to/algoperf.md), and put in your own algorithms.
# Then: benchharness sweep algoperf.yaml --phase=tune && benchharness report runs/algoperf
# No full run of it has been made. That page lists how it differs from AlgoPerf, and the comments add details.
description: AlgoPerf's nine workloads, with 3 repeats of 5 trials, by time to the validation target.
search: halton
num_trials: 5
num_studies: 3
num_seeds: 1

workloads:
  # Dropout (0 in both) follows every hidden layer of the top MLP, and in AlgoPerf only the last.
  criteo1tb:
    hparam_file: algoperf_criteo
    data_dir: data/criteo
    num_train_steps: 10666
    eval_frequency: 200
    eval_train_num_batches: 0
    target: {metric: valid/ce_loss, mode: below, value: 0.123735, objective: time}
    early_stopping_target_name: valid/ce_loss
    early_stopping_target_value: 0.123735
    early_stopping_mode: below
  # The train/ columns use the mask of evaluation.
  fastmri:
    hparam_file: algoperf_fastmri
    data_dir: data/fastmri
    num_train_steps: 18094
    eval_frequency: 400
    eval_train_num_batches: 0
    target: {metric: valid/ssim, mode: above, value: 0.723653, objective: time}
    early_stopping_target_name: valid/ssim
    early_stopping_target_value: 0.723653
    early_stopping_mode: above
  imagenet_resnet:
    hparam_file: algoperf_resnet
    data_dir: data/imagenet
    num_train_steps: 195999
    eval_frequency: 2000
    eval_train_num_batches: 0
    target: {metric: valid/error_rate, mode: below, value: 0.22569, objective: time}
    early_stopping_target_name: valid/error_rate
    early_stopping_target_value: 0.22569
    early_stopping_mode: below
  # The sinusoids have slightly other wavelengths, and the MLP has no dropout inside (0 in both).
  imagenet_vit:
    hparam_file: algoperf_vit
    data_dir: data/imagenet
    num_train_steps: 167999
    eval_frequency: 2000
    eval_train_num_batches: 0
    target: {metric: valid/error_rate, mode: below, value: 0.22691, objective: time}
    early_stopping_target_name: valid/error_rate
    early_stopping_target_value: 0.22691
    early_stopping_mode: below
  # In both speech workloads, token 0 is only the blank, and 20 s are 2,000 frames instead of 1,998.
  librispeech_conformer:
    hparam_file: algoperf_conformer
    data_dir: data/LibriSpeech
    num_train_steps: 76000
    eval_frequency: 2000
    eval_train_num_batches: 0
    target: {metric: valid/wer, mode: below, value: 0.085884, objective: time}
    early_stopping_target_name: valid/wer
    early_stopping_target_value: 0.085884
    early_stopping_mode: below
  librispeech_deepspeech:
    hparam_file: algoperf_deepspeech
    data_dir: data/LibriSpeech
    num_train_steps: 38400
    eval_frequency: 1000
    eval_train_num_batches: 0
    target: {metric: valid/wer, mode: below, value: 0.119936, objective: time}
    early_stopping_target_name: valid/wer
    early_stopping_target_value: 0.119936
    early_stopping_mode: below
  # A node sums only its incoming edges. A batch has exactly 512 graphs, and in AlgoPerf up to 512.
  ogbg:
    hparam_file: algoperf_ogbg
    data_dir: data/tfds
    num_train_steps: 52000
    eval_frequency: 1000
    eval_train_num_batches: 0
    target: {metric: valid/average_precision, mode: above, value: 0.28098, objective: time}
    early_stopping_target_name: valid/average_precision
    early_stopping_target_value: 0.28098
    early_stopping_mode: above
  # The longest wavelength of the sinusoids is 1.8% shorter, and pairs with an empty side are left out.
  wmt:
    hparam_file: algoperf_wmt
    data_dir: data/tfds
    num_train_steps: 120000
    eval_frequency: 2000
    eval_train_num_batches: 0
    target: {metric: valid/bleu, mode: above, value: 30.8491, objective: time}
    early_stopping_target_name: valid/bleu
    early_stopping_target_value: 30.8491
    early_stopping_mode: above
  # No token is skipped between examples. AlgoPerf's target was 22.432 at its commit 4c37f2aa.
  finewebedu_lm:
    hparam_file: algoperf_lm
    data_dir: data/fineweb_edu
    num_train_steps: 72000
    eval_frequency: 3000
    eval_train_num_batches: 0
    target: {metric: valid/perplexity, mode: below, value: 22.2995, objective: time}
    early_stopping_target_name: valid/perplexity
    early_stopping_target_value: 22.2995
    early_stopping_mode: below

# The rules give an algorithm one fixed space for all workloads, so these do not use `auto`.
# Each sets beta2, since only adam would inherit the recipes' opt_hparams.
algorithms:
  adamw:
    hparam_overrides: {optimizer: adam, opt_hparams.beta2: 0.98}
    search_space:
      lr_hparams.base_lr: {min: 2e-4, max: 5e-3, scaling: log}
      opt_hparams.weight_decay: {min: 1e-2, max: 0.5, scaling: log}
      opt_hparams.beta1: {min: 0.8, max: 0.98, scaling: one_minus_log}
  nadamw:
    hparam_overrides: {optimizer: nadamw, opt_hparams.beta2: 0.98}
    search_space:
      lr_hparams.base_lr: {min: 2e-4, max: 5e-3, scaling: log}
      opt_hparams.weight_decay: {min: 1e-2, max: 0.5, scaling: log}
      opt_hparams.beta1: {min: 0.8, max: 0.98, scaling: one_minus_log}
