"""Runs one trial: the generator, the step, the objective, evaluation and stopping."""
