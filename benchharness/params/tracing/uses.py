"""Turns the ways in which a model uses a tensor into its role."""

import collections
import dataclasses
import enum
import itertools
from collections.abc import Collection, Hashable, Sequence

from benchharness.hyperparameters.schema import Role
from benchharness.params.roles import PRODUCT_ROLES, Factor, Part, TensorRole
from benchharness.params.tracing.views import Piece, Shape, View


class Kind(enum.IntEnum):
    """Of a tensor's several uses, the highest decides: a tied embedding is looked up too."""

    UNCLEAR = enum.auto()
    ADDED = enum.auto()
    MULTIPLIED = enum.auto()
    PRODUCT_OF_PARAMETERS = enum.auto()
    POSITIONS = enum.auto()
    PRODUCT = enum.auto()
    LOOKED_UP = enum.auto()


_ROLES: dict[Kind, Role] = {
    Kind.UNCLEAR: "other",
    Kind.ADDED: "bias",
    Kind.MULTIPLIED: "scale",
    Kind.PRODUCT_OF_PARAMETERS: "hidden",
    Kind.POSITIONS: "embedding",
    Kind.PRODUCT: "hidden",
    Kind.LOOKED_UP: "embedding",
}


@dataclasses.dataclass(frozen=True)
class Use:
    """One place where a tensor meets the data.

    Attributes:
        parts: The pieces that are not outputs.
        operand: Identifies the activation that it is applied to.
        on_raw_inputs: Whether no product or lookup came before.
        bias_of: The kernel whose product it is added to.
    """

    kind: Kind
    view: View
    parts: dict[Piece, Part] = dataclasses.field(default_factory=dict)
    operand: Hashable = None
    on_raw_inputs: bool = False
    bias_of: str | None = None


def role_of(shape: Shape, uses: Sequence[Use], is_last_product: bool) -> TensorRole:
    if not uses:
        return TensorRole.with_parts("other", shape, ["out"] * len(shape))
    kind = max(use.kind for use in uses)
    is_tied = kind == Kind.LOOKED_UP and any(use.kind == Kind.PRODUCT for use in uses)
    uses = [use for use in uses if use.kind == kind]
    role, first = _ROLES[kind], uses[0]
    if kind == Kind.PRODUCT and is_last_product:
        role = "head"
    elif kind == Kind.PRODUCT and all(use.on_raw_inputs for use in uses):
        role = "input"
    stack = first.view.stack | ({piece for piece, _ in first.view.picks} - _fused(uses))
    factors = _factors(shape, first.parts | dict.fromkeys(stack, "stack"))
    found = TensorRole(role, shape, factors, role in PRODUCT_ROLES, first.bias_of, is_tied)
    return (
        dataclasses.replace(found, role="other").as_role(role) if kind == Kind.POSITIONS else found
    )


def _fused(uses: Collection[Use]) -> set[Piece]:
    """Slices that all multiply one activation, as query, key and value do, are one wide matrix."""
    positions = collections.defaultdict(set)
    for use in uses:
        for piece, position in use.view.picks:
            positions[piece, use.operand].add(position)
    return {piece for (piece, operand), at in positions.items() if operand and len(at) > 1}


def _factors(shape: Shape, parts: dict[Piece, Part]) -> tuple[Factor, ...]:
    factors = []
    for axis, size in enumerate(shape):
        ends = (end for piece in parts if piece.axis == axis for end in (piece.low, piece.high))
        cuts = sorted({1, size, *ends}, reverse=True) if size > 1 else [size, 1]
        for high, low in itertools.pairwise(cuts):
            factors.append(Factor(axis, high // low, parts.get(Piece(axis, low, high), "out")))
    return tuple(factors)
