"""Directories at gs:// and s3://, as local folders that are mirrored. Start at `folders.py`."""
