"""Makes training faster on a CPU."""
