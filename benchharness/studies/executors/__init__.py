"""Runs a study's trials, in this process or on Ray."""
