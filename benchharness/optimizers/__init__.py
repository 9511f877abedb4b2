"""Built-in optimizers, and the clipping and parameter groups that wrap any optimizer."""
