"""Reads fastMRI's single-coil HDF5 files, with errors that name the file."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchharness.errors import InputError, import_extra

_KSPACE, _TARGET = "kspace", "reconstruction_esc"
_MAX_SIDE = 4096


@dataclasses.dataclass(frozen=True)
class Volume:
    """One scan. `maximum` is the largest value of its target images."""

    path: Path
    num_slices: int
    maximum: float

    @classmethod
    def checked(cls, path: Path, image_size: int) -> "Volume":
        """Reads only the header."""
        with _opened(path) as file:
            kspace, target = _array(file, _KSPACE, "c", path), _array(file, _TARGET, "f", path)
            if len(kspace) != len(target) or not len(kspace):
                raise InputError(
                    f"{path} has {len(kspace)} slices of {_KSPACE} and {len(target)} of {_TARGET}."
                )
            if min(*kspace.shape[1:], *target.shape[1:]) < image_size:
                raise InputError(
                    f"image_size is {image_size}, but {path} has {_KSPACE} of {kspace.shape[1:]} "
                    f"and {_TARGET} of {target.shape[1:]}."
                )
            maximum = np.asarray(file.attrs.get("max"))
            if maximum.dtype.kind not in "fiu" or maximum.size != 1 or not 0 < maximum < np.inf:
                raise InputError(
                    f"{path} needs the attribute max, the largest value of {_TARGET}, as the range "
                    f"for SSIM. It must be a positive number, not {maximum}."
                )
            return cls(path, len(kspace), maximum.item())

    def read(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """A slice's k-space and its target image."""
        with _opened(self.path) as file:
            kspace, target = file[_KSPACE][number], file[_TARGET][number]
        if not (np.isfinite(kspace).all() and np.isfinite(target).all()):
            raise InputError(f"slice {number} of {self.path} holds NaN or infinity.")
        return kspace, target


def has_targets(path: Path) -> bool:
    """fastMRI's own test and challenge volumes have none."""
    with _opened(path) as file:
        return _TARGET in file


def _array(file: Any, name: str, kind: str, path: Path) -> Any:
    array = file.get(name)
    if not hasattr(array, "shape"):
        raise InputError(
            f"{path} has no array {name}, so it is not a single-coil volume of fastMRI's training "
            f"or validation set. It has: {', '.join(file) or 'nothing'}."
        )
    if array.ndim != 3 or array.dtype.kind != kind:
        raise InputError(
            f"{name} in {path} is {array.dtype} of shape {array.shape}, but single-coil data is "
            f"{'complex' if kind == 'c' else 'floating point'}, in (slices, rows, columns)."
        )
    if max(array.shape) > _MAX_SIDE:
        raise InputError(
            f"{name} in {path} has the shape {array.shape}, and the limit is {_MAX_SIDE:,} along "
            "each axis."
        )
    if not _is_written(array):
        raise InputError(f"{path} does not hold all the values of {name}. Write or copy it again.")
    return array


def _is_written(array: Any) -> bool:
    """HDF5 gives zeros for whatever was declared and never written."""
    if array.chunks is None:
        return array.id.get_storage_size() == array.nbytes
    counts = (-(-side // chunk) for side, chunk in zip(array.shape, array.chunks, strict=True))
    return array.id.get_num_chunks() >= math.prod(counts)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    h5py = import_extra("h5py", "the dataset fastmri", "mri")
    try:
        # Network file systems often refuse the lock, and nothing is written.
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except InputError:
        raise
    except (OSError, LookupError, RuntimeError, TypeError, ValueError) as error:  # h5py's kinds.
        raise InputError(f"cannot read {path} as HDF5: {error}.") from None
