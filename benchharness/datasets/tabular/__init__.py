"""Datasets of tables and click logs."""
