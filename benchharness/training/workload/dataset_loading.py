"""Loads the dataset of a config, once for a run of trials that share it."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.errors import InputError
from benchharness.formats.files import reading
from benchharness.hyperparameters.config import Config
from benchharness.runtime.compiler import key_of
from benchharness.storage.trial import TrialDirectory
from benchharness.training.options import RunOptions

T = TypeVar("T")

_reusable: list[dict[str, tuple[Hashable, Any]]] = []


@contextlib.contextmanager
def reusing_datasets() -> Iterator[None]:
    """Inside, consecutive trials that have the same data load it, and move it to a device, once."""
    _reusable.append(_reusable[-1] if _reusable else {})
    try:
        yield
    finally:
        _reusable.pop()


def reused(name: str, key: Any, build: Callable[[], T]) -> T:
    """Caches one result of `build()` for each name, until its key or the dataset changes."""
    last, key = _reusable[-1] if _reusable else {}, key_of(key)
    if name not in last or last[name][0] != key:
        last.pop(name, None)
        last[name] = key, build()
    return last[name][1]


def location_of(options: RunOptions, stored: TrialDirectory | None) -> Location:
    """Where the data is; for a stored trial, with what it kept of its dataset."""
    if stored is None:
        return Location(options.data_dir, options.download)
    kept = {}
    for name in stored.read_metadata().get("dataset_files", ()):
        with reading(stored.path / name):
            kept[name] = (stored.path / name).read_bytes()
    return Location(options.data_dir, options.download, kept)


def load_dataset(config: Config, location: Location) -> Dataset:
    key = config.dataset, config.sizes, location
    return reused("dataset", key, lambda: _load(config, location))


def _load(config: Config, location: Location) -> Dataset:
    for earlier in _reusable[-1:]:
        earlier.clear()
    try:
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
    return dataset.limited_to(config.sizes)
