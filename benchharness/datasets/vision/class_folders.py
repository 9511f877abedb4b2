"""Image files in a tree that has one folder for each class."""

import hashlib
import os
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchharness.datasets.images.decoding import SUFFIXES, UNREAD_SUFFIXES
from benchharness.errors import InputError, suggestion

_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "valid": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_MAX_FILES_MEASURED = 10_000


def split_folders(root: Path) -> dict[str, Path]:
    """Those of `train`, `valid` and `test` that have a folder in `root`, under any usual name."""
    found: dict[str, Path] = {}
    for folder in subfolders(root).values():
        for split, names in _SPLIT_FOLDERS.items():
            if folder.name.lower() in names and found.setdefault(split, folder) != folder:
                raise InputError(
                    f"{root} has both {found[split].name} and {folder.name}. Keep one."
                )
    return found


def subfolders(root: Path) -> dict[str, Path]:
    """By name, sorted. Names are composed, since macOS stores accents apart."""
    return {_composed(entry.name): Path(entry) for entry in _visible(root) if entry.is_dir()}


class ClassFolders:
    """The images under `root`, whose label is their top folder's place in `classes`."""

    def __init__(self, root: Path, classes: Sequence[str], classes_from: str) -> None:
        self._root = root
        labels = {name: label for label, name in enumerate(classes)}
        self._files: list[str] = []
        targets: list[int] = []
        for name, folder in subfolders(root).items():
            files = list(_image_files(folder, folder.name, frozenset()))
            _warn_of_unread(root, files)
            if files := [file for file in files if file.lower().endswith(SUFFIXES)]:
                self._files += files
                targets += [_label(name, labels, folder, classes_from)] * len(files)
        if not self._files:
            raise InputError(
                f"{root} has no images in class folders, such as {root / 'CLASS' / 'NAME.jpg'}."
            )
        self.labels = np.array(targets, np.int32)

    def __len__(self) -> int:
        return len(self._files)

    def describe(self, index: int) -> str:
        return str(self._root / self._files[index])

    def encoded(self, index: int) -> tuple[bytes, int]:
        try:
            return (self._root / self._files[index]).read_bytes(), int(self.labels[index])
        except OSError as error:
            raise InputError(f"cannot read {self.describe(index)}: {error.strerror}.") from None

    def fingerprint(self) -> str:
        """From every name and label, the sizes of many files and the content of a few."""
        digest = hashlib.sha256(os.fsencode(_composed("\n".join(self._files))))
        digest.update(self.labels.astype("<i4").tobytes())
        for file in self._files[:: len(self) // _MAX_FILES_MEASURED + 1]:
            path = self._root / file
            digest.update(b"%d " % (path.stat().st_size if path.exists() else 0))
        for index in range(0, len(self), len(self) // 16 + 1):
            digest.update(self.encoded(index)[0])
        return f"{len(self)}:{digest.hexdigest()[:16]}"


def has_images(folder: Path) -> bool:
    files = _image_files(folder, folder.name, frozenset())
    return any(file.lower().endswith(SUFFIXES) for file in files)


def _warn_of_unread(root: Path, files: list[str]) -> None:
    if unread := [file for file in files if file.lower().endswith(UNREAD_SUFFIXES)]:
        warnings.warn(
            f"{len(unread)} photographs such as {root / unread[0]} are left out, as their format "
            "is not read. Convert them to JPEG or PNG.",
            stacklevel=1,
        )


def _label(name: str, labels: Mapping[str, int], folder: Path, classes_from: str) -> int:
    if name not in labels:
        raise InputError(f"{folder} is not one of {classes_from}.{suggestion(name, labels)}")
    return labels[name]


def _image_files(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    if real in ancestors:  # A link that leads back up.
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _image_files(Path(entry), f"{prefix}/{entry.name}", ancestors | {real})
        elif entry.name.lower().endswith(SUFFIXES + UNREAD_SUFFIXES):
            yield f"{prefix}/{entry.name}"


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    """Without what file managers, archivers and notebooks leave behind."""
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if not e.name.startswith((".", "__MACOSX", "@eaDir"))]
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: _composed(entry.name))


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
