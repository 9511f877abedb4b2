"""Muon, which orthogonalizes the momentum of hidden kernels."""

import jax
import optax

from benchharness.hyperparameters.bounds import BelowOne, NonNegative, PositiveInt
from benchharness.optimizers.rates import Rate, decay_after, scaled
from benchharness.params.paths import Tree, map_with_path
from benchharness.params.patterns import Mask
from benchharness.params.roles import head_kernel, is_kernel, matrix_shape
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
    orthogonalized = optax.contrib.muon(
        learning_rate, ns_steps=newton_schulz_steps, beta=momentum, eps=epsilon, nesterov=nesterov
    )
    hidden = optax.chain(
        _on_matrices(orthogonalized), decay_after(learning_rate, weight_decay, decay_mask)
    )
    adam_rate = scaled(learning_rate, adam_lr_ratio)
    rest = optax.adamw(adam_rate, beta1, beta2, epsilon, weight_decay=weight_decay, mask=decay_mask)
    return optax.partition({"muon": hidden, "adam": rest}, _labels)


def _labels(params: Tree) -> Tree:
    head = head_kernel(params)

    def label(path: str, tensor: jax.Array) -> str:
        is_hidden = is_kernel(path, tensor) and path != head and "embed" not in path.lower()
        return "muon" if is_hidden else "adam"

    return map_with_path(label, params)


def _on_matrices(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wraps `inner` so that it sees each kernel reshaped to (fan-in, fan-out)."""

    def flatten(tree: Tree) -> Tree:
        return map_with_path(lambda path, kernel: kernel.reshape(matrix_shape(path, kernel)), tree)

    def update(grads: Tree, state: optax.OptState, params: Tree = None) -> Tree:
        updates, state = inner.update(flatten(grads), state, flatten(params))
        return jax.tree.map(lambda new, old: new.reshape(old.shape), updates, grads), state

    return optax.GradientTransformation(lambda params: inner.init(flatten(params)), update)
