"""Finds experts by what happens after their product.

A kernel whose outputs have two axes may be experts or attention heads. An axis holds experts if
a stack of kernels runs along it next, or if a router weighs or picks its entries.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from benchharness.params.roles import Part
from benchharness.params.tracing.uses import Kind, Use
from benchharness.params.tracing.values import Activation, Outputs, Value
from benchharness.params.tracing.views import Piece, View, follow, result_axes, shape_of

_KINDS = {"add": Kind.ADDED, "sub": Kind.ADDED, "mul": Kind.MULTIPLIED, "div": Kind.MULTIPLIED}


class Experts:
    """Watches the interpreter, and corrects the `uses` that it has noted."""

    def __init__(self, uses: dict[str, list[Use]]) -> None:
        self._uses = uses
        self._parts: dict[str, dict[Piece, Part]] = collections.defaultdict(dict)

    def corrected(self, use: Use) -> Use:
        parts = self._parts[use.view.path] if use.kind == Kind.PRODUCT else {}
        return dataclasses.replace(use, parts=use.parts | parts)

    def after(
        self, equation: JaxprEqn, operands: Sequence[Value], result: Activation, number: int
    ) -> Activation:
        """`result`, which is that `number` of the equation's, with what is followed through it."""
        name, first = equation.primitive.name, operands[0]
        if name in ("gather", "dynamic_slice") and isinstance(first, tuple):
            is_routed = not all(o.is_raw for o in operands if isinstance(o, Activation))
            uses = (use for view in first if is_routed for use in self._uses[view.path][-1:])
            return dataclasses.replace(
                result, rows=tuple(u for u in uses if u.kind == Kind.LOOKED_UP)
            )
        followed: list[Outputs] = []
        for side, operand in enumerate(operands):
            if name == "dot_general":
                followed += self._product(equation, operands, side)
            elif isinstance(operand, Activation):
                if name in _KINDS:
                    self._meets(operand.rows, _KINDS[name], operands[1 - side])
                for outputs in operand.outputs:
                    followed += self._through(equation, operands, side, outputs, number)
        return dataclasses.replace(result, outputs=tuple(dict.fromkeys(followed)))

    def _through(
        self,
        equation: JaxprEqn,
        operands: Sequence[Value],
        side: int,
        outputs: Outputs,
        number: int,
    ) -> list[Outputs]:
        name, view, gated = equation.primitive.name, outputs.view, outputs.gated
        if name == "mul":
            shape = shape_of(equation.invars[1 - side])
            gated |= _gated(view, operands[1 - side], (i for i, n in enumerate(shape) if n > 1))
        elif name == "reduce_sum":
            self._mark(view, view.pieces(equation.params["axes"]) & gated)
        elif name == "gather" and not side:
            picked = equation.params["dimension_numbers"].collapsed_slice_dims
            self._mark(view, _gated(view, operands[1], picked))
        elif name.startswith(("conv_", "ragged_")):
            return []
        moved = follow(view, equation, side, number)
        is_apart = moved and len(_axes_of(moved)) > 1  # Heads are joined again.
        return [Outputs(moved, outputs.inputs, gated)] if moved and is_apart else []

    def _product(self, equation: JaxprEqn, operands: Sequence[Value], side: int) -> list[Outputs]:
        own, other = operands[side], operands[1 - side]
        summed, batch = equation.params["dimension_numbers"]
        axes = result_axes(equation, side)
        if isinstance(own, tuple):
            free = [None if axis in batch[side] else axis for axis in axes]
            found = (Outputs(v.moved(free), v.pieces(summed[side]), frozenset()) for v in own)
            return [outputs for outputs in found if len(_axes_of(outputs.view)) > 1]
        if isinstance(other, tuple):
            for outputs, kernel in ((o, kernel) for o in own.outputs for kernel in other):
                for mine, its in zip(batch[side], batch[1 - side], strict=True):
                    self._mark(outputs.view, outputs.view.dims[mine] if kernel.dims[its] else ())
                for mine, its in zip(summed[side], summed[1 - side], strict=True):
                    if gated := outputs.view.pieces([mine]) & outputs.gated:
                        self._mark(outputs.view, gated)
                        self._mark(kernel, kernel.dims[its] if len(summed[side]) > 1 else ())
            return []
        if math.prod(shape_of(equation.outvars[0])) > math.prod(
            shape_of(equation.invars[side])[axis] for axis in axes if axis is not None
        ):  # The other has axes of its own, as keys have for queries.
            return []
        if not summed[side]:
            return [
                Outputs(o.view.moved(axes), o.inputs, o.gated | _gated(o.view, other, batch[side]))
                for o in own.outputs
            ]
        for outputs in own.outputs:
            if gated := _gated(outputs.view, other, (*summed[side], *batch[side])):
                self._mixed(outputs, gated & outputs.view.pieces(summed[side]))
        return []

    def _mixed(self, outputs: Outputs, summed: frozenset[Piece]) -> None:
        """Mixing the experts' outputs and mixing their kernels are one form, with axes swapped."""
        inputs, view = outputs.inputs, outputs.view
        if summed and inputs and max(inputs) < min(summed) and _size(inputs) < _size(summed):
            self._mark(view, inputs)
            self._mark(view, summed, "in")
        else:
            self._mark(view, summed)

    def _meets(self, rows: Iterable[Use], kind: Kind, other: Value) -> None:
        """A row that a router picked, for the product of as many experts, is a bias or a scale."""
        if not isinstance(other, Activation):
            return
        for use in rows:
            noted = self._uses[use.view.path]
            counts = {piece.size for path in other.products for piece in self._stack_of(path)}
            if use in noted and _size(use.parts) in counts:
                view = dataclasses.replace(use.view, stack=use.view.stack | set(use.parts))
                bias_of = next(iter(other.kernels), None) if kind == Kind.ADDED else None
                noted[noted.index(use)] = Use(kind, view, bias_of=bias_of)

    def _stack_of(self, path: str) -> set[Piece]:
        uses = [self.corrected(use) for use in self._uses[path]]
        stacked = {piece for use in uses for piece, part in use.parts.items() if part == "stack"}
        return stacked.union(*(use.view.stack for use in uses))

    def _mark(self, view: View, pieces: Iterable[Piece], part: Part = "stack") -> None:
        self._parts[view.path] |= {piece: part for piece in pieces if piece.size > 1}


def _gated(view: View, gate: Any, axes: Iterable[int]) -> frozenset[Piece]:
    """Those of the one output axis along which `gate` runs, if it comes from another kernel."""
    shared = _axes_of(view) & set(axes)
    is_gate = isinstance(gate, Activation) and view.path not in gate.products
    return view.pieces(shared if is_gate and len(shared) == 1 < len(_axes_of(view)) else ())


def _axes_of(view: View) -> set[int]:
    return {axis for axis, pieces in enumerate(view.dims) if _size(pieces) > 1}


def _size(pieces: Iterable[Piece]) -> int:
    return math.prod(piece.size for piece in pieces)
