"""Runs JAX submissions to AlgoPerf v1.0 unchanged."""
