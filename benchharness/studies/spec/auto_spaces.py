"""`search_space: auto`: each optimizer in its strongest form, searched around its usual settings.

Stored studies find their trials by these values, so a better table needs another name.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from benchharness import registry
from benchharness.analysis.results.dimension import Dimension
from benchharness.bridges.algoperf.loading import BRIDGE
from benchharness.errors import InputError
from benchharness.hyperparameters.config import select
from benchharness.registry.table import Component
from benchharness.studies.spec.default_spaces import KEEP_MATRICES, STRONG_SHAMPOO
from benchharness.studies.spec.spaces import Hparams, Space

RATE, WARM_UP = "lr_hparams.base_lr", "lr_hparams.warmup_steps"
SCHEDULE, COOLDOWN = "lr_hparams.schedule", "lr_hparams.cooldown_fraction"
_DECAY = "opt_hparams.weight_decay"
_STABLE_THEN_DECAY = "warmup_stable_decay_warmup"


@dataclasses.dataclass(frozen=True)
class _Range:
    dimension: Dimension
    start: float


def _around(start: float, below: float, above: float) -> _Range:
    """From `start / below` to `start * above`."""
    low, high = float(f"{start / below:.3g}"), float(f"{start * above:.3g}")
    return _Range(Dimension(min=low, max=high, scaling="log", widen=True), start)


def _average(start: float) -> _Range:
    """The coefficient of a moving average, whose memory may be 5 times shorter or longer."""
    low, high = max(1 - 5 * (1 - start), 0), 1 - (1 - start) / 5
    ends = {"min": round(low, 9), "max": round(high, 9)}
    return _Range(Dimension(**ends, scaling="one_minus_log", widen=True), start)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _Usual:
    """An optimizer's usual settings.

    `rate` and `decay` are typical values. `own` and `settings` go under `opt_hparams`.
    """

    rate: float
    decay: float
    own: Mapping[str, _Range] = dataclasses.field(default_factory=dict)
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    schedule: str = _STABLE_THEN_DECAY


_FIRST, _SECOND = _average(0.9), _average(0.98)
_MOMENTUM = {"momentum": _FIRST}
_BETAS = {"beta1": _FIRST, "beta2": _SECOND}
_ADAM_RATIO = {"adam_lr_ratio": _around(0.3, 10, 10)}
ROWS = {
    "adabelief": _Usual(0.005, 0.03, _BETAS),
    "adafactor": _Usual(0.03, 1e-4, _MOMENTUM),
    "adagrad": _Usual(0.3, 3e-4),
    "adam": _Usual(0.01, 0.03, _BETAS),
    "ademamix": _Usual(0.005, 0.03, _BETAS | {"alpha": _around(5, 5, 2)}),
    "distributed_shampoo": _Usual(0.01, 0.03, _BETAS, STRONG_SHAMPOO),
    "fromage": _Usual(0.02, 1e-3),
    "kitchen_sink": _Usual(0.01, 0.03),
    "kl_shampoo": _Usual(0.01, 0.03, _BETAS),
    "kron": _Usual(0.003, 0.03, {"beta1": _FIRST, "preconditioner_lr": _around(0.1, 3, 5)}),
    "lamb": _Usual(0.03, 0.03, _BETAS),
    "lars": _Usual(5.0, 3e-4, _MOMENTUM),
    "lion": _Usual(0.002, 0.3, _BETAS),
    "mars": _Usual(0.01, 0.03, _BETAS | {"gamma": _around(0.025, 5, 5)}),
    "momentum": _Usual(0.2, 5e-5, _MOMENTUM),
    "muon": _Usual(0.05, 0.03, _MOMENTUM | {"beta2": _SECOND} | _ADAM_RATIO),
    "nadamw": _Usual(0.01, 0.03, _BETAS),
    "nesterov": _Usual(0.2, 5e-5, _MOMENTUM),
    "normuon": _Usual(0.03, 0.03, _MOMENTUM | {"beta2": _average(0.95)} | _ADAM_RATIO),
    "prodigy": _Usual(1.0, 0.03, _BETAS, {"safeguard_warmup": True}),
    "rmsprop": _Usual(0.003, 0.03, {"momentum": _average(0.5), "beta2": _SECOND}),
    "schedule_free_adamw": _Usual(0.01, 0.03, _BETAS, schedule="constant_warmup"),
    "schedule_free_sgd": _Usual(1.0, 3e-4, {"beta1": _FIRST}, schedule="constant_warmup"),
    "scion": _Usual(3e-4, 1.0, _MOMENTUM | {"head_radius": _around(1000, 10, 10)}),
    "sgd": _Usual(0.5, 3e-4),
    "soap": _Usual(0.01, 0.03, _BETAS, KEEP_MATRICES),
}

_NAMESAKES = {"adamw": "adam", "sgd": "momentum"} | {
    name: name
    for name in (
        *("adagrad", "ademamix", "lamb", "lars", "lion", "muon", "nadamw", "prodigy"),
        *("schedule_free_adamw", "schedule_free_sgd"),
    )
}
"""Another library's optimizer of such a name has the built-in one's rates and weight decays.

Any other namesake has only its rates.
"""

_USUAL_NAMES = {
    **dict.fromkeys(("beta1", "b1", "momentum", "beta"), _FIRST),
    **dict.fromkeys(("beta2", "b2"), _SECOND),
    **dict.fromkeys(("adam_lr_ratio", "rest_lr_ratio"), _ADAM_RATIO["adam_lr_ratio"]),
}


def auto_space(
    optimizer: str, given: Hparams, held: Collection[str], for_workload: Hparams
) -> tuple[Hparams, Space]:
    """Returns the fixed hparams and the search space.

    Args:
        optimizer: A built-in optimizer, or a user's.
        given: The user's hparams, which override the fixed ones.
        held: The keys that are not searched.
        for_workload: Fixed hparams that follow from the data and the model.
    """
    component = select(registry.optimizers, optimizer, "optimizer")
    row = ROWS.get(optimizer) or _usual_by_names(component, given)
    settings = {SCHEDULE: row.schedule, "l2_decay_factor": None, **for_workload}
    settings |= {f"opt_hparams.{key}": value for key, value in row.settings.items()}
    warm_up = Dimension(min=2, max=40, scaling="log", widen=True, is_percent=True)
    ranges = {RATE: _around(row.rate, 30, 30), WARM_UP: _Range(warm_up, 15)}
    if "weight_decay" not in component.schema:
        settings.pop("weight_decay_exclude", None)
    elif not given.get("l2_decay_factor"):
        ranges[_DECAY] = _around(row.decay, 30, 30)
    ranges |= {f"opt_hparams.{key}": value for key, value in row.own.items()}
    settings |= given
    if row.schedule == _STABLE_THEN_DECAY and SCHEDULE not in given:
        settings.setdefault(COOLDOWN, 0.6)
    schedule = select(registry.schedules, settings[SCHEDULE], SCHEDULE)
    unused = {key for key in (RATE, WARM_UP) if key.split(".")[1] not in schedule.schema}
    ranges = {
        key: value
        for key, value in ranges.items()
        if not {key, re.sub(r"\.\d+$", "", key)}
        & {*unused, *held}  # A held list holds its entries.
    }
    dimensions = {key: value.dimension for key, value in ranges.items()}
    return settings, Space(dimensions, starts={key: value.start for key, value in ranges.items()})


def _usual_by_names(component: Component, given: Hparams) -> _Usual:
    """For an optimizer that is not built in, from its name and those of its hparams."""
    if component.bridge == BRIDGE:
        raise InputError(
            f"search_space is `auto`, but the submission {component.name} does not declare its "
            "hparams. Give its tuning_search_space.json, or write a space out."
        )
    defaults = {key: hparam.default for key, hparam in component.schema.items()}
    if not given.get("opt_hparams.only_roles", defaults.get("only_roles")):
        defaults.pop("rest_lr_ratio", None)
    own = {
        key: usual
        for key, usual in _USUAL_NAMES.items()
        if key in defaults and _may_be(defaults[key], key)
    }
    if isinstance(betas := defaults.get("betas"), tuple | list):
        usual_betas = zip(betas, (_FIRST, _SECOND), strict=False)
        own |= {f"betas.{i}": usual for i, (b, usual) in enumerate(usual_betas) if _may_be(b, "")}
    name = component.name.rpartition(".")[2].lower()
    schedule = "constant_warmup" if "schedulefree" in name.replace("_", "") else _STABLE_THEN_DECAY
    if name in _NAMESAKES:
        row = ROWS[_NAMESAKES[name]]
        return _Usual(row.rate, row.decay, own, schedule=schedule)
    # A second moment suggests Adam's rates. The decay may be coupled, and must then be small.
    rate = ROWS.get(name, ROWS["adam" if _SECOND in own.values() else "muon"]).rate
    decay = defaults.get("weight_decay")
    is_set = isinstance(decay, float) and decay > 0
    return _Usual(rate, decay if is_set else 1e-3, own, schedule=schedule)  # type: ignore[arg-type]


def _may_be(default: Any, key: str) -> bool:
    """Whether an hparam with this default can be what its name suggests."""
    if default is None:
        return key == "momentum"
    return type(default) in (int, float) and (0 <= default < 1 or key.endswith("ratio"))
