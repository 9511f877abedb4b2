"""Image files in a tree with one folder for each class."""

import hashlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.core.listing import composed, visible
from benchharness.datasets.core.split_names import by_split, describe_origin, split_words
from benchharness.datasets.core.splits import Split, hold_out_tenths
from benchharness.datasets.vision.preprocessing.decoding import SUFFIXES, UNSUPPORTED_SUFFIXES
from benchharness.datasets.vision.preprocessing.stream import (
    ImageOptions,
    ImageStream,
    image_dataset,
)
from benchharness.errors import InputError, suggestion
from benchharness.formats.files import reading
from benchharness.registry import datasets
from benchharness.registry.signature import with_hparams_of

_MAX_SIZES_HASHED = 10_000


@datasets.register("image_folder")
@with_hparams_of(ImageOptions)
def image_folder(location: Location, **hparams: Any) -> Dataset:
    """Images in CLASS/, or in train/CLASS/, val/CLASS/ and test/CLASS/. Classes sort by name."""
    options = ImageOptions(**hparams)
    root = location.existing("image_folder", "a folder with one folder of images for each class")
    folders = _layout(root)
    if folders == {"train": root}:
        _check_folders_are_classes(root)
    class_source = folders.get("train") or folders.get("valid") or folders["test"]
    classes = [name for name, folder in _subfolders(class_source).items() if _has_images(folder)]
    splits: dict[str, Split] = {
        split: ImageStream(
            ClassFolders(folder, classes, f"the classes in {class_source}"), options, upright=True
        )
        for split, folder in folders.items()
    }
    if len(classes) < 2:
        raise InputError(
            f"{class_source} has only the class {classes[0]}. data_dir must be the folder directly "
            "above the folders of the classes."
        )
    origin = describe_origin(folders, ["valid", "test"])
    return image_dataset(hold_out_tenths(splits), len(classes), options, origin)


def split_folders(root: Path) -> dict[str, Path]:
    """The folders in `root` whose names say which split they hold."""
    named = [f for name, f in _subfolders(root).items() if split_words(name) and _has_images(f)]
    found = {}
    for split, (folder, *others) in by_split(named).items():
        if others:
            raise InputError(f"{root} has both {folder.name} and {others[0].name}. Keep one.")
        inner = _subfolders(folder)
        # Unpacking an archive often gives seg_train/seg_train/CLASS.
        found[split] = inner[folder.name] if list(inner) == [folder.name] else folder
    return found


def _layout(root: Path) -> dict[str, Path]:
    """Each split's folder. A name such as `train` or `test_tube` may also be that of a class."""
    folders = [folder for folder in _subfolders(root).values() if _has_images(folder)]
    named = [folder for folder in folders if split_words(folder.name)]
    nested = [folder for folder in named if _subfolders(folder)]
    has_several_splits = len({frozenset(split_words(folder.name)) for folder in nested}) > 1
    has_plain_name = any(folder.name.isalpha() for folder in nested)
    if not (nested and (has_several_splits or has_plain_name or named == folders)):
        return {"train": root}
    found = split_folders(root)
    if len(found) > 1 and "test" in found and not _subfolders(found["test"]):
        del found["test"]  # Without labels, as in a competition.
    for folder in folders:
        if not any(used.is_relative_to(folder) for used in found.values()):
            message = f"{folder} is not used: a split needs a name such as val, and class folders."
            warnings.warn(message)
    return found


def _check_folders_are_classes(root: Path) -> None:
    """Refuses split folders that would be read as classes, or that lie inside the classes."""
    inner = {name: set(_subfolders(f)) for name, f in _subfolders(root).items() if _has_images(f)}
    if len(inner) < 2:
        return
    names, shared = ", ".join(list(inner)[:3]), sorted(set.intersection(*inner.values()))
    advice = "Arrange the images as train/CLASS/ and val/CLASS/, or rename these folders."
    if all(map(split_words, inner)) and any("train" in split_words(name) for name in inner):
        raise InputError(f"{names} in {root} are named as splits, but would be classes. {advice}")
    if held_out := [name for name in shared if split_words(name) - {"train"}]:
        raise InputError(
            f"each class in {root} has a folder {held_out[0]}, which would be trained on. {advice}"
        )
    if copies := [name for name in inner if _is_held_out_split(name, inner)]:
        raise InputError(
            f"{copies[0]} in {root} is named as held-out images of the other classes, but would "
            f"be a class. {advice}"
        )
    if len(shared) > 1:
        message = (
            f"{names} in {root} would be the classes, but each has the folders {shared[0]} and "
            f"{shared[1]}, as splits do. {advice}"
        )
        if any(map(split_words, inner)):
            raise InputError(message)
        warnings.warn(message)
    elif plain := [name for name in inner if name.isalpha() and split_words(name) - {"train"}]:
        warnings.warn(f"{root / plain[0]} is a class, not a split. {advice}")


def _is_held_out_split(name: str, inner: dict[str, set[str]]) -> bool:
    """Whether `name` holds test images of another class, like `cats_test/` or `my_test/cats/`."""
    if not split_words(name) - {"train"}:
        return False
    stems = {other for other in inner if name.startswith(other) and other != name}
    has_suffix = any(split_words(name.removeprefix(stem)) for stem in stems)
    return has_suffix or bool(inner[name] & inner.keys() - {name})


def _subfolders(root: Path) -> dict[str, Path]:
    """Sorted by name. Names are normalized to NFC, since macOS stores them decomposed."""
    return {composed(entry.name): Path(entry) for entry in visible(root) if entry.is_dir()}


class ClassFolders:
    """The images under `root`, labelled with the index of their top folder in `classes`."""

    def __init__(self, root: Path, classes: Sequence[str], classes_from: str) -> None:
        self.root = root
        labels = {name: label for label, name in enumerate(classes)}
        self._files: list[str] = []
        targets: list[int] = []
        for name, folder in _subfolders(root).items():
            files = list(_image_files(folder, folder.name, frozenset()))
            _warn_of_unsupported(root, files)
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
        return str(self.root / self._files[index])

    def encoded(self, index: int) -> tuple[bytes, int]:
        with reading(self.describe(index)):
            return (self.root / self._files[index]).read_bytes(), int(self.labels[index])

    def fingerprint(self) -> str:
        """Hashes every name and label, the sizes of many files and the content of a few."""
        digest = hashlib.sha256(os.fsencode(composed("\n".join(self._files))))
        digest.update(self.labels.astype("<i4").tobytes())
        for file in self._files[:: len(self) // _MAX_SIZES_HASHED + 1]:
            path = self.root / file
            digest.update(b"%d " % (path.stat().st_size if path.exists() else 0))
        for index in range(0, len(self), len(self) // 16 + 1):
            digest.update(self.encoded(index)[0])
        return f"{len(self)}:{digest.hexdigest()[:16]}"


def _has_images(folder: Path) -> bool:
    files = _image_files(folder, folder.name, frozenset())
    return any(file.lower().endswith(SUFFIXES) for file in files)


def _warn_of_unsupported(root: Path, files: list[str]) -> None:
    if unsupported := [file for file in files if file.lower().endswith(UNSUPPORTED_SUFFIXES)]:
        warnings.warn(
            f"{len(unsupported)} photographs such as {root / unsupported[0]} are left out, as "
            "their format is not read. Convert them to JPEG or PNG."
        )


def _image_files(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    real = folder.resolve()
    if real in ancestors:  # A cycle of symbolic links.
        return
    for entry in visible(folder):
        if entry.is_dir():
            yield from _image_files(Path(entry), f"{prefix}/{entry.name}", ancestors | {real})
        elif entry.name.lower().endswith(SUFFIXES + UNSUPPORTED_SUFFIXES):
            yield f"{prefix}/{entry.name}"
