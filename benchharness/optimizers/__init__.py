"""The built-in optimizers. `core/` has what they share."""
