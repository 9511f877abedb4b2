"""Language modelling on text as bytes, or on files of tokens."""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchharness.datasets.core.data_files import FlatFile, cached_bytes, converted, files_by_split
from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.splits import Batch, Split
from benchharness.errors import InputError
from benchharness.formats.text import open_text
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.registry import datasets

_EXPECTED = "a text file, a folder of .txt files, or a folder with train.bin and val.bin"
_CHUNK = 2**20
_TOKEN = np.dtype("<u2")
_CONTAINERS = {
    b"\x93NUMPY": "a .npy file",
    b"PK\x03\x04": "a ZIP archive",
    b"\x1f\x8b\x08": "gzipped",
}


class _Windows(Split):
    """Consecutive windows over a span of a file. Every token but the first is a target once."""

    def __init__(self, file: FlatFile, span: range, length: int) -> None:
        self._file, self._span, self._length = file, span, length

    def __len__(self) -> int:
        return -(-(len(self._span) - 1) // self._length)

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        windows = np.zeros((len(indices), self._length + 1), np.int32)
        weights = np.zeros((len(indices), self._length), np.float32)
        for row, start in enumerate((indices * self._length).tolist()):
            span = self._span[start : start + self._length + 1]
            windows[row, : len(span)] = self._file.read([span.start], len(span))
            weights[row, : len(span) - 1] = 1
        return {"inputs": windows[:, :-1], "targets": windows[:, 1:], "weights": weights}

    def fingerprint(self) -> str:
        return f"{self._file.content_hash}[{self._span.start}:{self._span.stop}]"


@datasets.register("text")
def text(
    location: Location,
    *,
    max_target_length: PositiveInt = 128,
    max_eval_target_length: PositiveInt | None = None,
    vocab_size: PositiveInt | None = None,
) -> Dataset:
    """Next-token prediction. Without a validation file, the last tenth is held out.

    The vocabulary size is 256 for text, and the largest token plus one for token files.
    """
    root = location.existing("text", _EXPECTED)
    files, needed = {}, 0
    for split, paths in _files_in(root).items():
        files[split], vocabulary = _load(paths)
        needed = max(needed, vocabulary)
    spans = {split: range(len(file)) for split, file in files.items()}
    if "valid" not in files:
        files["valid"], edge = files["train"], len(files["train"]) * 9 // 10
        spans |= {"train": spans["train"][:edge], "valid": spans["train"][edge:]}
    for split, span in spans.items():
        if len(span) < 2:
            raise InputError(f"{root} is too short: its {split} part has under two tokens.")
    if vocab_size is not None and vocab_size < needed:
        raise InputError(f"vocab_size is {vocab_size}, but {root} needs at least {needed}.")
    size, eval_length = vocab_size or needed, max_eval_target_length or max_target_length
    spec = DataSpec(
        input_shape=(max_target_length,),
        output_shape=(max_target_length, size),
        input_kind="tokens",
        vocab_sizes=(size,),
    )
    lengths = {"train": max_target_length, "valid": eval_length, "test": eval_length}
    return Dataset(
        spec, {name: _Windows(files[name], spans[name], lengths[name]) for name in files}
    )


def _files_in(root: Path) -> dict[str, list[Path]]:
    if root.is_file():
        return {"train": [root]}
    visible = sorted(path for path in root.iterdir() if path.is_file() and path.name[0] != ".")
    token_files = [path for path in visible if path.suffix.lower() == ".bin"]
    texts = [path for path in visible if path.name.lower().endswith((".txt", ".txt.gz"))]
    found = files_by_split(token_files or texts)
    if "train" not in found:
        raise InputError(f"{root} has no training text. data_dir must be {_EXPECTED}.")
    return found


def _load(paths: list[Path]) -> tuple[FlatFile, int]:
    """The tokens, and the size of their vocabulary."""
    if paths[0].suffix.lower() != ".bin":
        return converted("text-1", paths, np.dtype("u1"), functools.partial(_as_utf8, paths)), 256
    if len(paths) > 1:
        raise InputError(f"{paths[0]} and {paths[1]} are tokens of one split. Join them.")
    (path,) = paths
    summary = cached_bytes("token-summary-1", paths, functools.partial(_summarize, path))
    digest, largest = hashlib.sha256(summary).digest(), int.from_bytes(summary[:2], "little")
    return FlatFile(path.open("rb"), _TOKEN, path.stat().st_size, digest, path), largest + 1


def _as_utf8(paths: list[Path]) -> Iterator[bytes]:
    for path in paths:
        with open_text(path) as file:
            while chunk := file.read(_CHUNK):
                yield chunk.encode()


def _summarize(path: Path) -> bytes:
    """The largest token as two bytes, followed by the file's hash."""
    with path.open("rb") as file:
        start = file.read(8)
    for magic, container in _CONTAINERS.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {container}. Save bare uint16 tokens, with `tofile`.")
    if path.stat().st_size % _TOKEN.itemsize:
        raise InputError(f"{path} has an odd number of bytes, so it is not tokens of uint16.")
    even, odd, digest = 0, 0, hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            tokens = np.frombuffer(chunk, _TOKEN)
            even = max(even, int(tokens[::2].max()))
            odd = max(odd, int(tokens[1::2].max(initial=0)))
            digest.update(chunk)
    # In wider tokens, every second uint16 is a high half: at most 3, for any usual vocabulary.
    if odd < 4 and even > 16 and path.stat().st_size > 100:
        raise InputError(
            f"{path} seems to hold tokens of 32 or 64 bits. Save them as uint16, which allows a "
            "vocabulary of 65,536."
        )
    return max(even, odd).to_bytes(2, "little") + digest.digest()
