"""Checks the harness on the devices that it finds, with generated data."""
