"""Readers for the file formats that users bring: gzip, text, JSON, YAML and delimited sheets."""
