"""Builds a trial's optimizer: the selected one, wrapped in parameter groups and clipping."""

import collections
import inspect
from collections.abc import Collection
from typing import Any

from benchharness.errors import InputError
from benchharness.hyperparameters.config import Choice
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.clipping import clipped
from benchharness.optimizers.groups import Group, grouped
from benchharness.optimizers.protocol import Optimizer, as_optimizer, is_off
from benchharness.optimizers.rates import Rate, scaled
from benchharness.optimizers.roles import building_for
from benchharness.params.paths import Tree
from benchharness.params.patterns import first_matches, mask_of, matching
from benchharness.params.roles import Roles


def assemble(
    choice: Choice, learning_rate: Rate, training: TrainingHparams, roles: Roles
) -> Optimizer:
    """Runs during tracing, so the learning rate and non-zero float hparams may be tracers."""
    frozen = matching(training.frozen_params, roles, "frozen_params")
    undecayed = _undecayed(choice, training, roles)
    multipliers = first_matches(training.lr_multipliers, roles, "lr_multipliers")

    # Prefer a mask to a second group, which would split sums over tensors such as Prodigy's.
    # An optimizer without `decay_mask` gets a second group whose weight decay is 0.
    takes_mask = _asks_for(choice, "decay_mask")
    masking = {"decay_mask": mask_of(roles.keys() - undecayed)} if takes_mask and undecayed else {}

    def build(multiplier: float, decay_off: bool) -> Optimizer:
        rate = learning_rate if multiplier == 1 else scaled(learning_rate, multiplier)
        return _build(choice, rate, roles, **({"weight_decay": 0.0} if decay_off else masking))

    members = collections.defaultdict(set)
    for path in roles:
        if path not in frozen:
            members[multipliers.get(path, 1.0), path in undecayed and not takes_mask].add(path)
    if not members:
        raise InputError("frozen_params matches every parameter, which leaves nothing to train.")
    groups = [Group(paths, build(*kind), kind[0]) for kind, paths in members.items()]
    is_plain = not frozen and list(members) == [(1.0, False)]
    return clipped(groups[0].optimizer if is_plain else grouped(groups), training, roles, frozen)


def group_names(
    choice: Choice, training: TrainingHparams, roles: Roles, params: Tree
) -> dict[str, str]:
    """For each path, the name of the update rule that trains it, or `frozen`."""
    names = dict.fromkeys(roles, choice.name)
    if own_names := _build(choice, 1.0, roles).group_names:
        names |= own_names(params)
    return names | dict.fromkeys(matching(training.frozen_params, roles, "frozen_params"), "frozen")


def _build(choice: Choice, rate: Rate, roles: Roles, **replaced: Any) -> Optimizer:
    if _asks_for(choice, "roles") and "roles" not in choice.hparams:
        replaced["roles"] = roles
    with building_for(roles):
        built = choice(rate, **replaced)
    if not (hasattr(built, "init") and hasattr(built, "update")):
        raise InputError(
            f"the optimizer {choice.name} returned a {type(built).__name__}. It must return an "
            "optax.GradientTransformation."
        )
    return built if isinstance(built, Optimizer) else as_optimizer(built)


def _asks_for(choice: Choice, argument: str) -> bool:
    return argument in inspect.signature(choice.component.function).parameters


def _undecayed(choice: Choice, training: TrainingHparams, roles: Roles) -> Collection[str]:
    """The paths of the tensors that `weight_decay_exclude` exempts from an active weight decay."""
    paths = matching(training.weight_decay_exclude, roles, "weight_decay_exclude")
    if paths and "weight_decay" not in choice.hparams:
        raise InputError(
            f"weight_decay_exclude is set, but the optimizer {choice.name} has no hparam named "
            "weight_decay."
        )
    return () if is_off(choice.hparams.get("weight_decay")) else paths
