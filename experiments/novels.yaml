# Copy this file into a folder with data/novels/, which holds train.txt, val.txt and test.txt.
# Then: benchharness sweep novels.yaml
selection: best
workloads:
  novels:
    model: llama
    dataset: text
    data_dir: data/novels
    hparam_overrides: {width: 32, num_layers: 1, head_dim: 16, max_target_length: 32, batch_size: 8}
    eval_frequency: 400
    eval_batch_size: 128
    eval_num_batches: 4
    test_num_batches: 8
    eval_train_num_batches: 0
    budgets: [120]
    baseline_budgets: [200, 400]
algorithms: [adam, muon]
