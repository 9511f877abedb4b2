"""AQT's compute and memory costs, read from the jaxpr of one example's forward pass."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

import jax
import jax.extend.core

from benchharness.hyperparameters.quantization import LayerBits, Quantization
from benchharness.params.paths import Tree, by_path
from benchharness.params.tracing.views import shape_of

FULL_BITS = 16

_SCOPE = re.compile(r"quantized_w(\d+)_a(\d+)")


@dataclasses.dataclass(frozen=True)
class Product:
    """A convolution or matrix product."""

    multiplications: int
    weight_bits: int = FULL_BITS
    activation_bits: int = FULL_BITS

    @property
    def quadratic_cost(self) -> int:
        return self.multiplications * self.weight_bits * self.activation_bits

    @property
    def linear_cost(self) -> int:
        """Assumes hardware units of 4, 8 and 16 bits, and the smallest that fits both operands."""
        widest = max(self.weight_bits, self.activation_bits)
        return self.multiplications * next(unit for unit in (4, 8, FULL_BITS) if unit >= widest)


def bits_scope(bits: LayerBits) -> contextlib.AbstractContextManager:
    """Labels the products traced inside with their precision."""
    weight, activation = bits.weight_bits or FULL_BITS, bits.activation_bits or FULL_BITS
    return jax.named_scope(f"quantized_w{weight}_a{activation}")


def products_in(
    jaxpr: jax.extend.core.Jaxpr, repeats: int = 1, scope: str = ""
) -> Iterator[Product]:
    """Yields the convolutions and matrix products in `jaxpr`.

    A `scan` body counts once per iteration, a `while` body once, and a `cond` as its most expensive
    branch.
    """
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        scopes = f"{scope}/{equation.source_info.name_stack}"
        if name in ("dot_general", "conv_general_dilated"):
            label = _SCOPE.search(scopes)
            bits = map(int, label.groups()) if label else ()
            yield Product(repeats * _multiplications(equation), *bits)
        iterations = equation.params["length"] if name == "scan" else 1
        bodies = jax.extend.core.jaxprs_in_params(equation.params)
        inner = [list(products_in(body, repeats * iterations, scopes)) for body in bodies]
        if name == "cond":
            inner = [max(inner, key=lambda branch: sum(p.multiplications for p in branch))]
        for products in inner:
            yield from products


def kernel_sizes(params: Tree) -> dict[str, int]:
    """The number of weights in each layer's kernel, by the layer's path."""
    return {
        path.removesuffix("/kernel") or "/": array.size
        for path, array in by_path(params).items()
        if path.endswith("/kernel")
    }


def summarize(
    products: Sequence[Product], params: Tree, settings: Quantization
) -> dict[str, int | float]:
    """The sizes and costs, and each cost's ratio to that of the same model at 16 bits."""
    kernels = kernel_sizes(params)
    multiplications = sum(product.multiplications for product in products)
    memory = sum(
        n * (settings.bits(layer).weight_bits or FULL_BITS) for layer, n in kernels.items()
    )
    with_full_cost = {
        "compute_cost": (sum(p.quadratic_cost for p in products), multiplications * FULL_BITS**2),
        "compute_cost_linear": (sum(p.linear_cost for p in products), multiplications * FULL_BITS),
        "memory_cost": (memory, sum(kernels.values()) * FULL_BITS),
    }
    summary: dict[str, int | float] = {
        "num_params": sum(array.size for array in by_path(params).values()),
        "multiplications": multiplications,
    }
    for name, (cost, full) in with_full_cost.items():
        summary |= {name: cost, f"{name}_ratio": cost / full if full else 1.0}
    return summary


def _multiplications(equation: jax.extend.core.JaxprEqn) -> int:
    """The number of output elements times the size of the contracted axes."""
    kernel, output = map(shape_of, (equation.invars[1], *equation.outvars))
    numbers = equation.params["dimension_numbers"]
    contracted = numbers[0][1] if equation.primitive.name == "dot_general" else numbers.rhs_spec[1:]
    return math.prod(output) * math.prod(kernel[axis] for axis in contracted)
