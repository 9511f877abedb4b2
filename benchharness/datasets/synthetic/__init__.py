"""Generated data, which needs no files."""
