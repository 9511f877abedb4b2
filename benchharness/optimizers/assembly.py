"""Builds a trial's optimizer: the selected one, wrapped in parameter groups and clipping."""

import collections
import inspect
from collections.abc import Collection

from benchharness.errors import InputError
from benchharness.hyperparameters.config import Choice
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.clipping import clipped
from benchharness.optimizers.groups import Group, grouped
from benchharness.optimizers.protocol import Optimizer, as_optimizer, is_off
from benchharness.optimizers.rates import Rate, scaled
from benchharness.params.paths import Tree
from benchharness.params.patterns import all_but, all_paths, matching


def assemble(
    choice: Choice, learning_rate: Rate, training: TrainingHparams, params: Tree
) -> Optimizer:
    """Runs during tracing, so the learning rate and non-zero float hparams may be tracers."""
    frozen = matching(training.frozen_params, params, "frozen_params")
    undecayed = _undecayed(choice, training, params)
    multipliers = _multipliers(training, params)

    # Prefer a mask to a second group, which would split sums over tensors such as Prodigy's.
    # An optimizer without `decay_mask` gets a second group whose weight decay is 0.
    takes_mask = "decay_mask" in inspect.signature(choice.component.function).parameters
    masking = {"decay_mask": all_but(undecayed)} if takes_mask and undecayed else {}

    def build(multiplier: float, decay_off: bool) -> Optimizer:
        rate = learning_rate if multiplier == 1 else scaled(learning_rate, multiplier)
        built = choice(rate, **({"weight_decay": 0.0} if decay_off else masking))
        if not (hasattr(built, "init") and hasattr(built, "update")):
            raise InputError(
                f"the optimizer {choice.name} returned a {type(built).__name__}. It must return an "
                "optax.GradientTransformation."
            )
        return as_optimizer(built)

    members = collections.defaultdict(set)
    for path in all_paths(params):
        if path not in frozen:
            members[multipliers.get(path, 1.0), path in undecayed and not takes_mask].add(path)
    if not members:
        raise InputError("frozen_params matches every parameter, which leaves nothing to train.")
    groups = [Group(paths, build(*kind), kind[0]) for kind, paths in members.items()]
    is_plain = not frozen and list(members) == [(1.0, False)]
    return clipped(groups[0].optimizer if is_plain else grouped(groups), training, params, frozen)


def _undecayed(choice: Choice, training: TrainingHparams, params: Tree) -> Collection[str]:
    """The paths of the tensors that `weight_decay_exclude` exempts from an active weight decay."""
    paths = matching(training.weight_decay_exclude, params, "weight_decay_exclude")
    if paths and "weight_decay" not in choice.hparams:
        raise InputError(
            f"weight_decay_exclude is set, but the optimizer {choice.name} has no hparam named "
            "weight_decay."
        )
    return () if is_off(choice.hparams.get("weight_decay")) else paths


def _multipliers(training: TrainingHparams, params: Tree) -> dict[str, float]:
    """Maps paths to learning-rate multipliers. The first pattern that matches a path wins."""
    return {
        path: factor
        for pattern, factor in reversed(training.lr_multipliers)
        for path in matching([pattern], params, "lr_multipliers")
    }
