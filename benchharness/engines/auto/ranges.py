"""The ranges that `search_space: auto` searches, by the same rules for every optimizer."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.merging import flatten
from benchharness.hyperparameters.values import convert
from benchharness.plan.dimension import Dimension, is_rate
from benchharness.plan.spaces import Hparams, read_dimension
from benchharness.registry.table import Component
from benchharness.results.formatting import join_with_and

_STEP = 0.0025
"""How far a weight should move in a step. For AdamW, that is a rate of 0.01."""
_SHRINKAGE = 5e-4
"""The share that a weight should lose in a step. For AdamW, that is a decay of 0.05."""
_REACH = 30
_MAX_UNDECLARED = 3
_GROUP = "group_hparams."

Built = Callable[[Hparams], Hparams | None]
"""From changes of a PyTorch class's hparams to its group, or None if it cannot be built so."""


@dataclasses.dataclass(frozen=True)
class Range:
    dimension: Dimension
    start: float | None = None


def _between(low: float, start: float, high: float, scaling: Any = "log") -> Range:
    return Range(Dimension(min=low, max=high, scaling=scaling, widen=True), start)


def _around(start: float, reach: float) -> Range:
    return _between(float(f"{start / reach:.3g}"), start, float(f"{start * reach:.3g}"))


WARM_UP_RANGE = Range(Dimension(min=1, max=50, scaling="log", widen=True, is_percent=True), 10)
RATIO_RANGES = {"embedding": _between(0.5, 8, 128), "head": _between(0.1, 1, 10)}
_FIRST_MOMENT = _between(0.3, 0.85, 0.98, "one_minus_log")
_SECOND_MOMENT = _between(0.7, 0.97, 0.998, "one_minus_log")

_USUAL_NAMES = {
    re.compile(r"b(eta)?_?1|beta|betas\.0|momentum"): _FIRST_MOMENT,
    re.compile(r"b(eta)?_?2|betas\.1"): _SECOND_MOMENT,
    re.compile(r"(adam|rest)_lr_ratio"): _between(0.03, 0.3, 3),
}
_DECAY_NAME = re.compile(r"weight_?decay(_rate)?|wd")
_GUARD = re.compile(r"(^|_)(eps|epsilon|tiny|tol|tolerance|threshold|min|max|initial|init)(\d|_|$)")
_INIT = re.compile(r"(?<![^_])init(_|$)")
_AUXILIARY = re.compile(r"adam_(b|beta)\d|adam_weight_decay")
"""Of the Adam that trains a few tensors beside another method. Only its rate is searched."""


def rate_range(step: float | None, default_rate: Any) -> Range:
    """`step` is how far a weight moves at a rate of 1, unless the optimizer finds that itself."""
    own = float(default_rate) if type(default_rate) in (int, float) and default_rate > 0 else None
    start = _round(_STEP / step) if step else own or 1.0
    return _around(own if own and own > _REACH * start else start, _REACH)


def decay_range(step: float | None, shrinkage: float | None) -> Range:
    """`shrinkage` is the share that a weight loses in a step, at a rate and a decay of 1."""
    per_step = shrinkage / step if step and shrinkage else 4.0  # As for AdamW.
    return _around(_round(_SHRINKAGE / (_STEP * per_step)), _REACH)


def decay_name(defaults: Hparams) -> str | None:
    return next(
        (name for name in defaults if _DECAY_NAME.fullmatch(name.removeprefix(_GROUP))), None
    )


def searched_values(
    component: Component, given: Hparams, built: Built, held: Collection[str]
) -> dict[str, list[Any]]:
    """For each hparam that `auto` would search, but for the rate: its start, and then its ends."""
    defaults = defaults_of(component, given, built)
    # Where `auto` would ask which of many matter, it searches none of them yet.
    ranges = own_ranges(component, given, built, held, ranged=defaults)
    if name := decay_name(defaults):
        ranges[name] = decay_range(None, None)
    values = {}
    for name, found in ranges.items():
        ends = list(found.dimension.feasible_points or (found.dimension.min, found.dimension.max))
        if len(ends) > 1 and not {name, name.rpartition(".")[0]} & {*held}:
            values[name] = ends if found.start is None else [found.start, *ends]
    return values


def own_ranges(
    component: Component,
    given: Hparams,
    built: Built,
    held: Collection[str],
    ranged: Collection[str],
) -> dict[str, Range]:
    """By the name under `opt_hparams`: the ranges besides those of the rate and the decay.

    Args:
        given: The values that the user gave to its hparams.
        held: The hparams that the study fixes or drops.
        ranged: Those that it gives a range.
    """
    defaults = defaults_of(component, given, built)
    ranges = {
        name: usual
        for name, default in defaults.items()
        for pattern, usual in _USUAL_NAMES.items()
        if pattern.fullmatch(name.removeprefix(_GROUP)) and _may_be(name, default)
    }
    for name in ("alpha", "decay", "rho"):  # What RMSprop and Adadelta call their second moment.
        if type(defaults.get(name)) is float and 0.9 <= defaults[name] < 1:
            ranges[name] = _SECOND_MOMENT
    if component.search is not None:
        declared = {name: _declared(component, name, defaults) for name in component.search}
        return ranges | declared
    settled = {*ranges, *held, decay_name(defaults)}
    others = [
        name
        for name, default in defaults.items()
        if name not in settled and _is_tunable(name, default)
    ]
    if len(others) <= _MAX_UNDECLARED:
        return ranges | {name: _near(component, built, name, defaults[name]) for name in others}
    if any(name in ranged for name in others):
        return ranges
    raise InputError(
        f"{component.name} has {len(others)} hparams of its own, {join_with_and(others)}, and "
        f"`auto` searches up to {_MAX_UNDECLARED} unasked. Say which matter, with "
        f"--tune={others[0]}=LOW:HIGH in compare, with "
        f'register(..., search={{"{others[0]}": (LOW, HIGH)}}), or in the study with search_space: '
        f"{{extends: auto, opt_hparams.{others[0]}: {{min: LOW, max: HIGH}}}}."
    )


def initializer_ranges(component: Component, held: Collection[str]) -> dict[str, Range]:
    """Those that it declares, or else a range around each of its floats."""
    defaults = {name: hparam.default for name, hparam in component.schema.items()}
    if component.search is not None:
        return {name: _declared(component, name, defaults) for name in component.search}
    # An optimizer's `init_` names a starting value, which hardly matters. Here it is the method.
    floats = [n for n in defaults if n not in held and _is_tunable(_INIT.sub("", n), defaults[n])]
    if len(floats) > _MAX_UNDECLARED:
        raise InputError(
            f"the initializer {component.name} has {len(floats)} floats, {join_with_and(floats)}, "
            f"and `auto` searches up to {_MAX_UNDECLARED} unasked. Give its entry under "
            "`initializers` a search_space, or fix some of them."
        )
    return {name: _near(component, lambda _: None, name, defaults[name]) for name in floats}


def defaults_of(component: Component, given: Hparams, built: Built) -> dict[str, Any]:
    """Each hparam's default, with the entries of `betas` apart."""
    defaults = {name: hparam.default for name, hparam in component.schema.items()}
    if not given.get("only_roles", defaults.get("only_roles")):
        defaults.pop("rest_lr_ratio", None)
    if isinstance(betas := defaults.get("betas"), tuple | list):
        defaults |= {f"betas.{index}": beta for index, beta in enumerate(betas)}
    if component.bridge == "PyTorch":
        defaults |= flatten(_only_in_groups(component, given, built), _GROUP)
    return defaults


def _only_in_groups(component: Component, given: Hparams, built: Built) -> Hparams:
    """Those that it is given, and the usual ones that a class with a `group_flag` fills in."""
    found = (built({}) if given.get("group_flag") else None) or {}
    patterns = (*_USUAL_NAMES, _DECAY_NAME)
    usual = {k: v for k, v in found.items() if any(name.fullmatch(k) for name in patterns)}
    usual = {key: value for key, value in usual.items() if key not in component.schema}
    return usual | dict(given.get("group_hparams") or {})


def _may_be(name: str, default: Any) -> bool:
    """Whether an hparam with this default can be what its name suggests."""
    if default is None:
        return name == "momentum"
    return type(default) in (int, float) and (
        0 <= default < 1 or name.endswith("ratio") or (default == 1 and name.endswith(("2", ".1")))
    )


def _is_tunable(name: str, default: Any) -> bool:
    """A float of 0 or -1 is off, and so is a huge one. A tiny one guards a division."""
    is_guard = (
        default == -1 or _GUARD.search(name.removeprefix(_GROUP)) or _AUXILIARY.fullmatch(name)
    )
    return type(default) is float and 1e-6 < abs(default) < 1e6 and not is_guard


def _near(component: Component, built: Built, name: str, default: float) -> Range:
    """As wide as its bounds allow. A fraction stays one, unless the search widens it."""
    annotation = component.schema[name.partition(".")[0]].annotation if "." not in name else float
    # A class has its bounds in its constructor.
    can_ask = component.bridge == "PyTorch" and built({})
    for reach in (4, 2, 1.25, 1.02):
        low, high = sorted(float(f"{end:.3g}") for end in (default / reach, default * reach))
        if 0.8 <= default < 1:  # Probably the coefficient of a moving average.
            ends = max(1 - (1 - default) * reach, 0), 1 - (1 - default) / reach
            found = _between(round(ends[0], 9), default, round(ends[1], 9), "one_minus_log")
        elif default > 0:
            found = _between(low, default, min(high, 0.99) if default < 1 else high)
        else:
            found = _between(low, default, high, "linear")
        for candidate in (found, *_one_sided(found)):
            limits = candidate.dimension.min, candidate.dimension.max
            with contextlib.suppress(InputError):
                for end in limits:
                    convert(end, annotation, name)
                if not can_ask or all(built({name: end}) for end in limits):
                    return candidate
    return Range(Dimension(feasible_points=(default,)))


def _one_sided(whole: Range) -> list[Range]:
    """For a default that lies at one of its bounds."""
    halves = ({"max": whole.start}, {"min": whole.start})
    return [Range(dataclasses.replace(whole.dimension, **half), whole.start) for half in halves]  # type: ignore[arg-type]


def _declared(component: Component, name: str, defaults: Hparams) -> Range:
    entry, key = (component.search or {})[name], f"the search of {component.name}: {name}"
    if is_rate(name):
        raise InputError(
            f"{key} is always searched. For another range, give the study `search_space: "
            "{extends: auto, lr_hparams.base_lr: {min: LOW, max: HIGH, scaling: log}}`."
        )
    is_in_groups = component.bridge and name.startswith((_GROUP, "rest_hparams."))
    if name not in defaults and not (component.adapted.takes_any or is_in_groups):
        raise InputError(f"{key} is not one of its hparams.{suggestion(name, defaults)}")
    if isinstance(entry, tuple) and len(entry) == 2 and {*map(type, entry)} <= {int, float}:
        low, high = entry
        entry = {"min": low, "max": high, "scaling": "log" if 0 < 10 * low <= high else "linear"}
    elif isinstance(entry, list | tuple):
        entry = {"feasible_points": entry}
    dimension = read_dimension(convert(entry, Mapping, key), key)
    default = defaults.get(name)
    is_inside = type(default) in (int, float) and not dimension.feasible_points
    is_inside = is_inside and dimension.min <= default <= dimension.max  # type: ignore[operator]
    return Range(dimension, default if is_inside else None)


def _round(value: float) -> float:
    """To 1, 2 or 5 times a power of 10, so that equal algorithms agree whatever they round."""
    power = math.floor(math.log10(value))
    choices = (float(f"{digit}e{power}") for digit in (1, 2, 5, 10))
    return min(choices, key=lambda choice: abs(math.log(choice / value)))
