"""Reads the weights of a torchvision or timm ResNet."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np

from benchharness.models.pretrained.weights_file import WeightsFile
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


def import_resnet(
    file: WeightsFile, module: nn.Module, template: Mapping[str, Tree]
) -> dict[str, Tree]:
    """A head for another number of classes starts from zero, with a warning, for fine-tuning."""
    _fit_head(file.tensors, template["params"]["head"]["kernel"].shape, file.path)
    for name, tensor in file.tensors.items():
        if ".se." in name and tensor.shape[2:] == (1, 1):
            file.tensors[name] = tensor[:, :, 0, 0]

    def take(our_path: str, wanted: Any) -> np.ndarray:
        # PyTorch puts the output channels first, and the input channels second.
        shape = (*wanted.shape[:-3:-1], *wanted.shape[:-2])
        tensor = file.take(_torch_name(our_path), shape, wanted.dtype)
        return np.ascontiguousarray(tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T)

    variables = {name: map_with_path(take, template[name]) for name in ("params", "batch_stats")}
    file.check_all_taken(ignored_suffix="num_batches_tracked")
    return variables


def _torch_name(our_path: str) -> str:
    name = our_path[1:].replace("/", ".")
    for pattern, replacement in _LAYER_NAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _fit_head(tensors: dict[str, np.ndarray], shape: tuple[int, ...], path: Path) -> None:
    features, classes = shape
    weight, bias = (np.shape(tensors.get(name, 0)) for name in ("fc.weight", "fc.bias"))
    if len(bias) == 1 and weight == (*bias, features) and bias != (classes,):
        warnings.warn(
            f"fc.weight of {path} is for {bias[0]} classes and the dataset has {classes}, so the "
            "head starts from zero and must be trained."
        )
        tensors["fc.weight"], tensors["fc.bias"] = np.zeros((classes, features)), np.zeros(classes)
