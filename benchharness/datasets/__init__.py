"""Datasets: what they are made of, and the built-in ones."""
