"""Automatic clipping bounds for each layer's inputs, in the Flax collection `quantization`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.errors import InputError
from benchharness.hyperparameters.quantization import Quantization
from benchharness.params.paths import Tree, by_path
from benchharness.registry import callbacks

COLLECTION = "quantization"

_AVERAGING_RATE = 0.1

Bounds = dict[str, jax.Array]
"""`average` and `bound` per channel; the flags `measured` (seen a batch) and `active` (in use)."""


def initial(shape: tuple[int, ...]) -> Bounds:
    """All zeros, so that `with_bounds_for` can create bounds from shapes alone."""
    zeros, no = jnp.zeros(shape, jnp.float32), jnp.bool(False)
    return {"average": zeros, "bound": zeros, "measured": no, "active": no}


def updated(old: Bounds, largest: jax.Array, step: Any, settings: Quantization) -> Bounds:
    """The bounds after a training batch whose largest magnitude per channel is `largest`."""
    moved = old["average"] + _AVERAGING_RATE * (largest - old["average"])
    average = jnp.where(old["measured"], moved, largest).astype(jnp.float32)
    since_start = step - settings.activation_bound_start_step
    period = settings.activation_bound_update_freq
    is_due = since_start % period == 0 if period > 0 else False
    return {
        "average": average,
        # An inactive bound follows the average, so that the model's EMA, which includes the
        # bounds, is not biased towards their initial 0.
        "bound": jnp.where(is_due | ~old["active"], average, old["bound"]),
        "measured": jnp.bool(True),
        "active": old["active"] | (since_start >= 0),
    }


def with_bounds_for(template: Tree, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Adapts a checkpoint's arrays to the bounds in `template`: drops extra ones, adds new ones.

    This lets a trial start from a checkpoint that was quantized differently, or not at all.
    """
    marker = f"/model_state/{COLLECTION}/"
    bounds = {
        path: arrays.get(path, np.zeros(leaf.shape, leaf.dtype))
        for path, leaf in by_path(template).items()
        if marker in path
    }
    return {path: array for path, array in arrays.items() if marker not in path} | bounds


@callbacks.register("activation_bounds")
def activation_bounds(trial: Any) -> Callable[[Any], dict[str, float]]:
    """Logs the mean and largest automatic bound of each quantized layer, once it is in use."""
    if COLLECTION not in trial.setup.workload.abstract_model.model_state:
        raise InputError(
            "the callback activation_bounds needs automatic bounds: set "
            "quantization.activation_bits, and leave out quantization.activation_bound."
        )

    def log(snapshot: Any) -> dict[str, float]:
        arrays = by_path(jax.device_get(snapshot.state.model_state[COLLECTION]))
        layers = [path.removesuffix("/active") for path in arrays if path.endswith("/active")]
        return {
            f"{layer[1:].removesuffix('inputs')}{name}": (
                float(summary(arrays[f"{layer}/bound"]))
                if arrays[f"{layer}/active"].all()
                else np.nan
            )
            for layer in layers
            for name, summary in (("mean", np.mean), ("max", np.max))
        }

    return log
