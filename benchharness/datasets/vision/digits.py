"""scikit-learn's handwritten digits, which need no download."""

import importlib.util
from pathlib import Path

import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.splits import Arrays
from benchharness.registry import datasets


@datasets.register("digits")
def digits(location: Location) -> Dataset:
    """1,797 real 8x8 digits, split 1,197 / 300 / 300."""
    pixels, labels = _load()
    whole = Arrays((pixels / 16).reshape(-1, 8, 8, 1).astype(np.float32), labels.astype(np.int32))
    splits = {
        "train": whole.part(0, 1197),
        "valid": whole.part(1197, 1497),
        "test": whole.part(1497, 1797),
    }
    return Dataset(DataSpec(input_shape=(8, 8, 1), output_shape=(10,)), splits)


def _load() -> tuple[np.ndarray, np.ndarray]:
    # Importing scikit-learn takes seconds, so read its data file directly if it is there.
    package = importlib.util.find_spec("sklearn")
    file = Path(getattr(package, "origin", "")).parent / "datasets" / "data" / "digits.csv.gz"
    if file.is_file():
        table = np.loadtxt(file, delimiter=",")
        return table[:, :-1], table[:, -1]
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)
