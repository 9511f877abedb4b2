"""Reconstruction of slices in fastMRI's single-coil layout from a quarter of their columns."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import jax
import numpy as np

from benchharness.datasets.core.dataset import Dataset, DataSpec, Location
from benchharness.datasets.core.known_specs import KNOWN_SPECS, constant_dataset
from benchharness.datasets.core.listing import composed, files_by_folder, folders_with
from benchharness.datasets.core.split_names import by_split, describe_origin, split_words
from benchharness.datasets.core.splits import Batch, Split
from benchharness.datasets.mri.undersampling import column_mask, magnitude
from benchharness.datasets.mri.volumes import Volume, has_targets
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Check
from benchharness.registry import datasets

ImageSize = Annotated[int, Check("at least 7, the window of SSIM", lambda size: size >= 7)]

_EXPECTED = "a folder with singlecoil_train/*.h5 and singlecoil_val/*.h5"
_CLIP = 6


@datasets.register("fastmri", suggests={"loss": "pixel_absolute_error", "metrics": "mri_metrics"})
def fastmri(location: Location, *, image_size: ImageSize = 320) -> Dataset:
    """Single-coil MRI slices: from the image of a quarter of k-space to that of all of it.

    Without test volumes that have targets, the second half of the validation volumes is `test`.

    Args:
        image_size: The side of the central square that inputs and targets are cropped to.
    """
    files = _files(location.existing("fastmri", _EXPECTED))
    splits = {split: Slices(paths, image_size) for split, paths in files.items()}
    return Dataset(_spec(image_size), splits, origin=describe_origin(files))


def _files(root: Path) -> dict[str, list[Path]]:
    def volumes_in(folder: Path) -> list[Path]:
        return [f for files in files_by_folder(folder) for f in files if f.suffix.lower() == ".h5"]

    def is_unlabelled_test(folder: Path) -> bool:
        is_test = "test" in split_words(folder.name) or "challenge" in folder.name
        return is_test and not any(map(has_targets, volumes_in(folder)))

    folders = [folder for folder in folders_with(".h5", root) if not is_unlabelled_test(folder)]
    if not any(split_words(folder.name) for folder in folders):
        raise InputError(f"{root} has no split with .h5 files. For fastmri it is {_EXPECTED}.")
    files = {
        split: [path for folder in named for path in volumes_in(folder)]
        for split, named in by_split(folders).items()
    }
    if "test" not in files and len(held_out := files.get("valid", [])) > 1:
        half = (len(held_out) + 1) // 2  # AlgoPerf's 100 of the 199.
        files |= {"valid": held_out[:half], "test": held_out[half:]}
    return files


class Slices(Split):
    """Reads one slice at a time, and keeps no file open."""

    def __init__(self, paths: Sequence[Path], image_size: int) -> None:
        self._volumes, self._size = [Volume.checked(p, image_size) for p in paths], image_size
        self._starts = np.cumsum([0, *(volume.num_slices for volume in self._volumes)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: np.ndarray, seeds: np.ndarray | None) -> Batch:
        examples = []
        for row, index in enumerate(indices.tolist()):
            number = int(np.searchsorted(self._starts, index, "right")) - 1
            volume = self._volumes[number]
            kspace, target = volume.read(index - self._starts[number])
            rng = None if seeds is None else np.random.default_rng(seeds[row])
            image = magnitude(kspace * column_mask(kspace.shape[1], rng))
            examples.append(_example(self._crop(image), self._crop(target), volume.maximum))
        return jax.tree.map(lambda *arrays: np.stack(arrays), *examples)

    def fingerprint(self) -> str:
        """Hashes what the files hold, since an FFT's last bits depend on the machine."""
        headers = [(composed(v.path.name), v.num_slices, v.maximum) for v in self._volumes]
        digest = hashlib.sha256(b"%a" % headers)
        for volume in self._volumes[:: len(self._volumes) // 16 + 1]:
            for array in volume.read(volume.num_slices // 2):
                digest.update(array.tobytes())
        return f"{len(self)}:{digest.hexdigest()[:16]}"

    def _crop(self, image: np.ndarray) -> np.ndarray:
        top, left = ((side - self._size) // 2 for side in image.shape)
        return image[top : top + self._size, left : left + self._size, None]


def _example(image: np.ndarray, target: np.ndarray, maximum: float) -> Batch:
    """Both images are standardized by the input. The targets have what SSIM needs to undo that."""
    mean = np.float32(image.mean(dtype=float))
    std = np.float32(image.std(dtype=float) or maximum)  # A slice may be empty.
    image, target = (np.clip((x - mean) / std, -_CLIP, _CLIP, dtype="f4") for x in (image, target))
    targets = {"image": target, "mean": mean, "std": std, "max": np.float32(maximum)}
    return {"inputs": image, "targets": targets}


def _spec(size: int) -> DataSpec:
    shape = size, size, 1
    return DataSpec(input_shape=shape, output_shape=shape, target_kind="values")


def _stand_in(image_size: int) -> Dataset:
    spec = _spec(image_size)
    example = _example(np.zeros(spec.input_shape), np.zeros(spec.input_shape), 1.0)
    return constant_dataset(spec, jax.tree.map(lambda array: array[None], example))


KNOWN_SPECS["fastmri"] = _stand_in
