"""Estimates the speed-up over a baseline, its trend across scales, and the critical batch size."""
