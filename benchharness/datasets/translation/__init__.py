"""Sentence pairs, from aligned text files or from TFDS."""
