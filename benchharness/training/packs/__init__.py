"""Several trials of one program, run together."""
