"""The harness's own JAX trainer as an engine, with the space `auto`."""
