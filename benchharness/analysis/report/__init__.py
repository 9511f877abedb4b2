"""Writes the report: its page, plots and tables."""
