"""Curvature of the training objective: operators, Lanczos, checkpoints and the callback."""
