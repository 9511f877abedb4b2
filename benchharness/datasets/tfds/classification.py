"""Any classification set that TFDS has prepared."""

import math

import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.splits import Records, Split, hold_out_tenths
from benchharness.datasets.images.arrays import in_canonical_order, scale_pixels
from benchharness.datasets.images.options import ImageOptions
from benchharness.datasets.images.stream import ImageStream, image_dataset
from benchharness.datasets.tfds.folder import TfdsFolder, open_tfds
from benchharness.datasets.tfds.labelled_split import ClassificationRecords
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.registry import datasets

MAX_BYTES_IN_MEMORY = 2**29

_SPLIT_NAMES = {
    "train": ("train",),
    "valid": ("validation", "valid", "val", "dev"),
    "test": ("test",),
}


@datasets.register("tfds")
def tfds(location: Location, *, tfds_name: str, image_size: PositiveInt | None = None) -> Dataset:
    """The TFDS set NAME[/CONFIG][:VERSION], which has one image or tensor and one class label.

    Images of one size are only scaled to [0, 1]. Those of many sizes, or any if `image_size` is
    set, are cropped and normalized as ImageNet's are.
    """
    sources = _labelled_splits(open_tfds(location, tfds_name))
    first = next(iter(sources.values()))
    is_image, shape = first.input.kind == "image", first.input.shape or (1,)
    splits: dict[str, Split]
    if is_image and (image_size or -1 in shape):
        options = ImageOptions(image_size=image_size or ImageOptions.image_size)
        splits = {split: ImageStream(source, options) for split, source in sources.items()}
        return image_dataset(hold_out_tenths(splits), first.num_classes, options)
    if image_size or -1 in shape:
        raise InputError(
            f"the inputs of {tfds_name} are tensors of shape {shape}. They must all have one "
            "shape, and image_size cannot resize them."
        )
    example_bytes = math.prod(shape) * np.dtype(np.uint8 if is_image else np.float32).itemsize
    if example_bytes * sum(map(len, sources.values())) <= MAX_BYTES_IN_MEMORY:
        splits = {split: in_canonical_order(source.load()) for split, source in sources.items()}
    else:
        splits = {split: Records(source) for split, source in sources.items()}
    spec = DataSpec(input_shape=shape, output_shape=(first.num_classes,))
    return Dataset(spec, hold_out_tenths(splits), scale_pixels if is_image else None)


def _labelled_splits(folder: TfdsFolder) -> dict[str, ClassificationRecords]:
    sources = {}
    for split, names in _SPLIT_NAMES.items():
        name = next((name for name in names if name in folder.split_names), None)
        if name and (source := ClassificationRecords(folder, name)).is_labelled():
            sources[split] = source
    if not sources:
        raise InputError(
            f"{folder.path} has no labelled split named train, validation or test. "
            f"Its splits are {', '.join(folder.split_names)}."
        )
    return sources
