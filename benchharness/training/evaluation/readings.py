"""What a report needs of the state itself, as one small array, so that one transfer brings it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.training.step.state import TrainState


class Readings(NamedTuple):
    is_finite: bool
    learning_rate: float
    train_cost: float
    grad_norm: float
    layer_norms: list[float]

    @classmethod
    def of(cls, array: np.ndarray) -> "Readings":
        """From the result of `read_state`."""
        # The shortest decimals that read back as these float32s: 0.1, not 0.10000000149.
        rate, cost, norm, *others = (float(str(value)) for value in array[1:])
        return cls(bool(array[0]), rate, cost, norm, others)


def read_state(state: TrainState) -> jax.Array:
    tally = state.tally
    is_finite = jnp.array([jnp.isfinite(w).all() for w in jax.tree.leaves(state.params)]).all()
    cost = jnp.where(tally.num_costs > 0, tally.mean_cost, jnp.nan)
    values = is_finite, tally.learning_rate, cost, tally.grad_norm
    return jnp.array([*values, *jax.tree.leaves(tally.layer_norms)], jnp.float32)


def no_costs() -> dict[str, Any]:
    """The fields of `StepStatistics` that are reset after each report."""
    return {"mean_cost": np.float32(0), "num_costs": np.int32(0)}
