"""Finds the optimizers of `optax` and `optax.contrib` by name."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import optax

from benchharness.bridges import optax_recipes as recipes
from benchharness.bridges.optax_functions import MASK_NAMES, as_parameters, set_signature
from benchharness.bridges.optax_recipes import Factory, Hparams, Supplied
from benchharness.bridges.signatures import hparams_in
from benchharness.errors import InputError, suggestion
from benchharness.registry.signature import read_schema
from benchharness.registry.table import Adapted, Library


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """How the harness calls a factory.

    Attributes:
        build: One of `optax_recipes`.
        hidden: The factory's parameters that are no hparams, since `build` decides them.
        wraps: Whether it hands the mask for weight decay to an inner optimizer.
    """

    build: Callable[..., Any] = recipes.plain
    hidden: tuple[str, ...] = ()
    wraps: bool = False


_RECIPES = {
    **dict.fromkeys(
        ("adafactor", "fromage", "lamb", "lars", "novograd", "sm3"), _Recipe(recipes.layerwise)
    ),
    "galore": _Recipe(recipes.galore, ("base_optimizer", "weight_dimension_numbers")),
    "lbfgs": _Recipe(recipes.lbfgs),
    "lookahead": _Recipe(recipes.lookahead, wraps=True),
    "mechanize": _Recipe(recipes.mechanize, wraps=True),
    "muon": _Recipe(recipes.muon, ("adam_learning_rate", "muon_weight_dimension_numbers")),
    "noisy_sgd": _Recipe(recipes.noisy_sgd, ("key", "seed")),
    "polyak_sgd": _Recipe(hidden=("max_learning_rate",)),
    "sam": _Recipe(recipes.sam, ("opaque_mode", "batch_axis_name"), wraps=True),
    "schedule_free": _Recipe(recipes.schedule_free, wraps=True),
    "schedule_free_adamw": _Recipe(recipes.averaged),
    "schedule_free_sgd": _Recipe(recipes.averaged),
    "sophia": _Recipe(recipes.sophia),
}

_UNUSABLE = {
    "dpsgd": "it needs a gradient for each example, and the harness computes their mean",
    "MultiSteps": "the harness accumulates gradients itself: set total_accumulated_batch_size",
    "reduce_on_plateau": "it only rescales another optimizer's updates. Register a chain with it",
    "split_real_and_imaginary": "it only wraps another optimizer for complex parameters",
}

_SETS_ITS_STEP_SIZE = (
    *("adadelta", "cocob", "dadapt_adamw", "dog", "dowg"),
    *("lbfgs", "momo", "polyak_sgd", "prodigy"),
)
_TAKES_POLYAK_STEPS = ("momo", "momo_adam", "polyak_sgd")


@functools.cache
def _factories() -> dict[str, Factory]:
    """By full name. An optimizer that a later optax adds is known by its `learning_rate`."""

    def is_optimizer(name: str, member: Any) -> bool:
        if name.startswith(("_", "scale_by_")) or name in _UNUSABLE:
            return False
        is_function = inspect.isfunction(member) or isinstance(member, functools.partial)
        return is_function and (
            name in _RECIPES or "learning_rate" in inspect.signature(member).parameters
        )

    return {
        f"{module.__name__}.{name}": member
        for module in (optax, optax.contrib)
        for name, member in sorted(vars(module).items())
        if is_optimizer(name, member)
    }


def _find(name: str) -> Factory:
    # Optimizers move from `contrib` to `optax` as they mature, so either prefix finds both.
    short, factories = _short(name), _factories()
    for candidate in (name, f"optax.{short}", f"optax.contrib.{short}"):
        if candidate in factories:
            return factories[candidate]
    if short in _UNUSABLE:
        raise InputError(f"{name} cannot be used: {_UNUSABLE[short]}.")
    hint = suggestion(short, map(_short, factories))
    hint = next((f" Did you mean {n}?" for n in factories if hint.endswith(f" {_short(n)}?")), "")
    raise InputError(
        f"{name} is not an optimizer of optax {optax.__version__}.{hint} "
        "(benchharness list optimizers optax)"
    )


def _short(name: str) -> str:
    return name.removeprefix("optax.").removeprefix("contrib.")


def _adapt(factory: Factory) -> Adapted:
    name = next(name for name, known in _factories().items() if known is factory)
    recipe = _RECIPES.get(_short(name), _Recipe())
    mask = next((m for m in MASK_NAMES if m in inspect.signature(factory).parameters), None)
    declared = read_schema(recipe.build)
    own = hparams_in(factory, {"learning_rate", *MASK_NAMES, *recipe.hidden, *declared})

    def build(
        rate: Any, key: Any = None, roles: Any = None, decay_mask: Any = None, **hparams: Any
    ) -> Any:
        if mask and decay_mask:
            hparams[mask] = decay_mask
        return recipe.build(factory, Supplied(rate, key, roles, decay_mask), **hparams)

    masks_decay = bool(mask or recipe.wraps)
    supplied = ["key", "roles", "decay_mask"] if masks_decay else ["key", "roles"]
    set_signature(build, supplied, [*as_parameters(declared), *own])
    suggests = _rate_of_1 if _short(name) in _SETS_ITS_STEP_SIZE else None
    check = functools.partial(_check, name)
    return Adapted(build, masks_decay=masks_decay, check=check, suggests=suggests)


def _rate_of_1(chosen: Hparams) -> Hparams:
    """The learning rate only scales or caps the step size that such an optimizer finds."""
    return {"lr_hparams": {"base_lr": 1.0}}


def _check(name: str, hparams: Hparams, rates: np.ndarray, num_groups: int) -> None:
    short = _short(name)
    if np.ptp(rates) and (short in ("cocob", "rprop") or hparams.get("linesearch") == "zoom"):
        raise InputError(
            f"{name} finds its own step sizes whatever the learning rate is at that step, so a "
            "schedule would have no effect. Use the schedule constant."
        )
    if rates[0] == 0 and short in ("dadapt_adamw", "prodigy"):
        raise InputError(
            f"{name} divides 0 by 0 if its first learning rate is 0. Use a schedule that starts "
            "above 0, or the built-in prodigy."
        )
    if num_groups > 1 and short in _TAKES_POLYAK_STEPS:
        raise InputError(
            f"{name} computes one step size from the loss and the whole gradient, so it cannot "
            "take the parameter groups that lr_multipliers or weight_decay_exclude would make."
        )


OPTAX = Library(lambda: list(_factories()), _find, adapt=_adapt, traceable=True)
