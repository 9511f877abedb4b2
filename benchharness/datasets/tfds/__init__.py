"""Reads data that TensorFlow Datasets has prepared."""
