"""Computes the metrics of a model over whole splits."""
