"""Turns what earlier releases stored into the present format."""
