"""A model's forward pass as a flat graph, in which the outputs of its modules are marked."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from benchharness.mup.multipliers import Site, mapping_outputs
from benchharness.params.paths import Tree, by_path
from benchharness.params.tracing.views import PRODUCTS, REARRANGING

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "convert_element_type": float,
    "div": np.divide,
    "mul": np.multiply,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A value. Sets of nodes are integers, in which each node has its own `bit`.

    Attributes:
        ancestors: Itself and all that it is computed from.
        behind_product: Those ancestors that reach it through a product with parameters.
        has_data: Whether it depends on the inputs.
        repeats: How often it is computed, by the scans around it.
        site: The method whose output it marks.
        summed: For a product of two activations over examples and heads, the length of its sums.
        number: Its value, if it is a scalar that follows from literals.
    """

    operation: str
    operands: Sequence["Node"]
    bit: int
    ancestors: int
    behind_product: int
    has_data: bool
    repeats: int
    site: Site | None = None
    summed: int | None = None
    number: float | None = None


class Dataflow:
    """Traces `forward(params, state, inputs)`. The body of a scan appears once."""

    def __init__(
        self, forward: Callable[[Tree, Tree, Tree], Tree], params: Tree, state: Tree, inputs: Tree
    ) -> None:
        self.nodes: list[Node] = []
        self._sites: dict[str, Site] = {}
        with mapping_outputs(self._marked):
            jaxpr = jax.make_jaxpr(lambda *values: forward(*values))(params, state, inputs).jaxpr
        self.params = {path: self._add("parameter") for path in by_path(params)}
        self._parameter_bits = sum(node.bit for node in self.params.values())
        self._constant = self._add("constant")
        constants = [self._constant] * len(jax.tree.leaves(state))
        data = [self._add("input") for _ in jax.tree.leaves(inputs)]
        self._outputs = self._run(jaxpr, [*self.params.values(), *constants, *data], 1)

    def output_factors(self) -> list[float]:
        """For each output, the product of the numbers that multiply the last layer."""
        return list(map(_factor_of_last_layer, self._outputs))

    def _marked(self, site: Site, output: jax.Array) -> jax.Array:
        self._sites[repr(site)] = site
        return checkpoint_name(output, repr(site))

    def _run(self, jaxpr: Jaxpr, arguments: Sequence[Node], repeats: int) -> list[Node]:
        values: dict[Any, Node] = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(variable: Any) -> Node:
            if not isinstance(variable, Literal):
                return values.get(variable, self._constant)
            if np.ndim(variable.val) or np.asarray(variable.val).dtype.kind not in "iuf":
                return self._constant
            return self._add("constant", number=float(variable.val))

        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, list(map(read, equation.invars))
            counts = len(operands), len(equation.outvars)
            bodies = jaxprs_in_params(equation.params)
            body = next((b for b in bodies if (len(b.invars), len(b.outvars)) == counts), None)
            if body and not name.startswith(("scatter", "reduce")):
                turns = equation.params["length"] if name == "scan" else 1
                results = self._run(body, operands, repeats * turns)
            else:
                site = self._sites.get(equation.params["name"]) if name == "name" else None
                summed = _summed(equation) if all(node.has_data for node in operands) else None
                marks = {"site": site, "summed": summed, "number": _number(name, operands)}
                results = [self._add(name, operands, repeats, **marks)] * counts[1]
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(
        self, operation: str, operands: Sequence[Node] = (), repeats: int = 1, **marks: Any
    ) -> Node:
        bit, ancestors, behind = 1 << len(self.nodes), 0, 0
        for operand in operands:
            ancestors |= operand.ancestors
            behind |= operand.behind_product
        if operation in PRODUCTS and ancestors & self._parameter_bits:
            behind = ancestors
        has_data = operation == "input" or any(operand.has_data for operand in operands)
        node = Node(operation, operands, bit, ancestors | bit, behind, has_data, repeats, **marks)
        self.nodes.append(node)
        return node


def _summed(equation: Any) -> int | None:
    if equation.primitive.name != "dot_general":
        return None
    (summed, _), (batched, _) = equation.params["dimension_numbers"]
    shape = equation.invars[0].aval.shape
    return math.prod(shape[axis] for axis in summed) if batched else None


def _number(operation: str, operands: Sequence[Node]) -> float | None:
    numbers = [operand.number for operand in operands]
    if operation not in _ON_NUMBERS or None in numbers:
        return None
    with np.errstate(all="ignore"):
        return float(_ON_NUMBERS[operation](*numbers))


def _factor_of_last_layer(node: Node) -> float:
    """Walks back from an output, through one product, while each step is affine in the data."""
    factor, products = 1.0, set(PRODUCTS)
    while node.operation in (*REARRANGING, *products, "add", "mul", "div"):
        with_data = [operand for operand in node.operands if operand.has_data]
        if len(with_data) != 1:
            break
        if node.operation in PRODUCTS:
            products.clear()
        elif node.operation == "mul":
            factor *= math.prod(operand.number or 1 for operand in node.operands)
        elif node.operation == "div":
            factor /= node.operands[1].number or 1
        [node] = with_data
    return factor
