"""What lets someone else check a study: its kept source, and its archive."""
