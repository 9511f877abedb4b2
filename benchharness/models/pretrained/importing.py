"""Chooses the importer of a model."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn

from benchharness.errors import InputError
from benchharness.models.pretrained.llama import import_llama
from benchharness.models.pretrained.resnet import import_resnet
from benchharness.models.pretrained.weights_file import WeightsFile
from benchharness.params.paths import Tree

_IMPORTERS: dict[str, Callable[[WeightsFile, Any, Mapping[str, Tree]], dict[str, Tree]]] = {
    "llama": import_llama,
    "resnet": import_resnet,
}


def import_variables(
    path: Path, model: str, module: nn.Module, template: Mapping[str, Tree]
) -> dict[str, Tree]:
    """The tensors of a safetensors file, as Flax collections with the shapes in `template`."""
    file = WeightsFile(path)
    if model not in _IMPORTERS:
        names = " or ".join(sorted(_IMPORTERS, reverse=True))
        raise InputError(f"{path} can only be imported into the model {names}, not {model}.")
    return _IMPORTERS[model](file, module, template)
