"""Metric bundles: `(outputs, targets) -> {name: the value of each example, token or label}`.

The harness takes each value's weighted mean over the split, and adds `num_examples`. `protocol.py`
has the other kinds of metric. The registry imports every module here.
"""
