"""A model as two pure functions, computing in the trial's `model_dtype`."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.datasets.core.splits import Batch
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.models.parts.dot_product import unfused
from benchharness.models.parts.slices import map_slices
from benchharness.models.parts.token_model import TokenModel
from benchharness.mup.multipliers import Site, multiplying
from benchharness.params.paths import Tree
from benchharness.quantization.interception import Quantizer
from benchharness.runtime import matmul
from benchharness.runtime.cpu import layers
from benchharness.runtime.devices import MESH_AXIS
from benchharness.runtime.layout import Layout
from benchharness.runtime.precision import with_sums_in_float32
from benchharness.training.workload import remat
from benchharness.training.workload.own_mesh import with_own_axes

_LOGITS_PER_SLICE = 2**22
_MAX_SLICES = 8
"""Each slice reads the output layer's kernel and adds to its gradient, so more are slower."""


@dataclasses.dataclass(frozen=True)
class Network:
    """`model_state` is every Flax collection but the parameters, such as `batch_stats`."""

    module: nn.Module
    training: TrainingHparams
    has_cpu_layers: bool = True
    multipliers: Mapping[Site, float] = dataclasses.field(default_factory=dict)
    _blocks: set[remat.Block] = dataclasses.field(default_factory=set, init=False, compare=False)
    _mesh_axes: set[str] = dataclasses.field(default_factory=set, init=False, compare=False)

    def init(self, key: jax.Array, inputs: Tree) -> tuple[Tree, Tree]:
        """Returns the model's own initial parameters and state."""
        rngs = {"params": key, "dropout": jax.random.fold_in(key, 1)}
        quantizer = Quantizer(self.training.quantization, step=0)
        with quantizer.intercepting(), _without_nnx_sharding(), unfused():
            initialize = functools.partial(self.module.init, rngs, inputs, train=False)
            model_state = dict(with_own_axes(initialize, self._mesh_axes))
        quantizer.check_reach(model_state.get("params", {}))
        return model_state.pop("params", {}), model_state

    def apply(
        self,
        params: Tree,
        model_state: Tree,
        inputs: Tree,
        step: Tree,
        key: jax.Array | None = None,
    ) -> tuple[Tree, Tree]:
        """Returns the outputs and the new state. With a dropout `key`, runs in training mode."""
        with self._recomputing(inputs):
            outputs, model_state = self._run(
                params, model_state, inputs, step, key, train=key is not None
            )
        return _widened(outputs), model_state

    def call(
        self,
        params: Tree,
        model_state: Tree,
        inputs: Tree,
        step: Tree,
        method: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Tree:
        """Any method, in evaluation. Its results, such as a cache, stay in the compute dtype."""

        def run(module: nn.Module, given: Tree) -> Tree:
            _, cast_args, cast_kwargs = given
            return getattr(module, method)(*cast_args, **cast_kwargs)

        # The batch's `inputs` go first, since they tell which activations have examples.
        return self._run(params, model_state, (inputs, args, kwargs), step, None, method=run)[0]

    def map_outputs(
        self,
        function: Callable[[Tree, Tree], Tree],
        params: Tree,
        model_state: Tree,
        batch: Batch,
        step: Tree,
        key: jax.Array | None = None,
    ) -> tuple[Tree, Tree]:
        """`function(outputs, targets)` and the new state, for a function of each position alone.

        A `TokenModel` computes its logits for a slice of the positions at a time, and again in the
        backward pass, so that they never exist all at once.
        """
        inputs, targets = batch["inputs"], batch["targets"]
        count = self._num_slices(targets)
        if count == 1:
            outputs, model_state = self.apply(params, model_state, inputs, step, key)
            return function(outputs, targets), model_state
        with self._recomputing(inputs):
            features, model_state = self._run(
                params, model_state, inputs, step, key, train=key is not None, method="features"
            )

        def of_slice(_: jax.Array, features: jax.Array, targets: jax.Array) -> Tree:
            logits = self._run(params, model_state, features, step, None, method="logits")[0]
            return function(_widened(logits), targets)

        return map_slices(of_slice, count, features, targets), model_state

    def _num_slices(self, targets: Tree) -> int:
        if isinstance(targets, Mapping):
            return 1
        # Quantization measures the range of the output layer's inputs over all positions.
        if not isinstance(self.module, TokenModel) or self.training.quantization.is_on:
            return 1
        num_logits = math.prod(targets.shape[:2]) * self.module.vocab_size
        return min(-(-num_logits // _LOGITS_PER_SLICE), _MAX_SLICES)

    def _run(
        self,
        params: Tree,
        model_state: Tree,
        inputs: Tree,
        step: Tree,
        key: jax.Array | None,
        **options: Any,
    ) -> tuple[Tree, Tree]:
        quantizer = Quantizer(self.training.quantization, step)

        def forward() -> tuple[Tree, Tree]:
            with (
                matmul.computing_in(self.training.matmul_precision),
                Layout.tracing().sharding_activations(inputs),
                multiplying(self.multipliers),
                layers.intercepting() if self.has_cpu_layers else contextlib.nullcontext(),
                quantizer.intercepting(),
                # XLA fails on a deterministic gradient of two equal calls: openxla/xla#46500.
                unfused() if self.training.deterministic else contextlib.nullcontext(),
                _without_nnx_sharding(),
            ):
                return self.module.apply(
                    {"params": self._to_compute_dtype(_on_our_mesh(params)), **model_state},
                    self._to_compute_dtype(inputs),
                    rngs=None if key is None else {"dropout": key},
                    mutable=[] if key is None else list(model_state),
                    **options,
                )

        if self.training.model_dtype == "float32":
            run = forward
        else:
            run = functools.partial(with_sums_in_float32, forward)
        outputs, changed = with_own_axes(run, self._mesh_axes)
        return outputs, {**model_state, **changed}

    def _recomputing(self, inputs: Tree) -> contextlib.AbstractContextManager:
        if self.training.remat == "layer" and not self._blocks:
            self._blocks.update(remat.find_blocks(lambda: self.init(jax.random.key(0), inputs)[0]))
        return remat.recomputing(self._blocks)

    def _to_compute_dtype(self, tree: Tree) -> Tree:
        """Flax layers compute in the type of their inputs and parameters, so any model follows."""
        if self.training.model_dtype == "float32":
            return tree
        dtype = jnp.dtype(self.training.model_dtype)
        return jax.tree.map(lambda x: x.astype(dtype) if is_floating(x) else x, tree)


def is_floating(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _widened(outputs: Tree) -> Tree:
    """To at least float32. In a tree, lengths and masks keep their types."""

    def widen(x: jax.Array) -> jax.Array:
        if x is not outputs and not is_floating(x):
            return x
        return x.astype(jnp.promote_types(x.dtype, jnp.float32))

    return jax.tree.map(widen, outputs)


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
