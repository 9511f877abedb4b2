"""What `compare` is told about its study, whatever the workload."""

import ast
import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchharness.engines.auto.draft import OPT
from benchharness.engines.protocol import Tensors
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Count, Positive, PositiveInt
from benchharness.hyperparameters.values import to_plain
from benchharness.plan.spaces import RATE
from benchharness.studies.spec.entries import as_text

ADDING_KEYS = ("precision", "sensitivity", "tuning_curve")
"""Those of a study that only add trials to it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design:
    """The keywords of `compare` that shape its study, besides those of the workload."""

    baseline: str | Path = "adamw"
    tune: Mapping[str, Any] | tuple[str, ...] | str = ()
    fix: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    ablate: Mapping[str, Any] | tuple[str, ...] | str = ()
    target_metric: str | None = None
    num_trials: PositiveInt = 31
    num_studies: PositiveInt = 4
    num_seeds: PositiveInt = 8
    seed: Count = 0
    precision: Positive | None = None
    sensitivity: bool | tuple[str, ...] | str | None = None
    tuning_curve: bool | None = None

    @property
    def study_keys(self) -> dict[str, Any]:
        keys = ("num_trials", "num_studies", "num_seeds", "seed", *ADDING_KEYS)
        return to_plain({key: own for key in keys if (own := getattr(self, key)) is not None})


@dataclasses.dataclass(frozen=True)
class Derived:
    document: dict[str, Any]
    origin: Any
    """Hashes of the code and the data, which the document only names."""
    tensors: Tensors | None = None

    @property
    def candidates(self) -> list[str]:
        return list(self.document["algorithms"])[1:]


def labels_of(given: Sequence[str], short: Sequence[str]) -> list[str]:
    """A label of its own for the baseline and each candidate: its `short` name, if that is free."""
    labels: list[str] = []
    for name, own in zip(given, short, strict=True):
        choices = own, name.rpartition("/")[2], name, f"{name} (copy)"
        free = [label for label in choices if label not in labels]
        if not free or given[1:].count(name) > 1:
            raise InputError(f"the candidate {name} is given twice.")
        labels.append(free[0])
    return labels


def is_for_candidates(key: str) -> bool:
    """Any other hparam, such as a dropout rate, would help the baseline as well, so it gets it."""
    return key == RATE or key.startswith(OPT)


def check_tuned_and_fixed(ranges: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    """Both have full keys."""
    if "optimizer" in {*ranges, *fixed}:
        raise InputError("the optimizer is not an hparam to tune or fix: name it as a candidate.")
    if both := sorted(ranges.keys() & fixed.keys()):
        raise InputError(f"{both[0]} is both tuned and fixed. Leave out one.")


def auto_with(ranges: Mapping[str, Any]) -> Any:
    return {"extends": "auto", **ranges} if ranges else "auto"


def ablations_of(ablate: Mapping[str, Any] | tuple[str, ...] | str) -> dict[str, dict[str, Any]]:
    """From `KEY=VALUE`, from a mapping of keys to values, or from one as a study file has it."""
    if isinstance(ablate, Mapping):
        pairs = list(ablate.items())
    else:
        pairs = []
        for text in [ablate] if isinstance(ablate, str) else ablate:
            if not (match := re.fullmatch(r"\s*([^=\s]+)\s*=\s*(\S.*?)\s*", text)):
                raise InputError(f"ablate must be KEY=VALUE, as in nesterov=false, not {text!r}.")
            pairs.append((match[1], _value(match[2])))
    return dict(
        (key, dict(own)) if isinstance(own, Mapping) else (f"{key}={as_text(own)}", {key: own})
        for key, own in pairs
    )


def _value(text: str) -> Any:
    """As JSON or Python writes it, or else a word."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return to_plain(parse(text))
    return text


def ranges_of(tune: Mapping[str, Any] | tuple[str, ...] | str) -> dict[str, Any]:
    """From `KEY=LOW:HIGH`, or from a mapping of pairs or of ranges as a study file has them."""
    if isinstance(tune, Mapping):
        is_pair = {
            key: isinstance(own, tuple | list) and len(own) == 2 for key, own in tune.items()
        }
        return {k: _range(k, *map(str, own)) if is_pair[k] else own for k, own in tune.items()}
    ranges = {}
    for text in [tune] if isinstance(tune, str) else tune:
        if not (match := re.fullmatch(r"\s*([^=\s]+)\s*=([^:]+):([^:]+)", text)):
            raise InputError(f"tune must be KEY=LOW:HIGH, as in beta1=0.8:0.99, not {text!r}.")
        ranges[match[1]] = _range(*match.groups())
    return ranges


def _range(key: str, *ends: str) -> dict[str, Any]:
    """On the scale that suits its ends."""
    try:
        low, high = (float(end.strip().removesuffix("%")) for end in ends)
    except ValueError:
        raise InputError(f"the range of {key} must be two numbers, not {':'.join(ends)}.") from None
    scaling = "log" if 0 < 10 * low <= high else "linear"
    scaling = "one_minus_log" if low >= 0.5 and 0.99 <= high < 1 else scaling
    written = [
        end.strip() if "%" in end else number for end, number in zip(ends, (low, high), strict=True)
    ]
    return {"min": written[0], "max": written[1], "scaling": scaling}
