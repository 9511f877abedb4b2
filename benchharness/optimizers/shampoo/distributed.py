"""Distributed Shampoo (Anil et al. 2020): preconditioning, grafting and momentum put together."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchharness.hyperparameters.bounds import (
    BelowOne,
    Count,
    Fraction,
    NonNegative,
    Positive,
    PositiveInt,
)
from benchharness.hyperparameters.values import convert
from benchharness.optimizers.core.protocol import as_optimizer, is_off
from benchharness.optimizers.core.rates import Rate, rate_at
from benchharness.optimizers.core.roles import layer_by_layer
from benchharness.optimizers.shampoo.blocking import Blocking
from benchharness.optimizers.shampoo.bundles import Bundles, bundle_name, bundled, unbundled
from benchharness.optimizers.shampoo.grafting import Graft, GraftingType
from benchharness.optimizers.shampoo.preconditioners import Matrices, Preconditioners, full_roots
from benchharness.optimizers.shampoo.roots import square_root
from benchharness.optimizers.shampoo.sharding import map_rows
from benchharness.optimizers.shampoo.statistics import in_float32, multiply
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.registry import optimizers

RootMethod = Literal["eigh", "newton"]


class TensorState(NamedTuple):
    momentum: jax.Array
    graft_momentum: jax.Array
    graft_squares: jax.Array | None
    graft_scale: jax.Array
    """The factor that grafting applied in the last step, which is part of the preconditioner."""


class ShampooState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    matrices: Matrices
    tensors: dict[str, TensorState]
    """Keyed by shape, and stacked over the tensors of that shape."""


@optimizers.register("distributed_shampoo", traceable=True)
def distributed_shampoo(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    block_size: PositiveInt = 128,
    beta1: BelowOne = 0.9,
    beta2: Fraction = 0.999,
    diagonal_epsilon: NonNegative = 1e-10,
    matrix_epsilon: NonNegative = 1e-6,
    weight_decay: NonNegative = 0.0,
    decoupled_weight_decay: bool = False,
    start_preconditioning_step: Count = 5,
    preconditioning_compute_steps: PositiveInt = 1,
    statistics_compute_steps: PositiveInt = 1,
    best_effort_shape_interpretation: bool = True,
    merge_small_dims_block_size: PositiveInt = 4096,
    skip_preconditioning_dim_size_gt: Count = 4096,
    graft_type: GraftingType = GraftingType.SGD,
    clip_by_scaled_gradient_norm: Positive | None = None,
    nesterov: bool = True,
    moving_average_for_momentum: bool = False,
    root_method: RootMethod = "eigh",
    exponent_override: Count = 0,
    inverse_failure_threshold: NonNegative = 0.1,
    precision: lax.Precision = lax.Precision.HIGHEST,
    shard_optimizer_states: bool = False,
    best_effort_memory_usage_reduction: bool = False,
    batch_axis_name: str | None = None,
    num_devices_for_pjit: PositiveInt | None = None,
) -> optax.GradientTransformation:
    """Shampoo, with the hparams of Google's implementation (Anil et al. 2020).

    Multiplies each block of the gradient, along every axis, by an inverse root of its statistics.

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        block_size: Axes are cut into blocks of at most this size.
        beta1: Decay rate of the momentum.
        beta2: Decay rate of the statistics and of RMSProp grafting; 1 sums them instead.
        diagonal_epsilon: Added to the denominator of AdaGrad and RMSProp grafting.
        matrix_epsilon: The initial diagonal of the statistics, and the ridge added before taking a
            root, relative to the largest eigenvalue.
        weight_decay: This times the parameters is added to the step.
        decoupled_weight_decay: Whether to add weight decay after the momentum, instead of before.
        start_preconditioning_step: Earlier steps are those of the grafting method.
        preconditioning_compute_steps: Steps between computations of the inverse roots.
        statistics_compute_steps: Steps between updates of the statistics.
        best_effort_shape_interpretation: Whether to merge adjacent small axes before blocking.
        merge_small_dims_block_size: The largest size of a merged axis.
        skip_preconditioning_dim_size_gt: Tensors with a longer axis are not preconditioned.
        graft_type: The method that sets the norm of each tensor's step: a `GraftingType`, its name
            or its number.
        clip_by_scaled_gradient_norm: The largest RMS of an RMSProp grafting step.
        nesterov: Whether to use Nesterov momentum.
        moving_average_for_momentum: Whether the momentum is a moving average, instead of a sum.
        root_method: An eigendecomposition (`eigh`) or the coupled Newton iteration (`newton`).
        exponent_override: The p of the inverse p-th root; 0 means twice the block's rank.
        inverse_failure_threshold: A root with this error or more is discarded for the previous one.
        precision: Precision of the matrix products: DEFAULT, HIGH or HIGHEST.
        shard_optimizer_states: Whether to shard the statistics and roots across devices.
        best_effort_memory_usage_reduction: Whether to store the momenta in bfloat16.
        batch_axis_name: Ignored: the mesh decides how the work is sharded.
        num_devices_for_pjit: Ignored, for the same reason.

    Example:
        >>> optimizer = bh.registry.optimizers.get("distributed_shampoo")(0.1, graft_type="RMSPROP")
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    graft_type = convert(graft_type, GraftingType, "graft_type")
    shampoo = _Shampoo(
        rate=learning_rate,
        blocking=functools.partial(
            Blocking,
            block_size=block_size,
            merge_limit=merge_small_dims_block_size if best_effort_shape_interpretation else None,
            max_side=skip_preconditioning_dim_size_gt,
        ),
        preconditioners=Preconditioners(
            beta2=beta2,
            epsilon=matrix_epsilon,
            statistics_period=statistics_compute_steps,
            root_period=preconditioning_compute_steps,
            root_method=convert(root_method, RootMethod, "root_method"),
            exponent_override=exponent_override,
            max_error=inverse_failure_threshold,
            precision=convert(precision, lax.Precision, "precision"),
            is_sharded=shard_optimizer_states,
        ),
        graft=Graft(graft_type, beta2, diagonal_epsilon, clip_by_scaled_gradient_norm),
        start_step=start_preconditioning_step,
        beta1=beta1,
        momentum_weight=1 - beta1 if moving_average_for_momentum else 1.0,
        momentum_dtype=jnp.bfloat16 if best_effort_memory_usage_reduction else jnp.float32,
        nesterov=nesterov,
        weight_decay=weight_decay,
        decay_mask=decay_mask,
        is_decoupled=decoupled_weight_decay,
    )
    transformation = optax.GradientTransformation(shampoo.init, shampoo.update)
    return layer_by_layer(as_optimizer(transformation, precondition=shampoo.precondition))


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Shampoo:
    rate: Rate
    blocking: Callable[[Tree], Blocking]
    preconditioners: Preconditioners
    graft: Graft
    start_step: int
    beta1: float
    momentum_weight: float
    momentum_dtype: jax.typing.DTypeLike
    nesterov: bool
    weight_decay: float
    decay_mask: Mask
    is_decoupled: bool

    def init(self, params: Tree) -> ShampooState:
        def of_tensor(param: jax.Array) -> TensorState:
            first, second = (jnp.zeros(param.shape, self.momentum_dtype) for _ in range(2))
            return TensorState(first, second, self.graft.init(param), jnp.ones((), jnp.float32))

        matrices = self.preconditioners.init(self.blocking(params))
        tensors = jax.tree.map(jax.vmap(of_tensor), bundled(params))
        return ShampooState(jnp.zeros((), jnp.int32), matrices, tensors)

    def update(self, grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, ShampooState]:
        blocking, exact = self.blocking(grads), in_float32(grads)
        matrices = self.preconditioners.update(blocking, state.matrices, exact, state.count)
        directions = multiply(blocking, exact, full_roots(matrices), self.preconditioners.precision)
        inputs: Tree = (
            bundled(exact),
            bundled(directions),
            self._decay(exact, params),
            state.tensors,
        )
        rate, outputs, tensors = rate_at(self.rate, state.count), {}, {}
        for name, is_blocked in _blocked_bundles(blocking, grads).items():
            step = functools.partial(self._step, state.count >= self.start_step, is_blocked)
            output, tensors[name] = jax.vmap(step)(*(bundles[name] for bundles in inputs))
            outputs[name] = -rate * output
        new_state = ShampooState(optax.safe_increment(state.count), matrices, tensors)
        return optax.tree.cast_like(unbundled(outputs, grads), grads), new_state

    def precondition(self, state: Tree, params: Tree, vector: Tree) -> Tree:
        """Returns P^(-1/2) `vector`, where P is the preconditioner of the last step."""
        blocking = self.blocking(params)
        halves = jax.tree.map(functools.partial(map_rows, square_root), full_roots(state.matrices))
        by_roots = multiply(blocking, vector, halves, lax.Precision.HIGHEST)

        def of_tensor(v: jax.Array, rooted: jax.Array, is_blocked: bool, own: Tree) -> jax.Array:
            by_graft = v / jnp.sqrt(self.graft.diagonal(own.graft_squares))
            used_roots = is_blocked & (state.count > self.start_step)
            return jnp.sqrt(own.graft_scale) * jnp.where(used_roots, rooted, by_graft)

        inputs = bundled(vector), bundled(by_roots), _blocked_bundles(blocking, params)
        of_bundle = jax.vmap(of_tensor, in_axes=(0, 0, None, 0))
        return unbundled(jax.tree.map(of_bundle, *inputs, state.tensors), vector)

    def _decay(self, grads: Tree, params: Tree) -> Bundles:
        if is_off(self.weight_decay):
            return optax.tree.zeros_like(bundled(grads))
        zeros = optax.tree.zeros_like(grads)
        decay = optax.add_decayed_weights(self.weight_decay, self.decay_mask)
        return bundled(decay.update(zeros, decay.init(zeros), params)[0])

    def _step(
        self,
        has_started: jax.Array,
        is_blocked: bool,
        grad: jax.Array,
        direction: jax.Array,
        decay: jax.Array,
        old: TensorState,
    ) -> tuple[jax.Array, TensorState]:
        grafted, squares = self.graft.update(grad, old.graft_squares)
        step, scale = grafted, self.graft.scale(grafted, grad / self.graft.diagonal(squares))
        if is_blocked:
            stretch = self.graft.scale(grafted, direction)
            step, scale = stretch * direction, jnp.where(has_started, stretch, scale)
        if not self.is_decoupled:
            step, grafted = step + decay, grafted + decay

        output, momentum = self._with_momentum(step, old.momentum)
        graft_output, graft_momentum = self._with_momentum(grafted, old.graft_momentum)
        output = jnp.where(has_started, output, graft_output)
        new = TensorState(momentum, graft_momentum, squares, scale)
        return output + decay if self.is_decoupled else output, new

    def _with_momentum(self, step: jax.Array, old: jax.Array) -> tuple[jax.Array, jax.Array]:
        new = self.beta1 * old.astype(jnp.float32) + self.momentum_weight * step
        output = self.momentum_weight * step + self.beta1 * new if self.nesterov else new
        return output, new.astype(old.dtype)


def _blocked_bundles(blocking: Blocking, tree: Tree) -> dict[str, bool]:
    return dict(zip(map(bundle_name, jax.tree.leaves(tree)), blocking.is_blocked, strict=True))
