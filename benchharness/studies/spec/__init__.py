"""Reads study files and their search spaces."""
