"""Language modelling on text as bytes, or on files of tokens."""

import functools
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchharness.datasets.core.data_files import converted
from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.split_names import describe_origin, files_by_split, split_words
from benchharness.datasets.core.splits import Batch, Split
from benchharness.datasets.text.token_files import Shards, TokenDtype, open_tokens
from benchharness.errors import InputError
from benchharness.formats.text import open_text
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.registry import datasets

_EXPECTED = "a text file, a folder of .txt files, or a folder with train.bin and val.bin"
_CHUNK = 2**20


class _Windows(Split):
    """Consecutive windows over a span of a file. Every token but the first is a target once."""

    def __init__(self, file: Shards, span: range, length: int) -> None:
        self._file, self._span, self._length = file, span, length

    def __len__(self) -> int:
        return -(-(len(self._span) - 1) // self._length)

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        windows = np.zeros((len(indices), self._length + 1), np.int32)
        weights = np.zeros((len(indices), self._length), np.float32)
        for row, start in enumerate((indices * self._length).tolist()):
            span = self._span[start : start + self._length + 1]
            windows[row, : len(span)] = self._file.read(span)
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
    token_dtype: TokenDtype | None = None,
) -> Dataset:
    """Next-token prediction. Without a validation file, the last tenth is held out.

    The vocabulary size is 256 for text, and the largest token plus one for token files. Those
    are uint16, unless they have llm.c's header or `token_dtype` is set.
    """
    root = location.existing("text", _EXPECTED)
    found, files, needed = _files_in(root), {}, 0
    for split, paths in found.items():
        files[split], vocabulary = _load(paths, token_dtype)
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
    splits = {name: _Windows(files[name], spans[name], lengths[name]) for name in files}
    return Dataset(spec, splits, origin=describe_origin(found, tenths=["valid"]))


def _files_in(root: Path) -> dict[str, list[Path]]:
    if root.is_file():
        return {"train": [root]}
    visible = sorted(path for path in root.iterdir() if path.is_file() and path.name[0] != ".")
    token_files = [path for path in visible if path.suffix.lower() == ".bin"]
    texts = [path for path in visible if path.name.lower().endswith((".txt", ".txt.gz"))]
    found = files_by_split(token_files or texts)
    if "train" not in found:
        raise InputError(f"{root} has no training text. data_dir must be {_EXPECTED}.")
    _warn_of_doubtful_names(root, found)
    return found


def _warn_of_doubtful_names(root: Path, found: dict[str, list[Path]]) -> None:
    """No list of words knows every name for held-out text."""
    named = [path for path in found["train"] if split_words(path.name)]
    others = sorted(set(found["train"]) - set(named))
    if named and others:
        warnings.warn(
            f"{others[0]} is trained on, like {named[0].name}, although its name does not say so. "
            "If it is held out, put val or test in its name.",
            stacklevel=1,
        )
    if found.keys() == {"train"}:
        for path in sorted(set(root.iterdir()) - set(named)):
            if path.name[0] != "." and split_words(path.name) - {"train"}:
                warnings.warn(
                    f"{path} is not read, so valid is a tenth of train. Held-out text must be a "
                    f"file of the same kind as {found['train'][0].name}, beside it.",
                    stacklevel=1,
                )
                break


def _load(paths: list[Path], token_dtype: TokenDtype | None) -> tuple[Shards, int]:
    """The tokens, and the size of their vocabulary."""
    if paths[0].suffix.lower() == ".bin":
        files, vocabularies = zip(*(open_tokens(path, token_dtype) for path in paths), strict=True)
        return Shards(files), max(vocabularies)
    if token_dtype:
        raise InputError(f"token_dtype is set, but {paths[0]} is text. Token files end in .bin.")
    file = converted("text-1", paths, np.dtype("u1"), functools.partial(_as_utf8, paths))
    return Shards([file]), 256


def _as_utf8(paths: list[Path]) -> Iterator[bytes]:
    for path in paths:
        with open_text(path) as file:
            while chunk := file.read(_CHUNK):
                yield chunk.encode()
