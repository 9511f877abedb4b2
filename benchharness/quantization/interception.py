"""Quantizes an unmodified Linen model, by replacing each layer's matmul or convolution."""

import contextlib
import fnmatch
import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.quantization import Quantization
from benchharness.params.paths import Tree
from benchharness.quantization import activation_bounds
from benchharness.quantization.activation_bounds import COLLECTION
from benchharness.quantization.cost import bits_scope, kernel_sizes
from benchharness.quantization.rounding import largest_magnitude, quantize
from benchharness.runtime.layer_override import swapped

Axes = tuple[int, ...]


class Quantizer:
    """Quantizes one forward pass, at a given training step."""

    def __init__(self, settings: Quantization, step: Any) -> None:
        self._settings, self._step = settings, step
        self._reached: set[str] = set()

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        is_on = self._settings.is_on
        with nn.intercept_methods(self._intercept) if is_on else contextlib.nullcontext():
            yield

    def check_reach(self, params: Tree) -> None:
        """After a forward pass, raises if a kernel was missed or a pattern matches no layer."""
        if not self._settings.is_on:
            return
        layers = list(kernel_sizes(params))
        if not layers:
            raise InputError(
                "quantization needs Dense, DenseGeneral or Conv layers; there are none."
            )
        patterns = [("unsigned", pattern) for pattern in self._settings.unsigned]
        patterns += [("exceptions", rule.layers) for rule in self._settings.exceptions]
        for key, pattern in patterns:
            if not any(fnmatch.fnmatchcase(layer, pattern) for layer in layers):
                raise InputError(
                    f"the pattern {pattern!r} in quantization.{key} matches no layer."
                    f"{suggestion(pattern, layers)} Paths look like {layers[0]}."
                )
        for layer in layers:
            if layer not in self._reached and self._settings.bits(layer).is_on:
                raise InputError(
                    f"quantization cannot reach the kernel of {layer}, which is not a plain Linen "
                    "Dense, DenseGeneral or Conv, or lies under nn.jit. Remove that, or give it "
                    "null bits in quantization.exceptions."
                )

    def _intercept(self, method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        is_supported = isinstance(layer, nn.Dense | nn.DenseGeneral | nn.Conv)
        if not is_supported or context.method_name != "__call__":
            return method(*args, **kwargs)
        field = "conv_general_dilated" if isinstance(layer, nn.Conv) else "dot_general"
        own = getattr(layer, field)
        if isinstance(own, _QuantizedProduct):  # A subclass is calling its parent's __call__.
            return method(*args, **kwargs)
        product = _QuantizedProduct(self._product, layer, own or getattr(jax.lax, field))
        with swapped(layer, field, product):
            return method(*args, **kwargs)

    def _product(
        self, layer: nn.Module, compute: Callable, x: Any, kernel: Any, *args: Any, **kwargs: Any
    ) -> jax.Array:
        path = "/" + "/".join(layer.path)
        self._reached.add(path)
        bits = self._settings.bits(path)
        input_axes: Axes
        output_axes: Axes
        if isinstance(layer, nn.Conv):  # Linen keeps the channels of both last.
            input_axes, output_axes = (x.ndim - 1,), (kernel.ndim - 1,)
        else:
            input_axes, contracted = map(tuple, args[0][0])
            output_axes = tuple(axis for axis in range(kernel.ndim) if axis not in contracted)
        if bits.activation_bits:
            x = self._quantize_inputs(layer, path, x, input_axes, bits.activation_bits)
        if bits.weight_bits:
            rounded = quantize(kernel, largest_magnitude(kernel, output_axes), bits.weight_bits)
            start = self._settings.weight_quant_start_step
            kernel = jnp.where(self._step >= start, rounded, kernel) if start else rounded
        with bits_scope(bits):
            return compute(x, kernel, *args, **kwargs)

    def _quantize_inputs(
        self, layer: nn.Module, path: str, x: Any, axes: Axes, bits: int
    ) -> jax.Array:
        unsigned = self._settings.is_unsigned(path)
        if self._settings.activation_bound:
            return quantize(x, self._settings.activation_bound, bits, unsigned)
        largest = largest_magnitude(x, axes)
        shape = tuple(x.shape[axis] for axis in sorted(axes))
        if layer.is_initializing():
            _create_bounds(layer, path, shape)
        bounds: Any = layer.get_variable(COLLECTION, "inputs")
        if layer.is_mutable_collection(COLLECTION) and not layer.is_initializing():
            bounds = activation_bounds.updated(
                bounds, largest.reshape(shape), self._step, self._settings
            )
            layer.put_variable(COLLECTION, "inputs", bounds)
        rounded = quantize(x, bounds["bound"].reshape(largest.shape), bits, unsigned)
        return jnp.where(bounds["active"], rounded, x)


class _QuantizedProduct(functools.partial):
    """Marks a layer's product function as already replaced by the quantizer."""


def _create_bounds(layer: nn.Module, path: str, shape: tuple[int, ...]) -> None:
    if not layer.is_mutable_collection(COLLECTION):
        raise InputError(
            f"{path} cannot keep automatic bounds. Set quantization.activation_bound, or add "
            f"{COLLECTION!r} to the variable_axes of the nn.scan or nn.vmap around it."
        )
    layer.put_variable(COLLECTION, "inputs", activation_bounds.initial(shape))
