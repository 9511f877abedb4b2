"""One training step as pure functions: batches, objective, gradients and the update."""
