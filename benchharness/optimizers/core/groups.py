"""Parameter groups, as in PyTorch: each group of tensors has its own optimizer."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import optax

from benchharness.optimizers.core.extra_args import ExtraArgs, for_part, refusing
from benchharness.optimizers.core.protocol import Optimizer, as_optimizer
from benchharness.params.paths import Tree, by_path, map_with_path

_SEVERAL_GROUPS = (
    "several parameter groups, since each would search as if the others stood still. Remove "
    "lr_multipliers, and weight_decay_exclude unless the optimizer takes a mask, and use the "
    "parameterization standard."
)


@dataclasses.dataclass(frozen=True)
class Group:
    """`optimizer` updates the tensors at `paths`. Its learning rate includes `multiplier`."""

    paths: Collection[str]
    optimizer: Optimizer
    multiplier: float

    def view(self, tree: Tree) -> Tree:
        """`tree` with the tensors of other groups masked out."""
        return map_with_path(
            lambda path, leaf: leaf if path in self.paths else optax.MaskedNode(), tree
        )


def grouped(groups: Sequence[Group]) -> Optimizer:
    """Combines the groups' optimizers. Tensors in no group are frozen, and have no state.

    `optax.partition` does the same, but drops `eval_params` and `precondition`.
    """

    def init(params: Tree) -> optax.OptState:
        return tuple(group.optimizer.init(group.view(params)) for group in groups)

    def update(grads: Tree, state: Tree, params: Tree = None, **extra: Tree) -> Tree:
        if len(groups) > 1:
            extra = refusing(extra, ("value_fn", "grad_fn"), _SEVERAL_GROUPS)

        def extra_for(group: Group) -> ExtraArgs:
            return for_part(extra, group.view, lambda part: _overlay(params, [part]))

        results = [
            group.optimizer.update(group.view(grads), own, group.view(params), **extra_for(group))
            for group, own in zip(groups, state, strict=True)
        ]
        updates, states = zip(*results, strict=True)
        return _overlay(optax.tree.zeros_like(grads), updates), states

    def eval_params(state: Tree, params: Tree) -> Tree:
        parts = [
            group.optimizer.eval_params(own, group.view(params))
            for group, own in zip(groups, state, strict=True)
            if group.optimizer.eval_params
        ]
        return _overlay(params, parts)

    def precondition(state: Tree, params: Tree, vector: Tree) -> Tree:
        parts = [
            optax.tree.scale(
                math.sqrt(group.multiplier),
                group.optimizer.precondition(own, group.view(params), group.view(vector)),
            )
            for group, own in zip(groups, state, strict=True)
            if group.optimizer.precondition
        ]
        return _overlay(optax.tree.zeros_like(vector), parts)

    return as_optimizer(
        Optimizer(init, update),
        eval_params=eval_params if any(g.optimizer.eval_params for g in groups) else None,
        precondition=precondition if all(g.optimizer.precondition for g in groups) else None,
    )


def _overlay(background: Tree, views: Sequence[Tree]) -> Tree:
    """`background`, with each tensor that one of `views` holds replaced by that one."""
    leaves = {path: leaf for view in views for path, leaf in by_path(view).items()}
    return map_with_path(leaves.get, background)
