"""`compare`: derives a study from a few optimizers and a workload, and runs it."""
