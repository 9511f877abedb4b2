"""How a tensor compares with its counterpart in the base model, and how large it starts."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.params.roles import TensorRole


@dataclasses.dataclass(frozen=True)
class Ratios:
    """`depth` is the ratio of the numbers of residual branches, for a tensor inside one."""

    tensor: TensorRole
    base: TensorRole
    depth: float = 1.0

    @property
    def fan_in(self) -> float:
        # A lookup takes one row, however many there are.
        return 1.0 if self.tensor.role == "embedding" else self.tensor.fan_in / self.base.fan_in

    @property
    def fan_out(self) -> float:
        return self.tensor.fan_out / self.base.fan_out

    @property
    def initial_std(self) -> float:
        """Of the initial entries, over that of the base model's."""
        return self.fan_in ** (-1 if self.tensor.role == "head" else -0.5)

    @property
    def sgd_rate(self) -> float:
        return self.depth * self.fan_out / self.fan_in

    def shrinkage(self, training: TrainingHparams) -> float:
        """The factor of the product of the learning rate and the weight decay."""
        width = self.fan_out if self.fan_in == 1 else self.fan_in
        return 1 / width if training.mup_weight_decay == "inverse_width" else 1.0


class Drawn(NamedTuple):
    """An initialized tensor: the shape of one layer, and the root mean square of its entries."""

    layer_shape: tuple[int, ...]
    rms: float


def initial_factors(
    ratios: Mapping[str, Ratios], own: Mapping[str, Drawn], base: Mapping[str, Drawn]
) -> dict[str, float]:
    """Measured, since a model or an initializer may already scale with the width in any way."""
    return {
        path: ratios[path].initial_std * base[path].rms / own[path].rms
        for path in ratios
        if own[path].rms and base[path].rms
    }


def depth_factors(narrow: Mapping[str, Drawn], base: Mapping[str, Drawn]) -> dict[str, float]:
    """Undoes an initialization that depends on the depth, which the two models alone differ in."""
    own, wanted = _by_kind(narrow), _by_kind(base)
    kinds = {path: _kind(path, tensor) for path, tensor in narrow.items()}
    return {p: wanted[k] / own[k] for p, k in kinds.items() if own[k] and wanted.get(k)}


def _kind(path: str, tensor: Drawn) -> tuple[str, tuple[int, ...]]:
    return re.sub(r"\d+", "", path), tensor.layer_shape


def _by_kind(tensors: Mapping[str, Drawn]) -> dict[tuple[str, tuple[int, ...]], float]:
    squares = collections.defaultdict(list)
    for path, tensor in tensors.items():
        squares[_kind(path, tensor)].append(tensor.rms**2)
    return {kind: math.sqrt(sum(values) / len(values)) for kind, values in squares.items()}
