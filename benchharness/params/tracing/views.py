"""Follows the axes of a parameter through the reshapes, transposes and slices before its use."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal

Shape = tuple[int, ...]
PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
KEEPING_VALUES = ("name", "convert_element_type", "copy", "sharding_constraint")
REARRANGING = (*KEEPING_VALUES, "reshape", "transpose", "squeeze", "broadcast_in_dim")


class Piece(NamedTuple):
    """The digit of an axis's index that has the place value `low` and the base `high / low`."""

    axis: int
    low: int
    high: int

    @property
    def size(self) -> int:
        return self.high // self.low


Dims = tuple[tuple[Piece, ...], ...]


@dataclasses.dataclass(frozen=True)
class View:
    """How an array was computed from one parameter, without using the model's inputs.

    Attributes:
        dims: For each axis of the array, the pieces of the parameter's axes that run along it.
        stack: Pieces that a scan or a router has taken one slice of.
        picks: Pieces that indexing has taken one slice of, each with its position.
        is_gathered: Whether constant indices have looked up several of its rows.
        is_added: Whether it was added to another parameter, as a bias is to learned queries.
    """

    path: str
    dims: Dims
    stack: frozenset[Piece] = frozenset()
    picks: frozenset[tuple[Piece, Hashable]] = frozenset()
    is_gathered: bool = False
    is_added: bool = False

    @classmethod
    def whole(cls, path: str, shape: Shape) -> "View":
        return cls(path, tuple((Piece(axis, 1, size),) for axis, size in enumerate(shape)))

    @property
    def rank(self) -> int:
        return sum(piece.size > 1 for piece in self.pieces())

    def pieces(self, axes: Iterable[int] | None = None) -> frozenset[Piece]:
        axes = range(len(self.dims)) if axes is None else axes
        return frozenset(piece for axis in axes for piece in self.dims[axis])

    def moved(self, sources: Iterable[int | None]) -> "View":
        """With these of its axes, in this order. None stands for a new axis."""
        return dataclasses.replace(
            self, dims=tuple(() if axis is None else self.dims[axis] for axis in sources)
        )

    def without(self, axes: Iterable[int]) -> "View":
        return self.moved(axis for axis in range(len(self.dims)) if axis not in axes)

    def scanned(self) -> "View":
        return dataclasses.replace(self.without([0]), stack=self.stack | self.pieces([0]))

    def picked(self, axis: int, position: Hashable) -> "View":
        rest = self.moved(None if i == axis else i for i in range(len(self.dims)))
        return dataclasses.replace(
            rest, picks=self.picks | {(p, position) for p in self.dims[axis]}
        )


def follow(view: View, equation: JaxprEqn, operand: int, result: int) -> View | None:
    """The view in one result of `equation`; None if that is a summary, such as a sum."""
    old, new = shape_of(equation.invars[operand]), shape_of(equation.outvars[result])
    name = equation.primitive.name
    if 0 in old or (name.startswith(("reduce_", "arg")) and name != "reduce_precision"):
        return None
    if name in _RULES and (operand == 0 or name == "stack"):
        return _RULES[name](view, equation, old, new, result)
    if not old:
        return view.moved([None] * len(new))
    return view if len(old) == len(new) else None


def shape_of(variable: Any) -> Shape:
    return getattr(variable.aval, "shape", ())


def result_axes(equation: JaxprEqn, side: int) -> list[int | None]:
    """For each axis of a `dot_general`'s result, the axis of one operand that runs along it."""
    summed, batch = equation.params["dimension_numbers"]
    axes: list[int | None] = list(batch[side])
    for i, operand in enumerate(equation.invars):
        free = (
            axis for axis in range(len(shape_of(operand))) if axis not in (*summed[i], *batch[i])
        )
        axes += [axis if i == side else None for axis in free]
    return axes


def _reshape(view: View, equation: JaxprEqn, old: Shape, new: Shape, _: int) -> View:
    if order := equation.params.get("dimensions"):
        view, old = view.moved(order), tuple(old[axis] for axis in order)
    olds, news = ([i for i, size in enumerate(shape) if size > 1] for shape in (old, new))
    dims: list[tuple[Piece, ...]] = [()] * len(new)
    while olds:  # Each turn takes the fewest axes on both sides that have one total size.
        sources, targets = [olds.pop(0)], [news.pop(0)]
        while excess := math.prod(old[i] for i in sources) - math.prod(new[i] for i in targets):
            if excess < 0:
                sources.append(olds.pop(0))
            else:
                targets.append(news.pop(0))
        pieces = tuple(piece for i in sources for piece in view.dims[i])
        parts = _divided(pieces, [new[i] for i in targets]) or [pieces] * len(targets)
        for axis, part in zip(targets, parts, strict=True):
            dims[axis] = part
    return dataclasses.replace(view, dims=tuple(dims))


def _divided(pieces: Sequence[Piece], sizes: Sequence[int]) -> list[tuple[Piece, ...]] | None:
    """The pieces of each new axis, or None if the sizes cut across them."""
    if math.prod(piece.size for piece in pieces) != math.prod(sizes):
        return None
    waiting, parts = list(pieces), []
    for size in sizes:
        part = []
        while size > 1:
            piece = waiting.pop(0)
            if size % piece.size:
                if piece.size % size:
                    return None
                waiting.insert(0, piece._replace(high=piece.high // size))
                piece = piece._replace(low=piece.high // size)
            part.append(piece)
            size //= piece.size
        parts.append(tuple(part))
    return parts


def _broadcast(view: View, equation: JaxprEqn, old: Shape, new: Shape, _: int) -> View:
    sources = {to: axis for axis, to in enumerate(equation.params["broadcast_dimensions"])}
    return view.moved(map(sources.get, range(len(new))))


def _slice(view: View, equation: JaxprEqn, old: Shape, new: Shape, result: int) -> View:
    starts = equation.params.get("start_indices") or [
        int(start.val) if isinstance(start, Literal) else start for start in equation.invars[1:]
    ]
    for axis, (before, after) in enumerate(zip(old, new, strict=True)):
        if after == 1 < before:
            view = view.picked(axis, starts[axis] if starts else result)
    return view


def _stack(view: View, equation: JaxprEqn, old: Shape, new: Shape, _: int) -> View:
    axis = equation.params["axis"]
    return view.moved([*range(axis), None, *range(axis, len(old))])


def _unstack(view: View, equation: JaxprEqn, old: Shape, new: Shape, result: int) -> View:
    return view.picked(equation.params["axis"], result).without([equation.params["axis"]])


def _gather(view: View, equation: JaxprEqn, old: Shape, new: Shape, _: int) -> View:
    numbers = equation.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = dict(
        zip(numbers.offset_dims, (i for i in range(len(old)) if i not in dropped), strict=True)
    )
    if all(size == 1 for axis, size in enumerate(new) if axis not in kept):
        for axis in dropped:
            view = view.picked(axis, id(equation.invars[1]))
        return view.moved(map(kept.get, range(len(new))))
    looked_up = tuple(piece for axis in dropped for piece in view.dims[axis])
    dims = tuple(view.dims[kept[axis]] if axis in kept else looked_up for axis in range(len(new)))
    return dataclasses.replace(view, dims=dims, is_gathered=True)


_RULES: dict[str, Callable[[View, JaxprEqn, Shape, Shape, int], View]] = {
    "broadcast_in_dim": _broadcast,
    "dynamic_slice": _slice,
    "gather": _gather,
    "reshape": _reshape,
    "slice": _slice,
    "split": _slice,
    "squeeze": lambda view, equation, *_: view.without(equation.params["dimensions"]),
    "stack": _stack,
    "transpose": lambda view, equation, *_: view.moved(equation.params["permutation"]),
    "unstack": _unstack,
}
