"""The number format in which a device multiplies float32 matrices."""

import contextlib

import jax

from benchharness.runtime import devices

_FORMATS = {
    "gpu": {"default": "tensorfloat32", "high": "tensorfloat32", "highest": "float32"},
    "tpu": {"default": "bfloat16", "high": "bfloat16_3x", "highest": "bfloat16_6x"},
}
_SYNONYMS = {"bfloat16": "default", "tensorfloat32": "high", "float32": "highest"}


def computing_in(precision: str) -> contextlib.AbstractContextManager:
    """`default` leaves it to the caller, or to JAX's own setting."""
    if precision == "default":
        return contextlib.nullcontext()
    return jax.default_matmul_precision(precision)


def format_in_use(precision: str) -> str:
    if precision == "default":
        precision = jax.config.values["jax_default_matmul_precision"] or "default"
    formats = _FORMATS.get(devices.platform())
    # GPUs older than Ampere have no TensorFloat-32.
    capability = getattr(devices.mesh().devices.flat[0], "compute_capability", "8")
    if formats is None or float(capability) < 8:
        return "float32"
    return formats.get(_SYNONYMS.get(precision, precision), precision)
