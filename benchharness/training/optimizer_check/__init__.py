"""`benchharness check`: tries an optimizer on a small quadratic, as the trainer would use it."""
