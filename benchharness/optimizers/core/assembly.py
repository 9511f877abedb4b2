"""Builds a trial's optimizer: the selected one, wrapped in parameter groups and clipping."""

import collections
import contextlib
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import optax

from benchharness.errors import InputError
from benchharness.hyperparameters.config import Choice
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.core.clipping import clipped
from benchharness.optimizers.core.factors import Factors, with_factors
from benchharness.optimizers.core.foreign import blaming_optimizer, guarded
from benchharness.optimizers.core.groups import Group, grouped
from benchharness.optimizers.core.modifiers import modified, modifiers_in_use, paths_on_spheres
from benchharness.optimizers.core.protocol import Optimizer, as_optimizer, is_off
from benchharness.optimizers.core.rates import Rate, scaled
from benchharness.optimizers.core.role_rates import rate_ratios, with_rate_ratios
from benchharness.optimizers.core.roles import building_for
from benchharness.params.paths import Tree
from benchharness.params.patterns import first_matches, mask_of, matching
from benchharness.params.roles import Roles

_NEGLIGIBLE_DECAY = 1e-30
"""Not 0, for which an optimizer may leave out a part of its state."""


class GroupKind(NamedTuple):
    """The multipliers of a parameter group's learning rate and weight decay."""

    rate: float = 1.0
    decay: float = 1.0


def assemble(
    choice: Choice,
    learning_rate: Rate,
    training: TrainingHparams,
    roles: Roles,
    key: Callable[[], jax.Array] = lambda: jax.random.key(0),
    factors: Mapping[str, Factors] | None = None,
) -> Optimizer:
    """Runs during tracing, so the learning rate and non-zero float hparams may be tracers."""
    frozen = matching(training.frozen_params, roles, "frozen_params")
    if choice.component.bridge:
        decays = _active_decays(choice) or _group_decays(choice)
        if training.cautious_weight_decay or (training.cautious and decays):
            raise InputError(
                f"the cautious options must tell the weight decay from the rest of a step, and "
                f"{choice.name} applies both in place. Use cautious with a weight_decay of 0."
            )
        only_scales = with_factors(as_optimizer(optax.identity()), factors or {})
        return clipped(only_scales, training, roles, frozen)
    # Prefer a mask to a second group, which would split sums over tensors such as Prodigy's.
    # An optimizer without `decay_mask` gets a second group whose weight decay is 0.
    undecayed = _undecayed(choice, training, roles)
    supplied: dict[str, Any] = {"key": key()} if _asks_for(choice, "key") else {}
    if takes_mask := bool(undecayed and _asks_for(choice, "decay_mask")):
        supplied["decay_mask"] = mask_of(roles.keys() - undecayed)

    def build(multiplier: float, decay: float) -> Optimizer:
        rate = learning_rate if multiplier == 1 else scaled(learning_rate, multiplier)
        own = _with_decay_scaled(choice, decay)
        optimizer = _build(own, rate, roles, **supplied)
        if not modifiers_in_use(training):
            return optimizer
        twin = _without_decay(own, training)
        without_decay = _build(twin, rate, roles, **supplied) if twin else None
        return modified(optimizer, without_decay, rate, training, roles)

    members = parameter_groups(choice, training, roles, not takes_mask, factors)
    groups = [Group(paths, build(*kind), kind.rate) for kind, paths in members.items()]
    is_plain = not frozen and list(members) == [GroupKind()]
    whole = groups[0].optimizer if is_plain else grouped(groups)
    whole = with_rate_ratios(with_factors(whole, factors or {}), rate_ratios(training, roles))
    return clipped(whole, training, roles, frozen)


def parameter_groups(
    choice: Choice,
    training: TrainingHparams,
    roles: Roles,
    split_by_decay: bool = True,
    factors: Mapping[str, Factors] | None = None,
) -> dict[GroupKind, list[str]]:
    """The trained paths, by the multipliers of their rate and their decay."""
    frozen = matching(training.frozen_params, roles, "frozen_params")
    undecayed = _undecayed(choice, training, roles) if split_by_decay else ()
    multipliers = first_matches(training.lr_multipliers, roles, "lr_multipliers")
    has_decay = _active_decays(choice) or _group_decays(choice)
    members = collections.defaultdict(list)
    for path in roles:
        if path not in frozen:
            own = factors[path] if factors else Factors()
            decay = 0.0 if path in undecayed else own.weight_decay if has_decay else 1.0
            members[GroupKind(multipliers.get(path, 1.0) * own.rate, decay)].append(path)
    if not members:
        raise InputError("frozen_params matches every parameter, which leaves nothing to train.")
    return members


def group_names(
    choice: Choice, training: TrainingHparams, roles: Roles, params: Tree
) -> dict[str, str]:
    """For each path, the name of the update rule that trains it, or `frozen`."""
    names = dict.fromkeys(roles, choice.name)
    supplied = {"key": jax.random.key(0)} if _asks_for(choice, "key") else {}
    built = choice(1.0) if choice.component.bridge else _build(choice, 1.0, roles, **supplied)
    if own_names := getattr(built, "group_names", None):
        names |= own_names(roles if choice.component.bridge else params)
    return names | dict.fromkeys(matching(training.frozen_params, roles, "frozen_params"), "frozen")


def _build(choice: Choice, rate: Rate, roles: Roles, **replaced: Any) -> Optimizer:
    if _asks_for(choice, "roles"):
        replaced["roles"] = roles
    is_own = choice.component.is_built_in
    blame = contextlib.nullcontext() if is_own else blaming_optimizer(choice.name)
    with building_for(roles), blame:
        built = choice(rate, **replaced)
    if not (hasattr(built, "init") and hasattr(built, "update")):
        raise InputError(
            f"the optimizer {choice.name} returned a {type(built).__name__}. It must return an "
            "optax.GradientTransformation."
        )
    built = built if isinstance(built, Optimizer) else as_optimizer(built)
    return built if is_own else guarded(built, choice.name)


def _asks_for(choice: Choice, argument: str) -> bool:
    parameters = inspect.signature(choice.component.adapted.build).parameters
    return argument in parameters and argument not in choice.hparams


def _undecayed(choice: Choice, training: TrainingHparams, roles: Roles) -> Collection[str]:
    """The paths that `weight_decay_exclude` or `hyperball` exempts from an active weight decay."""
    paths = matching(training.weight_decay_exclude, roles, "weight_decay_exclude")
    masks_decay = choice.component.adapted.masks_decay
    needs_decay = training.cautious_weight_decay or (paths and not masks_decay)
    if needs_decay and not ("weight_decay" in choice.hparams or _group_decays(choice)):
        key = "cautious_weight_decay" if training.cautious_weight_decay else "weight_decay_exclude"
        raise InputError(
            f"{key} is set, but the optimizer {choice.name} has no hparam named weight_decay."
        )
    paths.update(paths_on_spheres(training, roles))
    return paths if masks_decay or _active_decays(choice) or _group_decays(choice) else ()


def _group_decays(choice: Choice) -> bool:
    """Whether any parameter group of a PyTorch class is given a decay of its own."""
    keys = ("group_hparams", "rest_hparams") if choice.component.bridge == "PyTorch" else ()
    return any((choice.hparams[key] or {}).get("weight_decay") for key in keys)


def _active_decays(choice: Choice) -> list[str]:
    keys = ["weight_decay", *(["adam_weight_decay"] if choice.component.is_built_in else [])]
    return [key for key in keys if not is_off(choice.hparams.get(key))]


def _with_decay_scaled(choice: Choice, factor: float) -> Choice:
    if factor == 0:
        return choice.replace(weight_decay=0.0)
    decays = _active_decays(choice) if factor != 1 else []
    return choice.replace(**{key: factor * choice.hparams[key] for key in decays})


def _without_decay(choice: Choice, training: TrainingHparams) -> Choice | None:
    """The same optimizer with no weight decay, if a modifier must tell the decay from the rest."""
    decays = _active_decays(choice)
    if not (decays and (training.cautious or training.cautious_weight_decay)):
        return None
    return choice.replace(**dict.fromkeys(decays, _NEGLIGIBLE_DECAY))
