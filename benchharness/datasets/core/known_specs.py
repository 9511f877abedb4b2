"""The shapes of published datasets, for use without their files."""

from collections.abc import Callable

from benchharness.datasets.core.dataset import DataSpec

KNOWN_SPECS: dict[str, Callable[..., DataSpec]] = {}
"""Maps a dataset's name to a function of its hparams. Each dataset's module adds its own."""
