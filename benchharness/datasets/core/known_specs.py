"""The shapes of published datasets, for when their files are not at hand."""

from collections.abc import Callable

from benchharness.datasets.core.dataset import DataSpec

KNOWN_SPECS: dict[str, Callable[..., DataSpec]] = {}
"""By a dataset's name, a function of its hparams. Each dataset's module adds its own."""
