"""Built-in optimizers, and what wraps any optimizer."""
