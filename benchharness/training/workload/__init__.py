"""The problem that a trial solves: its model, data and loss."""
