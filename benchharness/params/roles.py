"""The role of a tensor in its model, and which of its axes are inputs, outputs and layers."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from benchharness.hyperparameters.schema import Role
from benchharness.params.paths import Tree, map_with_path

Part = Literal["stack", "window", "in", "out"]
_PART_ORDER = ("stack", "window", "in", "out")

PRODUCT_ROLES = ("input", "hidden", "head")


class Factor(NamedTuple):
    """An axis, or a part of one that the model splits by reshaping."""

    axis: int
    size: int
    part: Part


@dataclasses.dataclass(frozen=True)
class TensorRole:
    """One row of the table of roles: a tensor as `stack` matrices of `fan_in` by `fan_out`.

    Attributes:
        role: `embedding`, `input`, `hidden`, `head`, `bias`, `scale` or `other`.
        shape: The tensor's shape.
        factors: Internal: the axes in order, each with the part that it plays.
        is_kernel: Internal: whether initializers redraw it.
        bias_of: Internal: for a bias, the path of the kernel whose product it is added to.
        is_tied: Internal: whether an embedding is also used as a kernel.
    """

    role: Role
    shape: tuple[int, ...]
    factors: tuple[Factor, ...]
    is_kernel: bool
    bias_of: str | None = None
    is_tied: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def with_parts(cls, role: Role, shape: Sequence[int], parts: Sequence[Part]) -> "TensorRole":
        factors = tuple(map(Factor, range(len(shape)), shape, parts))
        return cls(role, tuple(shape), factors, role in PRODUCT_ROLES)

    @property
    def stack(self) -> int:
        return math.prod(self._sizes("stack"))

    @property
    def fan_in(self) -> int:
        return math.prod(self._sizes("window", "in"))

    @property
    def fan_out(self) -> int:
        return math.prod(self._sizes("out"))

    @property
    def window(self) -> tuple[int, ...]:
        """The sides of a convolution's window; empty for any other tensor."""
        return self._sizes("window")

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """The shape that one layer of the stack would have alone."""
        sizes: dict[int, int] = {}
        for axis, size, part in self.factors:
            if part != "stack":
                sizes[axis] = sizes.get(axis, 1) * size
        return tuple(sizes.values())

    def to_matrices(self, tensor: jax.Array) -> jax.Array:
        """Returns `tensor` in the shape (stack, fan_in, fan_out)."""
        return self._arranged(tensor, _PART_ORDER).reshape(self.stack, self.fan_in, self.fan_out)

    def from_matrices(self, tensor: jax.Array) -> jax.Array:
        """The inverse of `to_matrices`."""
        return self._restored(tensor, _PART_ORDER)

    def to_layers(self, tensor: jax.Array) -> jax.Array:
        """Returns `tensor` in the shape (stack, *layer_shape)."""
        return self._arranged(tensor, ["stack"]).reshape(self.stack, *self.layer_shape)

    def from_layers(self, tensor: jax.Array) -> jax.Array:
        """The inverse of `to_layers`."""
        return self._restored(tensor, ["stack"])

    def as_role(self, role: Role) -> "TensorRole":
        """With another role. Unless its inputs are known, a matrix has its outputs last."""
        is_matrix, factors = role in (*PRODUCT_ROLES, "embedding"), list(self.factors)
        own = [i for i, factor in enumerate(factors) if factor.part != "stack"]
        if not is_matrix or self.role not in (*PRODUCT_ROLES, "embedding"):
            for i in own:
                factors[i] = factors[i]._replace(part="in" if is_matrix and i < own[-1] else "out")
        is_kernel, is_tied = role in PRODUCT_ROLES, self.is_tied and role == "embedding"
        return TensorRole(role, self.shape, tuple(factors), is_kernel, self.bias_of, is_tied)

    def _sizes(self, *parts: Part) -> tuple[int, ...]:
        return tuple(factor.size for factor in self.factors if factor.part in parts)

    def _order(self, first: Sequence[str]) -> list[int]:
        ranks = [first.index(f.part) if f.part in first else len(first) for f in self.factors]
        return np.argsort(ranks, stable=True).tolist()

    def _arranged(self, tensor: jax.Array, first: Sequence[str]) -> jax.Array:
        return tensor.reshape([f.size for f in self.factors]).transpose(self._order(first))

    def _restored(self, tensor: jax.Array, first: Sequence[str]) -> jax.Array:
        order = self._order(first)
        arranged = tensor.reshape([self.factors[i].size for i in order])
        return arranged.transpose(np.argsort(order).tolist()).reshape(self.shape)


class Roles(dict[str, TensorRole]):
    """The table of roles, by path."""

    def map(self, function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
        """Like `jax.tree.map` over the parameters, with each one's row as the first argument."""
        return map_with_path(lambda path, *leaves: function(self[path], *leaves), tree, *others)
