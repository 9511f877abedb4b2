"""Models as people write them for their own mesh, and with experts."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

import benchharness as bh


class Constrained(nn.Module):
    axes: tuple | None

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(8)(x.reshape(len(x), -1))
        if self.axes is not None:
            x = jax.lax.with_sharding_constraint(x, PartitionSpec(*self.axes))
        each = jnp.einsum("bd,edf->bef", x, self.param("w", nn.initializers.normal(), (2, 8, 4)))
        return nn.Dense(10)(jnp.einsum("be,bef->bf", nn.softmax(nn.Dense(2)(x)), each))


@bh.registry.models.register("constrained")
def constrained(data, *, axes: tuple[str, ...] | None = None):
    return Constrained(axes)
