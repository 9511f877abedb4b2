"""What an initializer receives besides the parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from benchharness.datasets.core.dataset import DataSpec
from benchharness.datasets.core.splits import Batch
from benchharness.params.names import roles_for
from benchharness.params.paths import Tree, by_path
from benchharness.params.roles import Roles


@dataclasses.dataclass(frozen=True)
class InitContext:
    """The model and its data, as an initializer may use them.

    Attributes:
        key: A random key that nothing else uses.
        model: The Flax module.
        data: The dataset's shapes.
        apply: `(params, inputs) -> outputs` of the model in training mode.
        objective: `(params, batch) -> scalar`, the loss that training minimizes.
        batch: `(step) -> batch`, the first training batch of that step.
        roles: The role, fans and stack of each tensor, by path.
        record: `(**values)` adds a row to `init_measurements.csv`.
    """

    key: jax.Array
    model: nn.Module
    data: DataSpec
    apply: Callable[[Tree, Tree], jax.Array]
    objective: Callable[[Tree, Batch], jax.Array]
    batch: Callable[[int], Batch]
    record: Callable[..., Any]
    roles: Roles = dataclasses.field(default_factory=Roles)

    def for_tree(self, params: Tree) -> "InitContext":
        """Internal: restricts `roles` to `params`, since a plugin may pass a subtree."""
        roles = roles_for(params, self.roles)
        return dataclasses.replace(self, roles=Roles((p, roles[p]) for p in by_path(params)))
