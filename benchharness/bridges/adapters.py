"""Connects the bridges to the registry of optimizers. Importing it imports no other framework."""

from collections.abc import Callable
from typing import Any

from benchharness.registry import optimizers
from benchharness.registry.table import Adapted


def _adapt(function: Callable[..., Any]) -> Adapted:
    return Adapted(function)


optimizers.adapt_with(_adapt)
