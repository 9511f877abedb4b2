"""Text that every machine has: the source of Python's standard library."""

import dataclasses
import hashlib
import sysconfig
from pathlib import Path

import numpy as np

from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.text.tokens import token_spec
from benchharness.datasets.text.windows import Span, Windows
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.registry import datasets

_ASCII, _MIN_MODULES = 128, 20


@dataclasses.dataclass(frozen=True)
class _Characters:
    text: bytes

    @property
    def content_hash(self) -> str:
        return hashlib.sha256(self.text).hexdigest()

    def read(self, span: range) -> tuple[np.ndarray, np.ndarray]:
        return np.frombuffer(self.text, np.uint8, len(span), span.start), np.ones(len(span))


@datasets.register("python_source")
def python_source(location: Location, *, max_target_length: PositiveInt = 128) -> Dataset:
    """Next-character prediction on about 4 MB of this Python's standard library, split by module.

    Args:
        max_target_length: The characters in an example.
    """
    folder = Path(sysconfig.get_path("stdlib"))
    # Private ones include those that describe this machine's build.
    modules = sorted(file for file in folder.glob("*.py") if not file.name.startswith("_"))
    if len(modules) < _MIN_MODULES:
        raise InputError(f"{folder} lacks the standard library's source. Give a text as data_dir.")
    held_out = {"valid": modules[3::10], "test": modules[8::10]}
    train = [file for file in modules if file not in held_out["valid"] + held_out["test"]]
    splits = {}
    for name, files in {"train": train, **held_out}.items():
        text = b"".join(map(Path.read_bytes, files)).translate(None, bytes(range(_ASCII, 256)))
        splits[name] = Windows(Span(_Characters(text), range(len(text))), max_target_length)
    return Dataset(token_spec(max_target_length, _ASCII), splits)
