"""Decides verdicts: tests, intervals, fairness warnings and scores."""
