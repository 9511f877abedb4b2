"""Stand-ins for the parameters that a script keeps in another shape than an optimizer expects."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import nn

from ..standalone.groups import Trained
from ..standalone.recipe import MATRIX_ROLES, Recipe

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Layout:
    """Gives an optimizer for matrices its tensors as the trainer does: outputs first."""

    def __init__(
        self, recipe: Recipe, trained: Sequence[Trained], models: Sequence[nn.Module]
    ) -> None:
        chosen = [one for one in trained if recipe.chooses(one.role, one.param.ndim)]
        is_for_matrices = recipe.only_roles is not None and recipe.takes != "model"
        self._turned = _inputs_first(models) & {one.param for one in chosen if is_for_matrices}
        self._flat = {
            one.param
            for one in trained
            if recipe.flatten_kernels and one.param.ndim > 2
            if one.role in MATRIX_ROLES
        }
        self._matrices = {
            param: nn.Parameter(self._laid_out(param, param.detach()))
            for param in self._turned | self._flat
        }
        self.given = [
            dataclasses.replace(one, param=self._matrices.get(one.param, one.param))
            for one in trained
        ]

    def read_values(self) -> None:
        for param, matrix in self._matrices.items():
            matrix.data = self._laid_out(param, param.data)

    def read_gradients(self) -> None:
        for param, matrix in self._matrices.items():
            matrix.grad = None if param.grad is None else self._laid_out(param, param.grad)

    def write_values(self) -> None:
        for param, matrix in self._matrices.items():
            if param.data_ptr() != matrix.data_ptr():
                place = param.data.transpose(0, 1) if param in self._turned else param.data
                place.copy_(matrix.data.view(place.shape))

    def _laid_out(self, param: nn.Parameter, values: torch.Tensor) -> torch.Tensor:
        """Where it can, it shares their memory."""
        values = values.transpose(0, 1).contiguous() if param in self._turned else values
        return values.flatten(1) if param in self._flat else values


def _inputs_first(models: Sequence[nn.Module]) -> set[nn.Parameter]:
    """`Conv1D` is Hugging Face's linear layer for GPT-2."""
    return {
        param
        for module in models
        for name, param in module.named_parameters(recurse=False)
        if name == "weight"
        if (isinstance(module, _TRANSPOSED) and module.groups == 1)
        or (type(module).__name__ == "Conv1D" and param.ndim == 2)
    }
