"""Runs `torch.optim.Optimizer` classes. Only `classes.py` can be imported without PyTorch."""
