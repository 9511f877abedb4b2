"""Reads the role of each tensor from how the traced model uses it."""
