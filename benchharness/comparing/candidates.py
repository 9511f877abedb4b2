"""Turns what `compare` is given, names and files, into the algorithms of a study."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchharness import registry
from benchharness.bridges import files
from benchharness.bridges.algoperf.loading import BRIDGE
from benchharness.bridges.file_names import split_name
from benchharness.comparing.design import (
    Design,
    ablations_of,
    auto_with,
    check_tuned_and_fixed,
    is_for_candidates,
    labels_of,
    ranges_of,
)
from benchharness.engines.auto.draft import OPT
from benchharness.engines.trainer.setting_checks import optimizer_called
from benchharness.errors import InputError, suggestion
from benchharness.formats.documents import load_document
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.plan.dimension import is_rate
from benchharness.plan.spaces import RATE
from benchharness.registry import plugins
from benchharness.registry.table import Component

_OF_THE_SCHEDULE = ("schedule", "warmup_steps", "warmup_power", "cooldown_fraction")
_GENERAL = ("optimizer", *TrainingHparams.__dataclass_fields__)
_ALGOPERF_SPACE = "tuning_search_space.json"


@dataclasses.dataclass(frozen=True)
class Entrant:
    """The baseline or a candidate."""

    label: str
    component: Component
    file: Path | None = None

    @property
    def is_submission(self) -> bool:
        return self.component.bridge == BRIDGE

    @property
    def points(self) -> Any:
        """The search space that lies beside a submission, or None."""
        file = self.file.with_name(_ALGOPERF_SPACE) if self.file and self.is_submission else None
        return load_document(file) if file and file.is_file() else None

    def has(self, key: str) -> bool:
        name = key.removeprefix(OPT).partition(".")[0]
        return name in self.component.schema or self.component.adapted.takes_any


def read_entrants(given: Sequence[str]) -> list[Entrant]:
    """The first is the baseline. Each gets a label of its own."""
    paths = {Path(parts[0]).expanduser().resolve() for parts in map(split_name, given) if parts}
    entrants = [_read(name, paths) for name in given]
    labels = labels_of(given, [entrant.label for entrant in entrants])
    return [dataclasses.replace(e, label=own) for e, own in zip(entrants, labels, strict=True)]


def _read(name: str, paths: set[Path]) -> Entrant:
    if not (parts := split_name(name)):
        if "/" in name or (Path(name).is_file() and not optimizer_called(name)):
            raise InputError(f"{name} is neither an optimizer's name nor a .py file.")
        return Entrant(name, registry.optimizers.component(optimizer_called(name) or name))
    file, member = Path(parts[0]).expanduser().resolve(), parts[1]
    [plugin] = plugins.load_plugins([file])
    label = member or (file.parent.name if file.stem == "submission" else file.stem)
    registered = {each.name: each for each in registry.optimizers.registered_by(plugin.module_name)}
    if member in registered:
        return Entrant(label, registered[member], file)
    if not member and len(registered) > 1:
        raise InputError(files.several_in(parts[0], list(registered)))
    if not member and registered:
        return Entrant(label, next(iter(registered.values())), file)
    # As much of its path as tells it from the other files.
    ends = (Path(*file.parts[-count:]) for count in range(1, len(file.parts) + 1))
    end = next(e for e in ends if sum(p.parts[-len(e.parts) :] == e.parts for p in paths) == 1)
    return Entrant(
        label, registry.optimizers.component(f"{end}:{member}" if member else str(end)), file
    )


def algorithms_of(
    entrants: Sequence[Entrant], design: Design, of_the_workload: Collection[str]
) -> dict[str, Any]:
    """As a study file has them. An optimizer's hparam goes to the candidates that have it."""
    ranges, fixed = (
        _by_full_key(each, entrants[1:], of_the_workload)
        for each in (ranges_of(design.tune), design.fix)
    )
    ablations = {
        k: _by_full_key(v, entrants[1:], of_the_workload)
        for k, v in ablations_of(design.ablate).items()
    }
    check_tuned_and_fixed(ranges, fixed)
    algorithms = {}
    for entrant in entrants:

        def own(values: Mapping[str, Any], entrant: Entrant = entrant) -> dict[str, Any]:
            return {
                key: value
                for key, value in values.items()
                if not is_for_candidates(key)
                or (entrant is not entrants[0] and (key == RATE or entrant.has(key)))
            }

        algorithms[entrant.label] = {
            "hparam_overrides": {"optimizer": entrant.component.name} | own(fixed),
            "search_space": _space(entrant, own(ranges)),
        }
        has = {name: changes for name, changes in ablations.items() if own(changes) == changes}
        if has and entrant is not entrants[0]:
            algorithms[entrant.label]["ablations"] = has
    return algorithms


def _space(entrant: Entrant, ranges: dict[str, Any]) -> Any:
    if not entrant.is_submission:
        return auto_with(ranges)
    points = entrant.points
    if not ranges:
        return "none" if points is None else points
    if not isinstance(beside := points or {}, Mapping):
        raise InputError(f"{entrant.label} has a list of points, so tune cannot add a range to it.")
    own = {
        "learning_rate" if key == RATE else key.removeprefix(OPT): r for key, r in ranges.items()
    }
    return {**beside, **own}


def _by_full_key(
    values: Mapping[str, Any], candidates: Sequence[Entrant], of_the_workload: Collection[str]
) -> dict[str, Any]:
    """`lr` is the rate, and `beta1` is `opt_hparams.beta1`."""
    found, known = {}, [name for each in candidates for name in each.component.schema]
    for key, value in values.items():
        is_own = any(key.partition(".")[0] in each.component.schema for each in candidates)
        is_open = any(each.component.adapted.takes_any for each in candidates)
        is_general = key.startswith("lr_hparams.") or key in _GENERAL
        is_misspelt = key not in of_the_workload and bool(suggestion(key, known))
        if is_rate(key) and "." not in key and not is_own:
            key = RATE
        elif key in _OF_THE_SCHEDULE and not is_own:
            key = f"lr_hparams.{key}"
        elif not key.startswith(OPT) and (is_own or ((is_open or is_misspelt) and not is_general)):
            key = OPT + key
        if key.startswith(OPT) and not any(each.has(key) for each in candidates):
            raise InputError(f"no candidate has {key}.{suggestion(key.removeprefix(OPT), known)}")
        found[key] = value
    return found
