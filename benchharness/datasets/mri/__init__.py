"""Reconstruction of MRI scans from a part of their k-space."""
