"""Built-in initializers, which turn a model's own initial parameters into new ones."""
