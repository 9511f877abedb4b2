"""Decides which trials a study runs."""
