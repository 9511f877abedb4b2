"""Layers and attention that models of several kinds share."""
