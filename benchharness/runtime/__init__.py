"""Devices and processes, the compiler and its caches, and prefetching."""
