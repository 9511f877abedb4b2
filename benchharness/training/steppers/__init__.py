"""The ways to advance a trial: a compiled loop, or a step that the host drives through a bridge."""
