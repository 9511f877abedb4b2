"""Transcribed speech: its files, and the spectrograms that models get."""
