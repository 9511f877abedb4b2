"""Loads the dataset of a config, once for a run of trials that share it."""

import contextlib
from collections.abc import Hashable, Iterator

from benchharness import legacy
from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.errors import InputError
from benchharness.hyperparameters.config import Config
from benchharness.runtime.compiler import key_of

_reusable_datasets: list[dict[Hashable, Dataset]] = []


@contextlib.contextmanager
def reusing_datasets() -> Iterator[None]:
    """Inside, consecutive trials that have the same data load it once."""
    _reusable_datasets.append({})
    try:
        yield
    finally:
        _reusable_datasets.pop()


def load_dataset(config: Config, location: Location) -> Dataset:
    last = _reusable_datasets[-1] if _reusable_datasets else {}
    key = key_of((config.dataset, config.sizes, config.is_format_1, location))
    if key not in last:
        last.clear()
        try:
            with legacy.reading(config.is_format_1):
                dataset = config.dataset(location)
        except MemoryError as error:
            raise InputError(
                f"the dataset {config.dataset.name} does not fit in the host's memory: {error}"
            ) from error
        if not isinstance(dataset, Dataset):
            raise InputError(
                f"the dataset {config.dataset.name} returned a {type(dataset).__name__}. It must "
                "return a Dataset: see Dataset.from_arrays."
            )
        last[key] = dataset.limited_to(config.sizes)
    return last[key]
