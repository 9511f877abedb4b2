"""A safetensors file of PyTorch's tensors, each of which must be taken exactly once."""

import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchharness.errors import InputError

_WRAPPER = re.compile(r"^(module\.|_orig_mod\.|model\.)+")  # DataParallel, compile, Lightning.


class WeightsFile:
    """`tensors` has those that are not yet taken."""

    def __init__(self, path: Path) -> None:
        import ml_dtypes  # noqa: F401  Gives NumPy the type bfloat16.
        import safetensors.numpy

        try:
            tensors = safetensors.numpy.load_file(path)
        except (OSError, TypeError, AttributeError, safetensors.SafetensorError) as error:
            raise InputError(f"cannot read {path} as a safetensors file: {error}.") from None
        self.path = path
        self.tensors: dict[str, np.ndarray] = {}
        for written, tensor in tensors.items():
            if (name := _WRAPPER.sub("", written)) in self.tensors:
                raise InputError(f"{path} has two tensors for {name}. Save one model in a file.")
            self.tensors[name] = tensor

    def take(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        if name not in self.tensors:
            raise _misfit(f"{self.path} has no tensor {name}")
        tensor = self.tensors.pop(name)
        if tensor.shape != shape:
            raise _misfit(
                f"the tensor {name} of {self.path} has the shape {tensor.shape}, but the model "
                f"needs {shape}"
            )
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise InputError(
                f"the tensor {name} of {self.path} is {tensor.dtype}, and not floating point. "
                "Dequantize the weights first."
            )
        tensor = tensor.astype(dtype, copy=False)
        if not np.isfinite(tensor).all():
            raise InputError(f"the tensor {name} of {self.path} holds NaN or infinity.")
        return tensor

    def check_all_taken(self, ignored_suffix: str) -> None:
        if unused := [name for name in self.tensors if not name.endswith(ignored_suffix)]:
            raise _misfit(f"{self.path} has a tensor {min(unused)}, which the model lacks")


def _misfit(problem: str) -> InputError:
    return InputError(f"{problem}. Do num_layers and the other hparams describe the same model?")
