# Copy this file into a folder with data/novels/, which holds train.txt, val.txt and test.txt.
# Then: benchharness sweep scaling_small.yaml
description: How much less text than AdamW do Muon and SOAP need, at three widths under muP?
num_seeds: 1  # The intervals are over repeats, so more repeats help more than more seeds.
keep_checkpoints: selected

workloads:
  novels:
    model: llama
    dataset: text
    data_dir: data/novels
    hparam_overrides:
      parameterization: mup
      base_hparams: {width: 32}
      num_layers: 2
      head_dim: 16
      mlp: squared_relu
      qk_norm: rms
      init_std: 0.06
      attention: dense
      max_target_length: 32
      batch_size: 16
    scales:
      w32: {width: 32}
      w64: {width: 64}
      w128: {width: 128}
    tune_at: w32
    budgets: [200, 400]
    baseline_budgets: [750, 1400]
    eval_frequency: 1400  # Only final values count.
    eval_batch_size: 128
    eval_num_batches: 8
    test_num_batches: 8
    eval_train_num_batches: 0
    target: {metric: valid/ce_loss, mode: below}

algorithms: [adamw, muon, soap]
