"""A model as two pure functions, computing in the trial's `model_dtype`."""

import contextlib
import dataclasses
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness import legacy
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.params.paths import Tree
from benchharness.quantization.interception import Quantizer
from benchharness.runtime.cpu import layers
from benchharness.runtime.devices import MESH_AXIS
from benchharness.runtime.precision import with_sums_in_float32


@dataclasses.dataclass(frozen=True)
class Network:
    """`model_state` is every Flax collection but the parameters, such as `batch_stats`."""

    module: nn.Module
    training: TrainingHparams
    has_cpu_layers: bool = True
    is_format_1: bool = False

    def init(self, key: jax.Array, inputs: Tree) -> tuple[Tree, Tree]:
        """Returns the model's own initial parameters and state."""
        rngs = {"params": key, "dropout": jax.random.fold_in(key, 1)}
        quantizer = Quantizer(self.training.quantization, step=0)
        with quantizer.intercepting(), _without_nnx_sharding():
            model_state = dict(self.module.init(rngs, inputs, train=False))
        quantizer.check_reach(model_state.get("params", {}))
        return model_state.pop("params", {}), model_state

    def apply(
        self,
        params: Tree,
        model_state: Tree,
        inputs: Tree,
        step: Tree,
        key: jax.Array | None = None,
    ) -> tuple[jax.Array, Tree]:
        """Returns the outputs and the new state. With a dropout `key`, runs in training mode."""
        train = key is not None
        quantizer = Quantizer(self.training.quantization, step)
        cpu_layers = layers.intercepting() if self.has_cpu_layers else contextlib.nullcontext()

        def forward() -> tuple[jax.Array, Tree]:
            with cpu_layers, quantizer.intercepting(), _without_nnx_sharding():
                return self.module.apply(
                    {"params": self._to_compute_dtype(_on_our_mesh(params)), **model_state},
                    self._to_compute_dtype(inputs),
                    train=train,
                    rngs=None if key is None else {"dropout": key},
                    mutable=list(model_state) if train else [],
                )

        if self.training.model_dtype == "float32":
            outputs, changed = forward()
        else:
            with legacy.reading(self.is_format_1):
                outputs, changed = with_sums_in_float32(forward)
        outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
        return outputs, {**model_state, **changed}

    def _to_compute_dtype(self, tree: Tree) -> Tree:
        """Flax layers compute in the type of their inputs and parameters, so any model follows."""
        if self.training.model_dtype == "float32":
            return tree
        dtype = jnp.dtype(self.training.model_dtype)
        return jax.tree.map(
            lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
        )


def _on_our_mesh(params: Tree) -> Tree:
    """A tensor that is partitioned over axes of another mesh is replicated over ours."""

    def renamed(box: Any) -> Any:
        if type(box) is not nn.Partitioned or box.mesh is not None:
            return box
        return box.replace(names=tuple(name if name == MESH_AXIS else None for name in box.names))

    return jax.tree.map(renamed, params, is_leaf=lambda node: isinstance(node, nn.Partitioned))


def _without_nnx_sharding() -> contextlib.AbstractContextManager:
    """Else NNX shards each partitioned variable as it is made, and needs a mesh with its axes."""
    return flax.config.temp_flip_flag("always_shard_variable", False)
