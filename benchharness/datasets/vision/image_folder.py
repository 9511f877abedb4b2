"""Image files in a tree with one folder for each class."""

import hashlib
import os
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.core.splits import Split, hold_out_tenths
from benchharness.datasets.vision.preprocessing.decoding import SUFFIXES, UNREAD_SUFFIXES
from benchharness.datasets.vision.preprocessing.stream import (
    ImageOptions,
    ImageStream,
    image_dataset,
    takes_image_options,
)
from benchharness.errors import InputError, suggestion
from benchharness.formats.files import reading
from benchharness.registry import datasets

_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "valid": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_MAX_FILES_MEASURED = 10_000


@datasets.register("image_folder")
@takes_image_options
def image_folder(location: Location, **hparams: Any) -> Dataset:
    """Images in CLASS/, or in train/CLASS/, val/CLASS/ and test/CLASS/. Classes sort by name."""
    options = ImageOptions(**hparams)
    root = location.existing("image_folder", "a folder with one folder of images for each class")
    folders = split_folders(root)
    if not any(map(_subfolders, folders.values())):  # Then `test` would be the name of a class.
        folders = {"train": root}
    defining = folders.get("train") or folders.get("valid") or folders["test"]
    classes = [name for name, folder in _subfolders(defining).items() if _has_images(folder)]
    splits: dict[str, Split] = {
        split: ImageStream(
            ClassFolders(folder, classes, f"the classes in {defining}"), options, upright=True
        )
        for split, folder in folders.items()
    }
    if len(classes) < 2:
        raise InputError(
            f"{defining} has only the class {classes[0]}. data_dir must be the folder directly "
            "above the folders of the classes."
        )
    return image_dataset(hold_out_tenths(splits), len(classes), options)


def split_folders(root: Path) -> dict[str, Path]:
    """The folders of `train`, `valid` and `test` in `root`, under any of their usual names."""
    found: dict[str, Path] = {}
    for folder in _subfolders(root).values():
        for split, names in _SPLIT_FOLDERS.items():
            if folder.name.lower() in names and found.setdefault(split, folder) != folder:
                raise InputError(
                    f"{root} has both {found[split].name} and {folder.name}. Keep one."
                )
    return found


def _subfolders(root: Path) -> dict[str, Path]:
    """Sorted by name. Names are normalized to NFC, since macOS stores them decomposed."""
    return {_composed(entry.name): Path(entry) for entry in _visible(root) if entry.is_dir()}


class ClassFolders:
    """The images under `root`, labelled with the index of their top folder in `classes`."""

    def __init__(self, root: Path, classes: Sequence[str], classes_from: str) -> None:
        self._root = root
        labels = {name: label for label, name in enumerate(classes)}
        self._files: list[str] = []
        targets: list[int] = []
        for name, folder in _subfolders(root).items():
            files = list(_image_files(folder, folder.name, frozenset()))
            _warn_of_unread(root, files)
            if files := [file for file in files if file.lower().endswith(SUFFIXES)]:
                self._files += files
                if name not in labels:
                    hint = suggestion(name, labels)
                    raise InputError(f"{folder} is not one of {classes_from}.{hint}")
                targets += [labels[name]] * len(files)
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
        with reading(self.describe(index)):
            return (self._root / self._files[index]).read_bytes(), int(self.labels[index])

    def fingerprint(self) -> str:
        """Hashes every name and label, the sizes of many files and the content of a few."""
        digest = hashlib.sha256(os.fsencode(_composed("\n".join(self._files))))
        digest.update(self.labels.astype("<i4").tobytes())
        for file in self._files[:: len(self) // _MAX_FILES_MEASURED + 1]:
            path = self._root / file
            digest.update(b"%d " % (path.stat().st_size if path.exists() else 0))
        for index in range(0, len(self), len(self) // 16 + 1):
            digest.update(self.encoded(index)[0])
        return f"{len(self)}:{digest.hexdigest()[:16]}"


def _has_images(folder: Path) -> bool:
    files = _image_files(folder, folder.name, frozenset())
    return any(file.lower().endswith(SUFFIXES) for file in files)


def _warn_of_unread(root: Path, files: list[str]) -> None:
    if unread := [file for file in files if file.lower().endswith(UNREAD_SUFFIXES)]:
        warnings.warn(
            f"{len(unread)} photographs such as {root / unread[0]} are left out, as their format "
            "is not read. Convert them to JPEG or PNG.",
            stacklevel=1,
        )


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
    """Sorted entries, without hidden files and the metadata folders of macOS and Synology."""
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if not e.name.startswith((".", "__MACOSX", "@eaDir"))]
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: _composed(entry.name))


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
