"""Walks a model's jaxpr, and notes each place where a parameter meets the data."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from benchharness.params.paths import Tree, by_path
from benchharness.params.roles import Part, Roles
from benchharness.params.tracing.experts import Experts
from benchharness.params.tracing.resizing import Constant, constant_results, resized
from benchharness.params.tracing.scans import carried_operands
from benchharness.params.tracing.uses import Kind, Use, role_of
from benchharness.params.tracing.values import Activation, Value
from benchharness.params.tracing.views import (
    PRODUCTS,
    REARRANGING,
    Piece,
    View,
    follow,
    result_axes,
    shape_of,
)

_ADDING = ("add", "add_any", "sub")
_MULTIPLYING = ("mul", "div")
_INSERTING = ("concatenate", "dynamic_update_slice", "scatter", "select_n", "stack")


def trace_roles(
    forward: Callable[[Tree, Tree, Tree], Tree],
    params: Tree,
    constants: Tree,
    inputs: Tree,
    by_products_alone: bool = False,
) -> Roles:
    """The table of roles for `forward(params, constants, inputs)`, which is never run.

    With `by_products_alone`, it looks for neither experts nor resized tables.
    """
    shapes = {path: tensor.shape for path, tensor in by_path(params).items()}
    arguments: list[Value] = [(View.whole(path, shape),) for path, shape in shapes.items()]
    arguments += [()] * len(jax.tree.leaves(constants))
    for leaf in jax.tree.leaves(inputs):
        arguments.append(Activation(is_raw=True, features=math.prod(leaf.shape[-1:])))
    interpreter = _Interpreter(shapes, by_products_alone)
    traced = jax.make_jaxpr(forward)(params, constants, inputs)
    outputs = interpreter.run(traced.jaxpr, arguments, traced.consts)
    uses = {path: [*map(interpreter.experts.corrected, interpreter.uses[path])] for path in shapes}
    last = _joined(outputs).products - _joined(outputs).earlier
    return Roles((p, role_of(shape, uses[p], p in last)) for p, shape in shapes.items())


class _Interpreter:
    def __init__(self, shapes: dict[str, tuple[int, ...]], by_products_alone: bool) -> None:
        self._shapes, self._by_products_alone = shapes, by_products_alone
        self.uses: dict[str, list[Use]] = collections.defaultdict(list)
        self.experts = Experts(self.uses)

    def run(
        self, jaxpr: Jaxpr, arguments: Sequence[Value], consts: Sequence[Any] = ()
    ) -> list[Value]:
        values: dict[Any, Value] = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update(zip(jaxpr.constvars, map(_known, consts), strict=False))

        def read(variables: Iterable[Any]) -> list[Value]:
            return [
                _known(v.val) if isinstance(v, Literal) else values.get(v, ()) for v in variables
            ]

        for equation in jaxpr.eqns:
            results = self._apply(equation, read(equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _apply(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            return self._scan(equation, operands)
        if name == "while":
            start = params["cond_nconsts"]
            end = start + params["body_nconsts"]
            body, fixed = params["body_jaxpr"].jaxpr, operands[start:end]
            return self.run(body, [*fixed, *self.run(body, operands[start:])])
        if name == "cond":
            results = [self.run(branch.jaxpr, operands[1:]) for branch in params["branches"]]
            return [_either(values) for values in zip(*results, strict=True)]
        if name == "optimization_barrier":
            return operands
        for body in jaxprs_in_params(params):  # Such as jit, remat and custom derivatives.
            if _ranks(body) == _ranks(equation):
                return self.run(body, operands, getattr(params.get("jaxpr"), "consts", ()))
        if self._by_products_alone:
            return self._primitive(equation, operands)
        if all(isinstance(operand, Constant) for operand in operands):
            return constant_results(equation, operands)
        if name == "dot_general" and (views := resized(equation, operands)):
            return [views]
        return [
            self.experts.after(equation, operands, result, number)
            if isinstance(result, Activation)
            else result
            for number, result in enumerate(self._primitive(equation, operands))
        ]

    def _primitive(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name
        has_views = any(views for views in operands if isinstance(views, tuple))
        if has_views and name in PRODUCTS:
            return [self._product(equation, operands)]
        if not any(isinstance(operand, Activation) for operand in operands):
            return [self._derived(equation, operands, i) for i in range(len(equation.outvars))]
        if name in ("gather", "dynamic_slice") and isinstance(operands[0], tuple) and operands[0]:
            return [self._lookup(equation, operands[0], _joined(operands))]
        return [self._elementwise(name, operands)] * len(equation.outvars)

    def _scan(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        params = equation.params
        carried = carried_operands(equation)
        fixed, results = operands[: carried.start], operands[carried]
        slices = [_each(View.scanned, value) for value in operands[carried.stop :]]
        count = len(results)
        for _ in range(2 if params["length"] > 1 else 1):  # Later turns are like the second.
            results = self.run(params["jaxpr"].jaxpr, [*fixed, *results[:count], *slices])
        stacked = (
            _each(lambda v: v.moved([None, *range(len(v.dims))]), r) for r in results[count:]
        )
        return [*results[:count], *stacked]

    def _derived(self, equation: JaxprEqn, operands: list[Any], result: int) -> Value:
        """A function of parameters and constants, such as a standardized kernel."""
        views = (
            follow(view, equation, number, result)
            for number, operand in enumerate(operands)
            for view in operand
        )
        found = [view for view in views if view]
        if equation.primitive.name in _ADDING:
            terms = {operand[0].path for operand in operands if len(operand) == 1}
            if len({view.path for view in found}) > 1:
                found = [
                    dataclasses.replace(v, is_added=True) if v.path in terms else v for v in found
                ]
        return tuple(dict.fromkeys(found))

    def _elementwise(self, name: str, operands: list[Value]) -> Activation:
        if name in REARRANGING and isinstance(operands[0], Activation):
            return operands[0]
        result = _joined(operands)
        kernels = next(
            (operand.kernels for operand in operands if isinstance(operand, Activation)), ()
        )
        views = [view for operand in operands if isinstance(operand, tuple) for view in operand]
        # Flax's LSTM concatenates its gates' kernels, and their biases in the same order.
        are_paired = len(kernels) == len(views)
        for number, view in enumerate(views):
            size = math.prod(piece.size for piece in view.pieces())
            is_positions = view.is_gathered or (view.rank > 1 and size > result.features)
            if name in _INSERTING or (name in _ADDING and is_positions):
                self._note(Use(Kind.POSITIONS, view))
            elif name in _ADDING:
                kernel = kernels[number if are_paired else 0] if kernels else None
                self._note(Use(Kind.ADDED, view, bias_of=kernel))
            elif name in _MULTIPLYING:
                self._note(Use(Kind.MULTIPLIED, view))
                # A norm over several axes has a bias as large as its scale.
                result = dataclasses.replace(result, features=max(result.features, size))
            else:
                self._note(Use(Kind.UNCLEAR, view))
        is_one_hot = result.is_raw and (name == "eq" or result.is_one_hot)
        return dataclasses.replace(result, is_one_hot=is_one_hot)

    def _lookup(self, equation: JaxprEqn, views: tuple[View, ...], indices: Activation) -> Value:
        """An embedding, unless the model's own router picks whole matrices."""
        old, taken = shape_of(equation.invars[0]), equation.params["slice_sizes"]
        indexed = [axis for axis, size in enumerate(old) if taken[axis] < size]
        if not indices.is_raw and sum(size > 1 for size in taken) > 1:
            experts = (
                dataclasses.replace(view, stack=view.stack | view.pieces(indexed)).moved(
                    None if axis in indexed else axis for axis in range(len(old))
                )
                for view in views
            )
            followed = (follow(view, equation, 0, 0) for view in experts)
            return tuple(view for view in followed if view)
        for view in self._matrices(views):
            if view.pieces(indexed) or len(views) == 1:  # Else it is a projection of the table.
                self._note(Use(Kind.LOOKED_UP, view, dict.fromkeys(view.pieces(indexed), "in")))
        return Activation(features=math.prod(taken))

    def _product(self, equation: JaxprEqn, operands: list[Value]) -> Value:
        sides = _axis_parts(equation)
        if not any(part == "in" for part in sides[1].values()):  # An einsum that only multiplies.
            return self._elementwise("mul", operands)
        if all(isinstance(operand, tuple) and operand for operand in operands[:2]):
            if not _is_batch(equation.invars[0], sides[0]):
                return self._product_of_parameters(equation, operands)
            queries: Any = operands[0]
            for view in self._matrices(queries):
                self._note(Use(Kind.POSITIONS, view))
            operands = [Activation(), *operands[1:]]
        side = int(isinstance(operands[1], tuple) and bool(operands[1]))
        views: Any = operands[side]
        data = operands[1 - side] if isinstance(operands[1 - side], Activation) else Activation()
        assert isinstance(data, Activation)
        kind, kernels = Kind.LOOKED_UP if data.is_one_hot else Kind.PRODUCT, []
        for view in self._matrices(views):
            if (parts := _piece_parts(view, sides[side])) is not None:
                self._note(Use(kind, view, parts, data.identity, data.is_raw))
                kernels.append(view.path)
        shape = shape_of(equation.invars[side])
        features = math.prod(
            n for i, n in enumerate(shape) if sides[side].get(i) in (None, "stack")
        )
        return Activation(
            products=frozenset(kernels),
            earlier=data.earlier | data.products,
            features=features,
            kernels=tuple(kernels),
        )

    def _product_of_parameters(self, equation: JaxprEqn, operands: list[Any]) -> Value:
        """As in a low-rank kernel. A later product with the data tells more, and counts more."""
        sides = _axis_parts(equation)
        for views, axes in zip(operands, sides, strict=False):
            for view in views:
                if view.rank > 1 and (parts := _piece_parts(view, axes)) is not None:
                    self._note(Use(Kind.PRODUCT_OF_PARAMETERS, view, parts))
        if equation.primitive.name != "dot_general":
            return Activation()
        return tuple(
            view.moved(result_axes(equation, side)) for side in (0, 1) for view in operands[side]
        )

    def _matrices(self, views: Sequence[View]) -> list[View]:
        """Without the gains and biases that were folded into them, which it notes as such."""
        largest = max(math.prod(self._shapes[view.path]) for view in views)

        def is_matrix(view: View) -> bool:
            is_factor = any(use.kind == Kind.PRODUCT_OF_PARAMETERS for use in self.uses[view.path])
            return view.rank > 1 or is_factor or math.prod(self._shapes[view.path]) == largest

        matrices = list(filter(is_matrix, views))
        for view in set(views) - set(matrices):
            self._note(Use(Kind.ADDED if view.is_added else Kind.MULTIPLIED, view))
        return matrices

    def _note(self, use: Use) -> None:
        self.uses[use.view.path].append(use)


def _axis_parts(equation: JaxprEqn) -> list[dict[int, Part]]:
    """For both operands of a product, the part of each axis that is not an output."""
    params = equation.params
    if equation.primitive.name == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        return [
            _parts([inputs], "in") | _parts(window, "window")
            for _, inputs, *window in (numbers.lhs_spec, numbers.rhs_spec)
        ]
    ragged = params.get("ragged_dot_dimension_numbers")
    summed, (left, right) = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    batch = left, (*right, *(ragged.rhs_group_dimensions if ragged else ()))
    return [_parts(summed[i], "in") | _parts(batch[i], "stack") for i in (0, 1)]


def _is_batch(variable: Any, axes: dict[int, Part]) -> bool:
    """Whether it is shaped like the tokens of the one traced example, as learned queries are."""
    shape = shape_of(variable)
    return len(shape) == 3 and shape[0] == 1 and 0 not in axes


def _parts(axes: Iterable[int], part: Part) -> dict[int, Part]:
    return dict.fromkeys(axes, part)


def _piece_parts(view: View, axes: dict[int, Part]) -> dict[Piece, Part] | None:
    """None if a reshape has mixed inputs with outputs, or the view has none of the inputs."""
    parts = {piece: part for axis, part in axes.items() for piece in view.dims[axis]}
    outputs = view.pieces(axis for axis in range(len(view.dims)) if axis not in axes)
    is_factor = view.rank < 2 and not parts and outputs
    return None if outputs & parts.keys() or is_factor else parts


def _known(value: Any) -> Constant:
    return Constant.of(lambda: value)


def _joined(values: Iterable[Value]) -> Activation:
    found = [value for value in values if isinstance(value, Activation)]
    return Activation(
        is_raw=bool(found) and all(value.is_raw for value in found),
        is_one_hot=bool(found) and all(value.is_one_hot for value in found),
        products=frozenset().union(*(value.products for value in found)),
        earlier=frozenset().union(*(value.earlier for value in found)),
        features=max((value.features for value in found), default=0),
    )


def _either(values: Sequence[Any]) -> Value:
    if any(isinstance(value, Activation) for value in values):
        return _joined(values)
    return tuple(view for views in values for view in views)


def _each(change: Callable[[View], View], value: Value) -> Value:
    return value if isinstance(value, Activation) else tuple(map(change, value))


def _ranks(call: Jaxpr | JaxprEqn) -> list[list[int]]:
    return [[len(shape_of(variable)) for variable in side] for side in (call.invars, call.outvars)]
