"""A trial's hparams, checked and assigned to the components that declare them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from benchharness import registry
from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.schema import RENAMED, RateScaling, SplitSizes, TrainingHparams
from benchharness.hyperparameters.values import convert, convert_all, to_plain
from benchharness.registry.signature import Hparam, Schema, read_schema
from benchharness.registry.table import Component, Registry

FLAT_TABLES = {
    "model": registry.models,
    "dataset": registry.datasets,
    "loss": registry.losses,
    "metrics": registry.metrics,
    "initializer": registry.initializers,
}
"""The components whose hparams are top-level keys, by the hparam that selects each."""

_STRUCTURE = (*FLAT_TABLES, "optimizer", "opt_hparams", "lr_hparams")
_schema_of = functools.cache(read_schema)  # Only for our own few classes.


@dataclasses.dataclass(frozen=True)
class Choice:
    """A selected component with the values of its hparams. Calling it calls the component."""

    component: Component
    hparams: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.component.name

    @property
    def explicit_hparams(self) -> dict[str, Any]:
        """Without the positional parameters of a user's function that are at their defaults."""
        implicit, schema = self.component.adapted.implicit, self.component.schema
        items = self.hparams.items()
        return {k: v for k, v in items if k not in implicit or v != schema[k].default}

    def replace(self, **hparams: Any) -> "Choice":
        return Choice(self.component, {**self.hparams, **hparams})

    def __call__(self, *from_harness: Any, **replaced: Any) -> Any:
        function, hparams = self.component.adapted.build, {**self.hparams, **replaced}
        try:
            inspect.signature(function).bind(*from_harness, **hparams)
        except TypeError as error:
            raise InputError(
                f"{self.name} must take {len(from_harness)} positional argument(s) from the "
                f"harness, then a *, then its hparams: {error}."
            ) from None
        return function(*from_harness, **hparams)


@dataclasses.dataclass(frozen=True)
class Config:
    model: Choice
    dataset: Choice
    loss: Choice
    metrics: Choice
    initializer: Choice
    optimizer: Choice
    schedule: Choice
    training: TrainingHparams
    sizes: SplitSizes
    rate_scaling: RateScaling

    @property
    def choices(self) -> list[Choice]:
        return [value for value in vars(self).values() if isinstance(value, Choice)]

    def to_dict(self) -> dict[str, Any]:
        """The contents of `hparams.json`. `read_config` is the inverse."""
        flat = {key: getattr(self, key) for key in FLAT_TABLES}
        hparams: dict[str, Any] = {key: choice.name for key, choice in flat.items()}
        hparams |= vars(self.training) | vars(self.sizes)
        for choice in flat.values():
            hparams |= choice.hparams
        hparams["optimizer"] = self.optimizer.name
        hparams["opt_hparams"] = self.optimizer.hparams
        hparams["lr_hparams"] = {
            "schedule": self.schedule.name,
            **self.schedule.hparams,
            **vars(self.rate_scaling),
        }
        return to_plain(hparams)

    def with_training(self, **changes: Any) -> "Config":
        return dataclasses.replace(self, training=dataclasses.replace(self.training, **changes))

    def with_seed(self, seed: int) -> "Config":
        return self.with_training(rng_seed=seed)


def read_config(hparams: Any) -> Config:
    """Checks merged hparams (a ConfigDict or a mapping), and fills in the defaults."""
    values = hparams.to_dict() if hasattr(hparams, "to_dict") else hparams
    if not isinstance(values, Mapping) or not set(_STRUCTURE) <= set(values):
        raise InputError("these hparams are incomplete. Make them with build_hparams.")
    flat = {key: select(table, values[key], key) for key, table in FLAT_TABLES.items()}
    optimizer = select(registry.optimizers, values["optimizer"], "optimizer")
    opt_hparams = nested(values, "opt_hparams")
    lr_hparams = nested(values, "lr_hparams")
    schedule = select(registry.schedules, lr_hparams.pop("schedule", None), "lr_hparams.schedule")

    keys = {
        "": _flat_keys(flat),
        "opt_hparams.": {*optimizer.schema, *(opt_hparams if optimizer.adapted.takes_any else ())},
        "lr_hparams.": {"schedule", *schedule.schema, *_schema_of(RateScaling)},
    }
    selected = f"{values['model']}, {values['dataset']}, {values['initializer']} or the trainer"
    for component in flat.values():
        _refuse_positional(component, values.keys() - keys[""])
    _refuse_positional(optimizer, opt_hparams)
    _refuse_positional(schedule, lr_hparams.keys() - keys["lr_hparams."])
    _refuse_unknown(values, "", keys, selected, "")
    _refuse_unknown(opt_hparams, "opt_hparams.", keys, optimizer.name, "optimizers")
    _refuse_unknown(lr_hparams, "lr_hparams.", keys, schedule.name, "schedules")

    config = Config(
        **{key: _choose(component, values) for key, component in flat.items()},
        optimizer=_choose(optimizer, opt_hparams, prefix="opt_hparams."),
        schedule=_choose(schedule, lr_hparams, prefix="lr_hparams.", durations=True),
        training=_fill(TrainingHparams, values),
        sizes=_fill(SplitSizes, values),
        rate_scaling=_fill(RateScaling, lr_hparams, prefix="lr_hparams."),
    )
    if config.training.l2_decay_factor and config.optimizer.explicit_hparams.get("weight_decay"):
        raise InputError(
            "l2_decay_factor and opt_hparams.weight_decay are both set, which would decay the "
            "weights twice. Set one of them to 0."
        )
    base_model(config.model, config.training)
    return config


def base_model(model: Choice, training: TrainingHparams) -> Choice:
    """The model with `base_hparams` in place of its own."""
    name, schema, given = model.name, model.component.schema, training.base_hparams
    if training.parameterization != "standard" and not given:
        raise InputError(
            f"the parameterization {training.parameterization} needs base_hparams: the hparams of "
            f"{name} at the size that the rates were tuned for. (benchharness list models {name})"
        )
    if not given:
        return model
    see = f"benchharness list models {name}"
    hparams = {**model.hparams, **given}
    return model.replace(
        **convert_all(
            hparams, schema, f"the model {name}", prefix="base_hparams.", help_command=see
        )
    )


def select(table: Registry, name: Any, key: str) -> Component:
    return table.component(convert(name, str, key))


def nested(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    """A copy of the mapping under `key`."""
    inner = values.get(key, {})
    if not isinstance(inner, Mapping):
        raise InputError(f"{key} must be a mapping, not {inner!r}.")
    return dict(inner)


def _flat_keys(components: Mapping[str, Component]) -> set[str]:
    """All valid top-level keys. Raises if two components declare the same one."""
    owners = dict.fromkeys([*_STRUCTURE, *_schema_of(TrainingHparams)], "the trainer")
    owners |= dict.fromkeys(_schema_of(SplitSizes), f"the dataset {components['dataset'].name}")
    for kind, component in components.items():
        owner = f"the {kind} {component.name}"
        for key in component.schema:
            if owners.setdefault(key, owner) != owner:
                raise InputError(f"{owners[key]} and {owner} both declare the hparam {key}.")
    return set(owners)


def _refuse_positional(component: Component, given: Iterable[str]) -> None:
    """Explains a common mistake in users' components: a signature without the `*`."""
    if component.is_built_in:
        return
    parameters = inspect.signature(component.adapted.build).parameters.values()
    optional = {p.name for p in parameters if p.default is not p.empty}
    if positional := sorted(optional.intersection(given) - component.schema.keys()):
        raise InputError(
            f"{positional[0]} is not an hparam of {component.name}, since it is not keyword-only. "
            "Put a * before the hparams in its signature."
        )


def _refuse_unknown(
    values: Mapping[str, Any], prefix: str, keys: Mapping[str, set[str]], owner: str, plural: str
) -> None:
    for key in values:
        if key in keys[prefix]:
            continue
        elsewhere = [other + key for other, known in keys.items() if key in known]
        if elsewhere:
            hint = f" Did you mean {elsewhere[0]}?"
        else:
            hint = f" {RENAMED[key]}" if key in RENAMED else suggestion(key, keys[prefix])
        see = f"benchharness list {plural} {owner}" if plural else "--dry_run prints them all"
        raise InputError(f"{prefix}{key} is not an hparam of {owner}.{hint} ({see})")


def _own(values: Mapping[str, Any], schema: Schema, owner: str, **options: Any) -> dict[str, Any]:
    own = {key: value for key, value in values.items() if key in schema}
    return convert_all(own, schema, owner, **options)


def _choose(component: Component, values: Mapping[str, Any], **options: Any) -> Choice:
    schema = component.schema
    if component.adapted.takes_any:
        schema = schema | {key: Hparam(Any, None) for key in sorted(values) if key not in schema}
    return Choice(component, _own(values, schema, component.name, **options))


def _fill(cls: Callable[..., Any], values: Mapping[str, Any], **options: Any) -> Any:
    return cls(**_own(values, _schema_of(cls), "the trainer", **options))
