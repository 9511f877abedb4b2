"""Language models, and the transformer for translation."""
