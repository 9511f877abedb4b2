"""The user's own photographs, one folder for each class."""

from typing import Any

from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.core.splits import Split, hold_out_tenths
from benchharness.datasets.images.options import ImageOptions, takes_image_options
from benchharness.datasets.images.stream import ImageStream, image_dataset
from benchharness.datasets.vision.class_folders import (
    ClassFolders,
    has_images,
    split_folders,
    subfolders,
)
from benchharness.errors import InputError
from benchharness.registry import datasets


@datasets.register("image_folder")
@takes_image_options
def image_folder(location: Location, **hparams: Any) -> Dataset:
    """Images in CLASS/, or in train/CLASS/, val/CLASS/ and test/CLASS/. Classes sort by name."""
    options = ImageOptions(**hparams)
    root = location.existing("image_folder", "a folder with one folder of images for each class")
    folders = split_folders(root)
    if not any(map(subfolders, folders.values())):  # Then `test` would be the name of a class.
        folders = {"train": root}
    defining = folders.get("train") or folders.get("valid") or folders["test"]
    classes = [name for name, folder in subfolders(defining).items() if has_images(folder)]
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
