"""Lists the folders of a dataset in an order that is the same on every system."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchharness.errors import InputError


def visible(folder: Path) -> list[os.DirEntry[str]]:
    """Sorted entries, without hidden files and the metadata folders of macOS and Synology."""
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if not e.name.startswith((".", "__MACOSX", "@eaDir"))]
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: composed(entry.name))


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def without_packed_copies(paths: Iterable[Path]) -> list[Path]:
    """Sorted, with only the first of `a.jsonl`, `a.jsonl.gz` and `a.jsonl.xz`."""
    return sorted({unpacked_name(path): path for path in sorted(paths, reverse=True)}.values())


def unpacked_name(path: Path) -> str:
    return path.stem if path.suffix.lower() in (".gz", ".xz") else path.name


def files_by_folder(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[list[Path]]:
    """The files of `folder`, and then those of each folder below it."""
    real = folder.resolve()
    if real in ancestors:  # A cycle of symbolic links.
        return
    entries = visible(folder)
    yield [Path(entry) for entry in entries if not entry.is_dir()]
    for entry in entries:
        if entry.is_dir():
            yield from files_by_folder(Path(entry), ancestors | {real})


def folders_with(suffix: str, root: Path) -> list[Path]:
    """The folders directly in `root` that have a file with this suffix, at any depth."""

    def has_one(folder: Path) -> bool:
        return any(f.suffix.lower() == suffix for files in files_by_folder(folder) for f in files)

    return [Path(entry) for entry in visible(root) if entry.is_dir() and has_one(Path(entry))]
