"""The trial directory: measurements, checkpoints, metadata and the lock."""
