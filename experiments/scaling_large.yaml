# NOT RUN. This study passes its checks, and its training steps compile for eight H100s.
# Copy this file into a folder with data/tokens/, which holds train, val and test shards from a
# tokenizer of up to 32,000 tokens. Then: benchharness sweep scaling_large.yaml
description: How much less text than AdamW do Muon and SOAP need, from 130M to 1.2B parameters?
num_trials: 25
num_studies: 3
num_seeds: 1

workloads:
  web_text:
    model: llama
    dataset: text
    data_dir: data/tokens
    hparam_overrides:
      parameterization: mup
      base_hparams: {width: 768}
      num_layers: 12
      mlp: squared_relu
      qk_norm: rms
      vocab_size: 32000
      max_target_length: 2048
      batch_size: 256
      model_dtype: bfloat16
      param_shards: all
      remat: layer
    scales:
      130M: {width: 768}
      440M: {width: 1536}
      1.2B: {width: 2688}
    tune_at: 130M
    # A step is 524,288 tokens, so these are 2.6, 10.5, 21 and 42 billion.
    budgets: [5000, 20000]
    baseline_budgets: [40000, 80000]
    eval_frequency: 1000
    eval_batch_size: 32
    eval_num_batches: 64
    test_num_batches: 64
    eval_train_num_batches: 0
    target: {metric: valid/ce_loss, mode: below}

algorithms:
  adamw:
    hparam_overrides: {optimizer: adam}
  muon:
    hparam_overrides: {optimizer: muon}
  soap:
    hparam_overrides:
      optimizer: soap
      # Blocks of one size at every width keep muP exact.
      opt_hparams.variant: blocked
      opt_hparams.best_effort_shape_interpretation: false
      opt_hparams.block_size: 384
