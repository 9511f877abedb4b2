"""Writes and reads a trial's directory: checkpoints, measurements, metadata and the lock."""
