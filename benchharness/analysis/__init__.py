"""Loads, scores and reports results with pandas. Imports no JAX."""
