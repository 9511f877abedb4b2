"""`search_space: auto`, by the same rules for every optimizer and engine. It imports no JAX."""
