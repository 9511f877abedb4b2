"""Reads the weights of a torchvision or timm ResNet from a safetensors file."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchharness.errors import InputError
from benchharness.params.paths import Tree, map_with_path

_LAYER_NAMES: tuple[tuple[str, Any], ...] = (
    (r"^stem_conv", "conv1"),
    (r"^stem_norm", "bn1"),
    (r"^head", "fc"),
    (r"^stage(\d)_block(\d+)", lambda match: f"layer{match[1]}.{int(match[2]) - 1}"),
    (r"\.norm(\d)", r".bn\1"),
    (r"projection_norm", "downsample.1"),
    (r"projection", "downsample.0"),
    (r"se\.squeeze", "se.fc1"),
    (r"se\.excite", "se.fc2"),
    (r"\.(kernel|scale)$", ".weight"),
    (r"\.(mean|var)$", r".running_\1"),
)
_ADVICE = "Do num_layers and the other hparams describe the same ResNet?"
_WRAPPER = re.compile(r"^(module\.|_orig_mod\.|model\.)+")  # DataParallel, compile, Lightning.


def read_torch_resnet(path: Path, model: str, template: Mapping[str, Tree]) -> tuple[Tree, Tree]:
    """The file's tensors as the `params` and `batch_stats` whose shapes `template` has.

    A head for another number of classes is replaced by zeros, with a warning, for fine-tuning.
    """
    tensors = _read(path)
    if model != "resnet":
        raise InputError(f"{path} can only be imported into the model resnet, not {model}.")
    _fit_head(tensors, template["params"]["head"]["kernel"].shape, path)

    def take(our_path: str, wanted: Any) -> np.ndarray:
        name = _torch_name(our_path)
        if name not in tensors:
            raise InputError(f"{path} has no tensor {name}, for {our_path}. {_ADVICE}")
        tensor = tensors.pop(name)
        if ".se." in name and tensor.shape[2:] == (1, 1):
            tensor = tensor[:, :, 0, 0]
        # PyTorch puts the output channels first, and the input channels second.
        expected = (*wanted.shape[:-3:-1], *wanted.shape[:-2])
        if tensor.shape != expected:
            raise InputError(
                f"the tensor {name} of {path} has the shape {tensor.shape}, but the model needs "
                f"{expected}. {_ADVICE}"
            )
        if not np.isfinite(tensor).all():
            raise InputError(f"the tensor {name} of {path} holds NaN or infinity.")
        ours = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        return np.ascontiguousarray(ours, wanted.dtype)

    params, batch_stats = (map_with_path(take, template[n]) for n in ("params", "batch_stats"))
    if unused := [name for name in tensors if not name.endswith("num_batches_tracked")]:
        raise InputError(f"{path} has a tensor {min(unused)}, which the model lacks. {_ADVICE}")
    return params, batch_stats


def _torch_name(our_path: str) -> str:
    name = our_path[1:].replace("/", ".")
    for pattern, replacement in _LAYER_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _read(path: Path) -> dict[str, np.ndarray]:
    import ml_dtypes  # noqa: F401  Gives NumPy the type bfloat16.
    import safetensors.numpy

    try:
        tensors = safetensors.numpy.load_file(path)
    except (OSError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}.") from None
    return {_WRAPPER.sub("", name): tensor for name, tensor in tensors.items()}


def _fit_head(tensors: dict[str, np.ndarray], shape: tuple[int, ...], path: Path) -> None:
    features, classes = shape
    weight, bias = (np.shape(tensors.get(name, 0)) for name in ("fc.weight", "fc.bias"))
    if len(bias) == 1 and weight == (*bias, features) and bias != (classes,):
        warnings.warn(
            f"fc.weight of {path} is for {bias[0]} classes and the dataset has {classes}, so the "
            "head starts from zero and must be trained.",
            stacklevel=1,
        )
        tensors["fc.weight"], tensors["fc.bias"] = np.zeros((classes, features)), np.zeros(classes)
