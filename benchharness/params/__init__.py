"""Parameter trees: the path of each tensor, patterns that select tensors, and their roles."""
