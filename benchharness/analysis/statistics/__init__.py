"""Verdicts (decided in `verdicts.py`), their tests, fairness warnings and scores."""
