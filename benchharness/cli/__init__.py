"""Flags, progress and exit codes. The commands have no logic of their own."""
