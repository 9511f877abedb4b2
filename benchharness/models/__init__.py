"""Built-in models, and the layers that they share."""
