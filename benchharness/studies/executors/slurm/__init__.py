"""Runs trials in Slurm jobs, each of which takes tasks from a shared folder while it lasts."""
