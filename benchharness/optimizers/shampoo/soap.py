"""SOAP (Vyas et al. 2024): AdamW in the eigenbases of Shampoo's statistics."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import BelowOne, Count, NonNegative, PositiveInt
from benchharness.hyperparameters.values import convert
from benchharness.optimizers.core.diagonal import adam_diagonal
from benchharness.optimizers.core.protocol import as_optimizer
from benchharness.optimizers.core.rates import Rate
from benchharness.optimizers.core.roles import layer_by_layer
from benchharness.optimizers.shampoo import sharding
from benchharness.optimizers.shampoo.blocking import Blocking, Factors
from benchharness.optimizers.shampoo.statistics import (
    gram_matrices,
    in_float32,
    multiply,
    scaled_identities,
)
from benchharness.optimizers.shampoo.whole_soap import WholeSoap
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.registry import optimizers

_BLOCK_SIZE = 128


class SoapState(NamedTuple):
    """`mu` is in parameter space, and `nu` in the eigenbases, which are the columns of `bases`."""

    count: jax.Array  # type: ignore[assignment]
    statistics: Factors
    bases: Factors
    mu: Tree
    nu: Tree


@optimizers.register("soap", traceable=True)
def soap(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    beta1: BelowOne = 0.95,
    beta2: BelowOne = 0.95,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    precondition_frequency: PositiveInt = 10,
    block_size: PositiveInt = _BLOCK_SIZE,
    best_effort_shape_interpretation: bool = True,
    merge_small_dims_block_size: PositiveInt = 128,
    skip_preconditioning_dim_size_gt: Count | None = None,
    precision: lax.Precision = lax.Precision.HIGHEST,
    variant: Literal["blocked", "paper"] = "paper",
    max_precond_dim: Count | None = None,
) -> optax.GradientTransformation:
    """AdamW in the eigenbases of Shampoo's statistics (Vyas et al. 2024).

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        beta1: Decay rate of the first moment.
        beta2: Decay rate of the second moment and of the statistics.
        epsilon: Added to the square root of the second moment.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.
        precondition_frequency: Steps between updates of the eigenbases.
        block_size: With `blocked`, axes are cut into blocks of at most this size.
        best_effort_shape_interpretation: Whether to merge adjacent small axes before blocking.
        merge_small_dims_block_size: The largest size of a merged axis.
        skip_preconditioning_dim_size_gt: With `blocked`, tensors with a longer axis get plain
            AdamW.
        precision: Precision of the matrix products: DEFAULT, HIGH or HIGHEST.
        variant: `paper` is the authors' program, which takes whole matrices. `blocked` merges and
            blocks tensors as Shampoo does.
        max_precond_dim: With `paper`, a longer side of a matrix is not rotated. By default it is
            10,000, but a hidden matrix always has its shorter side rotated.

    Example:
        >>> optimizer = bh.registry.optimizers.get("soap")(3e-3, weight_decay=0.1)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    precision = convert(precision, lax.Precision, "precision")
    if variant == "paper":
        if block_size != _BLOCK_SIZE or not best_effort_shape_interpretation:
            raise InputError(
                "soap takes whole matrices, so block_size and best_effort_shape_interpretation "
                "would have no effect. Remove them, or set opt_hparams.variant to blocked."
            )
        rule = WholeSoap(beta1, beta2, epsilon, precondition_frequency, max_precond_dim, precision)
        return rule.optimizer(learning_rate, weight_decay, decay_mask)
    merge_limit = merge_small_dims_block_size if best_effort_shape_interpretation else None

    def blocking_of(tree: Tree) -> Blocking:
        return Blocking(tree, block_size, merge_limit, skip_preconditioning_dim_size_gt)

    def divide_in_bases(tree: Tree, bases: Factors, diagonal: Tree) -> Tree:
        blocking = blocking_of(tree)
        divided = jax.tree.map(jnp.divide, multiply(blocking, tree, bases, precision), diagonal)
        return multiply(blocking, divided, jax.tree.map(jnp.matrix_transpose, bases), precision)

    def init(params: Tree) -> SoapState:
        statistics, bases = (scaled_identities(blocking_of(params), scale) for scale in (0.0, 1.0))
        mu, nu = (optax.tree.zeros_like(params, jnp.float32) for _ in range(2))
        return SoapState(jnp.zeros((), jnp.int32), statistics, bases, mu, nu)

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, SoapState]:
        blocking, exact, is_first = blocking_of(grads), in_float32(grads), state.count == 0
        grams = gram_matrices(blocking, exact, precision)
        statistics = optax.tree.update_moment(grams, state.statistics, beta2, 1)
        branches = [
            lambda: (_eigenbases(statistics), state.nu),
            lambda: _refreshed(blocking, state, precision),
            lambda: (state.bases, state.nu),
        ]
        is_due = state.count % precondition_frequency == 0
        bases, nu = lax.switch(jnp.select([is_first, is_due], [0, 1], 2), branches)

        count = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(exact, state.mu, beta1, 1)
        nu = optax.tree.update_moment(multiply(blocking, exact, bases, precision), nu, beta2, 2)
        mean = optax.tree.bias_correction(mu, beta1, count)
        steps = divide_in_bases(mean, bases, adam_diagonal(nu, count, beta2, epsilon))
        # In its own eigenbases the first gradient is diagonal, and Adam would normalize the
        # off-diagonal rounding errors into full-size steps. So the first step is plain Adam.
        steps = jax.tree.map(
            lambda g, step: jnp.where(is_first, g / (jnp.abs(g) + epsilon), step), exact, steps
        )
        return optax.tree.cast_like(steps, grads), SoapState(count, statistics, bases, mu, nu)

    def precondition(state: Tree, params: Tree, vector: Tree) -> Tree:
        diagonal = adam_diagonal(state[0].nu, state[0].count, beta2, epsilon)
        return divide_in_bases(vector, state[0].bases, jax.tree.map(jnp.sqrt, diagonal))

    chain = optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay, decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )
    return layer_by_layer(as_optimizer(chain, precondition=precondition))


def _eigenbases(statistics: Factors) -> Factors:
    def largest_first(matrix: jax.Array) -> jax.Array:
        return jnp.linalg.eigh(matrix).eigenvectors[:, ::-1]

    bases = {name: sharding.map_sharded(largest_first, stack) for name, stack in statistics.items()}
    return sharding.replicated(bases)


def _refreshed(
    blocking: Blocking, state: SoapState, precision: lax.Precision
) -> tuple[Factors, Tree]:
    """Updates the bases by one power iteration, and permutes the second moment to match."""

    def iterate(matrix: jax.Array, basis: jax.Array) -> tuple[jax.Array, jax.Array]:
        image = jnp.matmul(matrix, basis, precision=precision)
        order = jnp.argsort(jnp.sum(basis * image, axis=0), descending=True)
        return jnp.linalg.qr(image[:, order]).Q, order

    def reorder(blocks: jax.Array, orders: jax.Array, axis: int) -> jax.Array:
        return jax.vmap(lambda block, order: block.take(order, axis - 1))(blocks, orders)

    bases, orders = {}, {}
    for name, stack in state.statistics.items():
        results = sharding.map_sharded(iterate, stack, state.bases[name])
        bases[name], orders[name] = sharding.replicated(results)
    return bases, blocking.transform(state.nu, orders, reorder)
