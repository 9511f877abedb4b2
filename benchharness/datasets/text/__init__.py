"""Datasets of text and tokens."""
