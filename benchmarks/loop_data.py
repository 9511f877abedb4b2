"""What the two hand-written loops share: their settings, data and order of examples."""

import gzip
import json
import sys
from pathlib import Path

import numpy as np

L2 = 5e-4
MOMENTUM = 0.9

Examples = tuple[np.ndarray, np.ndarray]


def read_arguments() -> tuple[dict, Examples, list[Examples]]:
    """From `DATA SETTINGS_AS_JSON`: the settings, the training data, and the data to evaluate."""
    source, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    if source.is_file():
        dtype = np.uint16 if source.suffix == ".bin" else np.uint8
        text, length = np.fromfile(source, dtype).astype("i4"), settings["length"]
        end = (len(text) - 1) // length * length
        return settings, (text[:end].reshape(-1, length), text[1 : end + 1].reshape(-1, length)), []
    images, labels = _read_idx(source, "train")
    held_out = [(images[:5000], labels[:5000]), (images[45000:50000], labels[45000:50000])]
    held_out.append(_read_idx(source, "t10k"))
    return settings, (images[:45000], labels[:45000]), held_out if settings["evaluate"] else []


def shuffled_batches(settings: dict, num_examples: int) -> np.ndarray:
    rng, total = np.random.default_rng(0), settings["steps"] * settings["batch_size"]
    epochs = [rng.permutation(num_examples) for _ in range(total // num_examples + 1)]
    return np.concatenate(epochs)[:total].reshape(settings["steps"], -1).astype("i4")


def _read_idx(folder: Path, prefix: str) -> Examples:
    def content(name: str, header: int) -> np.ndarray:
        packed = (folder / f"{prefix}-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    return content("images-idx3", 16).reshape(-1, 28, 28, 1), content("labels-idx1", 8).astype(int)
