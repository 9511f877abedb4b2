"""Any command as a workload, with the optimizer of a PyTorch script swapped if a study asks."""
