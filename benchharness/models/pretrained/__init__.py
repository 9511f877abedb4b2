"""Imports published weights into the built-in models."""
