"""Datasets of graphs and molecules."""
