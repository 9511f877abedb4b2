"""Adapts optimizers that were written for optax, PyTorch or AlgoPerf."""
