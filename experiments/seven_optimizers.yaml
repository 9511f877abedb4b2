# Copy this file into a folder with data/fashion-mnist/ (the four IDX files),
# data/tiny_shakespeare.txt and data/tox21.csv. Then: benchharness sweep seven_optimizers.yaml
# It needs the extras torch and chem.
description: Seven optimizers on images, text and molecules, at equal steps and with equal tuning.
keep_checkpoints: selected

workloads:
  fashion_mlp:
    model: fully_connected
    dataset: fashion_mnist
    data_dir: data/fashion-mnist
    hparam_overrides: {hid_sizes: [64, 64], batch_size: 256}
    num_train_steps: 300
    eval_frequency: 100
    eval_batch_size: 1000
    eval_train_num_batches: 0
    target: {metric: valid/error_rate, mode: below}
  shakespeare_transformer:
    model: transformer
    dataset: text
    data_dir: data/tiny_shakespeare.txt
    hparam_overrides:
      emb_dim: 32
      qkv_dim: 32
      mlp_dim: 64
      num_heads: 2
      num_layers: 2
      positions: rotary
      max_target_length: 32
      batch_size: 16
    num_train_steps: 300
    eval_frequency: 150
    eval_batch_size: 64
    eval_num_batches: 8
    eval_train_num_batches: 0
    target: {metric: valid/ce_loss, mode: below}
  tox21_gnn:
    model: gnn
    dataset: molecules
    data_dir: data/tox21.csv
    hparam_overrides:
      latent_dim: 16
      hidden_dims: [32]
      num_message_passing_steps: 2
      dropout_rate: 0.0
      batch_size: 32
    num_train_steps: 300
    eval_frequency: 150
    eval_train_num_batches: 0
    target: {metric: valid/average_precision, mode: above}

algorithms:
  adamw:
  # The same algorithm through PyTorch, with a search of its own: a control.
  torch_adamw: {hparam_overrides: {optimizer: torch.optim.AdamW}}
  nesterov:
  muon:
  normuon:
  shampoo:
  soap:
