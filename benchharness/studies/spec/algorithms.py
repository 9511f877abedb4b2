"""Reads a study's algorithms, each with its ablations and with each of the `initializers`."""

import dataclasses
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.values import convert
from benchharness.plan.entries import Algorithm
from benchharness.plan.fields import check_count, read_layer, read_names, refuse_repeated
from benchharness.plan.spaces import Auto, Hparams, Space, read_space
from benchharness.studies.spec.entries import as_text, read_settings

STORED_KEYS = {"search_space": "search_spaces", "ablations": "ablations"}
"""The keys that a later version of an algorithm may leave out, and where `settings` has them."""
_DEFAULTS: dict[str, Any] = {"search_space": "auto", "ablations": {}}


class _Initializer(NamedTuple):
    key: str
    hparams: Hparams
    space: Space | Auto | None


@dataclasses.dataclass(frozen=True)
class Entrants:
    entries: dict[str, dict[str, Any]]
    """The keys of each of the file's algorithms."""
    crossed: dict[str, list[Algorithm]]
    """Each of them with every initializer."""

    @classmethod
    def read(
        cls, given: Any, initializers: Sequence[Any], stored: Mapping[str, Any], base: Path
    ) -> Self:
        entries, is_listed = _entries(given, stored), not isinstance(given, Mapping)
        check_count(
            len(entries) * max(len(initializers), 1),
            "algorithms, counting each with each initializer",
        )
        starts = _read_initializers(initializers, base)
        crossed = {
            name: list(_crossed(_read_algorithm(name, entry, is_listed, base), starts))
            for name, entry in entries.items()
        }
        return cls(entries, crossed)

    @property
    def algorithms(self) -> list[Algorithm]:
        return [algorithm for group in self.crossed.values() for algorithm in group]

    @property
    def settings(self) -> dict[str, Any]:
        return {
            place: {name: entry[key] for name, entry in self.entries.items()}
            for key, place in STORED_KEYS.items()
        }

    def named(self, name: str | None, key: str) -> tuple[str, ...]:
        """`name` is an algorithm, meaning its pairing with every initializer, or one pairing."""
        if name is None:
            return ()
        choices = self.crossed | {each.name: [each] for each in self.algorithms}
        for choice, algorithms in choices.items():
            if unicodedata.normalize("NFC", choice) == unicodedata.normalize("NFC", name):
                return tuple(algorithm.name for algorithm in algorithms)
        raise InputError(f"{key} {name} is not one of the algorithms.{suggestion(name, choices)}")

    def baseline(self, name: str | None) -> str | None:
        if len(names := self.named(name, "baseline")) > 1:
            raise InputError(
                f"baseline {name} has several initializers. Name one, as in {names[0]}."
            )
        return names[0] if names else None


def variant_name(algorithm: str, ablation: str) -> str:
    return f"{algorithm} ({ablation})"


def usual_baseline(algorithms: list[Algorithm]) -> str:
    """The first that is AdamW, and else the first."""

    def is_adamw(algorithm: Algorithm) -> bool:
        optimizer = str(algorithm.hparams.get("optimizer", algorithm.label))
        return optimizer.casefold() == "adam" or optimizer.casefold().rpartition(".")[2] == "adamw"

    return next(filter(is_adamw, algorithms), algorithms[0]).name


def _entries(given: Any, stored: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A key that is left out has its stored value, and one that is null its default."""
    if isinstance(given, list | tuple) and given and all(isinstance(name, str) for name in given):
        refuse_repeated(given, "algorithms")
        given = dict.fromkeys(given)
    entries = {}
    for name, entry in read_names(given, "algorithms").items():
        known = ("initializer", "hparam_overrides", *STORED_KEYS)
        own = read_settings(entry, known, f"algorithms.{name}")
        kept = {
            key: stored[place][name]
            for key, place in STORED_KEYS.items()
            if name in stored.get(place, {}) and key not in (entry or {})
        }
        entries[name] = _DEFAULTS | kept | own
    return entries


def _read_algorithm(name: str, settings: dict[str, Any], is_listed: bool, base: Path) -> Algorithm:
    key = f"algorithms.{name}"
    hparams = read_layer(settings.get("hparam_overrides", {}), f"{key}.hparam_overrides", base)
    if "initializer" in settings:
        hparams["initializer"] = convert(settings["initializer"], str, f"{key}.initializer")
    space = read_space(settings["search_space"], f"{key}.search_space", base)
    ablations = _read_ablations(name, settings["ablations"], f"{key}.ablations", base)
    return Algorithm(name, key, hparams, space, name, is_listed, ablations)


def _read_ablations(algorithm: str, entries: Any, key: str, base: Path) -> dict[str, Hparams]:
    ablations = {}
    for name, entry in read_names(entries, key).items() if entries != {} else ():
        if name == algorithm:
            raise InputError(f"{key}.{name} needs another name than its algorithm's.")
        if not isinstance(entry, Mapping) or not entry or "hparam_overrides" in entry:
            raise InputError(
                f"{key}.{name} must map the hparams that it changes to their values, as in "
                f"{{no_nesterov: {{opt_hparams.nesterov: false}}}}. It is {entry!r:.100}."
            )
        ablations[name] = read_layer(entry, f"{key}.{name}", base)
    return ablations


def _read_initializers(entries: Sequence[Any], base: Path) -> dict[str, _Initializer]:
    """By label: the name, plus the hparams if the name is repeated."""
    found = []
    for number, entry in enumerate(entries):
        key = f"initializers[{number}]"
        entry = {"name": entry} if isinstance(entry, str) else entry
        own = read_settings(entry, ("name", "hparam_overrides", "search_space"), key)
        hparams = read_layer(own.get("hparam_overrides", {}), f"{key}.hparam_overrides", base)
        written = own.get("search_space")
        space = None if written is None else read_space(written, f"{key}.search_space", base)
        found.append((convert(own.get("name"), str, f"{key}.name"), key, hparams, space))
    names, labels = [name for name, *_ in found], []
    for name, _, hparams, _ in found:
        details = ", ".join(f"{key}={as_text(value)}" for key, value in sorted(hparams.items()))
        labels.append(f"{name} ({details})" if details and names.count(name) > 1 else name)
    refuse_repeated(labels, "initializers")
    return {
        label: _Initializer(key, hparams | {"initializer": name}, space)
        for label, (name, key, hparams, space) in zip(labels, found, strict=True)
    }


def _crossed(algorithm: Algorithm, initializers: dict[str, _Initializer]) -> Iterator[Algorithm]:
    if not initializers:
        yield algorithm
    elif algorithm.hparams.get("initializer", "noop") != "noop":
        raise InputError(
            f"{algorithm.key}.initializer and initializers both choose one. Remove either."
        )
    for label, own in initializers.items():
        key = f"{algorithm.key} with {own.key}"
        yield dataclasses.replace(
            algorithm,
            name=f"{algorithm.name} + {label}",
            key=key,
            hparams=algorithm.hparams | own.hparams,
            space=_both(algorithm.space, own.space, key) if own.space else algorithm.space,
            searches_initializer=isinstance(own.space, Auto) if own.space else None,
        )


def _both(space: Space | Auto, other: Space | Auto, key: str) -> Space | Auto:
    """The algorithm's space, with that of its initializer."""
    if other == Space():
        return space
    if isinstance(other, Space) and not other.dimensions:
        raise InputError(f"{key}: an initializer's search_space must have ranges, not points.")
    added = other.added if isinstance(other, Auto) else other.dimensions
    dropped = other.dropped if isinstance(other, Auto) else frozenset()
    if isinstance(space, Auto):
        return Auto(space.name, {**space.added, **added}, space.dropped | dropped)
    if any(space.listed) or dropped:
        what = "a list of points" if any(space.listed) else "no `auto` to drop a key from"
        raise InputError(
            f"{key}: the initializer has a search_space, but the algorithm has {what}."
        )
    return Space({**space.dimensions, **added})
