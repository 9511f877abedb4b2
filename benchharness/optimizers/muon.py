"""Muon, which orthogonalizes the momentum of hidden kernels."""

from collections.abc import Callable

import jax
import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative, PositiveInt
from benchharness.optimizers.protocol import as_optimizer
from benchharness.optimizers.rates import Rate, decay_after, scaled
from benchharness.optimizers.roles import role_finder
from benchharness.params.paths import Tree
from benchharness.params.patterns import Mask
from benchharness.params.roles import Roles, TensorRole
from benchharness.registry import optimizers


@optimizers.register("muon", traceable=True)
def muon(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    momentum: BelowOne = 0.95,
    nesterov: bool = True,
    newton_schulz_steps: PositiveInt = 5,
    adam_lr_ratio: NonNegative = 0.1,
    beta1: BelowOne = 0.9,
    beta2: BelowOne = 0.999,
    epsilon: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Muon (Jordan et al. 2024), with AdamW for embeddings, the output layer and vectors.

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        momentum: Decay rate of the momentum.
        nesterov: Whether to use Nesterov momentum.
        newton_schulz_steps: Iterations that orthogonalize the momentum.
        adam_lr_ratio: AdamW's learning rate, as a multiple of Muon's.
        beta1: Decay rate of AdamW's first moment.
        beta2: Decay rate of AdamW's second moment.
        epsilon: Added to the denominators of both Muon and AdamW.
        weight_decay: Decoupled weight decay, which is multiplied by the learning rate.

    Example:
        >>> optimizer = bh.registry.optimizers.get("muon")(0.02)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    roles_of = role_finder()
    orthogonalized = optax.contrib.muon(
        learning_rate,
        ns_steps=newton_schulz_steps,
        beta=momentum,
        eps=epsilon,
        nesterov=nesterov,
        muon_weight_dimension_numbers=_last_two_axes,
    )
    hidden = optax.chain(
        _on_matrices(orthogonalized, roles_of), decay_after(learning_rate, weight_decay, decay_mask)
    )
    adam_rate = scaled(learning_rate, adam_lr_ratio)
    rest = optax.adamw(adam_rate, beta1, beta2, epsilon, weight_decay=weight_decay, mask=decay_mask)

    def group_names(params: Tree) -> dict[str, str]:
        return {path: _group(role) for path, role in roles_of(params).items()}

    def labels(params: Tree) -> Tree:
        return roles_of(params).map(lambda role, _: _group(role), params)

    optimizer = as_optimizer(optax.partition({"muon": hidden, "adam": rest}, labels))
    optimizer.group_names = group_names
    return optimizer


def _group(tensor: TensorRole) -> str:
    return "muon" if tensor.role in ("input", "hidden") and len(tensor.layer_shape) > 1 else "adam"


def _last_two_axes(matrices: Tree) -> Tree:
    return jax.tree.map(
        lambda m: optax.contrib.MuonDimensionNumbers(m.ndim - 2, m.ndim - 1), matrices
    )


def _on_matrices(
    inner: optax.GradientTransformation, roles_of: Callable[[Tree], Roles]
) -> optax.GradientTransformation:
    """Wraps `inner` so that it sees each kernel as (fan-in, fan-out), or as a stack of those."""

    def flatten(tree: Tree) -> Tree:
        matrices = roles_of(tree).map(TensorRole.to_matrices, tree)
        return jax.tree.map(lambda stack: stack[0] if len(stack) == 1 else stack, matrices)

    def update(grads: Tree, state: optax.OptState, params: Tree = None) -> Tree:
        updates, state = inner.update(flatten(grads), state, flatten(params))
        return roles_of(grads).map(TensorRole.from_matrices, updates), state

    return optax.GradientTransformation(lambda params: inner.init(flatten(params)), update)
