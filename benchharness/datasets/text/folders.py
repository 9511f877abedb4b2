"""Chooses the files of text or tokens in a folder, and their splits."""

import re
import warnings
from pathlib import Path

from benchharness.datasets.core.listing import unpacked_name, without_packed_copies
from benchharness.datasets.core.split_names import by_split, check_none_unnamed, split_words
from benchharness.datasets.text import documents
from benchharness.errors import InputError

EXPECTED = "a file or a folder of text (.txt, .jsonl, .parquet) or of tokens (.bin, .npy)"

_NOTES = re.compile(r"(readme|licen[sc]e|copying|notice)\b.*\.txt", re.IGNORECASE)


def holds_tokens(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".npy")


def files_in(root: Path) -> dict[str, list[Path]]:
    """Reads one family of files: `.bin`, or else `.txt`, `.npy` or documents, in that order.

    A README.txt is not taken for the text beside train.txt, or beside files of another kind.
    """
    if root.is_file():
        return {"train": [root]}
    visible = sorted(path for path in root.iterdir() if path.is_file() and path.name[0] != ".")
    bins, arrays = ([p for p in visible if p.suffix.lower() == end] for end in (".bin", ".npy"))
    texts = without_packed_copies(p for p in visible if documents.kind_of(p) == "plain")
    readable = [p for p in visible if documents.kind_of(p) and not _NOTES.fullmatch(p.name)]
    readable = without_packed_copies(readable)
    notes = [path for path in texts if _NOTES.fullmatch(path.name)]
    if not bins and not _for_training([path for path in texts if path not in notes]):
        texts = arrays or readable or texts
    elif any("train" in split_words(path.name) for path in texts):
        texts = [path for path in texts if path not in notes]
    found = by_split(bins or texts)
    if "train" not in found:
        raise InputError(f"{root} has no training text. data_dir must be {EXPECTED}.")
    if not bins:  # A file of another kind that is named for training is not read.
        others = [path for path in readable + arrays if "train" in split_words(path.name)]
        check_none_unnamed(found["train"] + others)
    _warn_of_unread(root, found, arrays if bins else readable + arrays)
    return found


def _for_training(paths: list[Path]) -> list[Path]:
    return [path for path in paths if split_words(path.name) <= {"train"}]


def _warn_of_unread(root: Path, found: dict[str, list[Path]], readable: list[Path]) -> None:
    first, read = found["train"][0], {unpacked_name(p) for paths in found.values() for p in paths}
    if found.keys() == {"train"}:
        for path in sorted(set(root.iterdir()) - set(found["train"])):
            if path.name[0] != "." and split_words(path.name) - {"train"}:
                warnings.warn(
                    f"{path} is not read, so valid is a tenth of train. Held-out text must be a "
                    f"file of the same kind as {first.name}, beside it."
                )
                return
    if unread := [path for path in readable if unpacked_name(path) not in read]:
        warnings.warn(
            f"{unread[0]} is not read, since it is of another kind than {first.name}. Keep one "
            "kind of file in the folder."
        )
