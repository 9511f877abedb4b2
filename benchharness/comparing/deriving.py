"""The study that `compare` runs, as the keys of a study file."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchharness.comparing.candidates import algorithms_of, read_entrants
from benchharness.engines.trainer import workload_keys
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import Count, Positive, PositiveInt
from benchharness.hyperparameters.building import build_hparams
from benchharness.hyperparameters.config import read_config
from benchharness.hyperparameters.values import to_plain
from benchharness.plan.fields import read_layer
from benchharness.plan.manifest import MAX_SPEEDUP
from benchharness.registry import plugins
from benchharness.training.options import RunOptions, read_options
from benchharness.training.setup import TrialSetup

WORKLOAD_KEYS = ("hparam_overrides", *workload_keys.KEYS)
_CHOICES = ("model", "dataset", "hparam_file")
_SMALL_MODEL = {"width": 32, "num_layers": 1, "head_dim": 16, "mlp_dim": 64}
_SMALL_BATCHES = {"max_target_length": 32, "batch_size": 8}
_SMALL_RUN = {"num_train_steps": 120, "eval_batch_size": 256, "eval_num_batches": 1}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design:
    """The keywords of `compare` that shape its study, besides those of the workload."""

    baseline: str | Path = "adamw"
    tune: Mapping[str, Any] | tuple[str, ...] | str = ()
    fix: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    target_metric: str | None = None
    num_trials: PositiveInt = 31
    num_studies: PositiveInt = 4
    num_seeds: PositiveInt = 8
    seed: Count = 0
    precision: Positive | None = None


@dataclasses.dataclass(frozen=True)
class Derived:
    document: dict[str, Any]
    setup: TrialSetup
    """Of the workload, without an algorithm."""

    @property
    def candidates(self) -> list[str]:
        return list(self.document["algorithms"])[1:]


def derive(candidates: Sequence[str], design: Design, given: Mapping[str, Any]) -> Derived:
    """`given` has the keywords of `build_hparams` and `train`. Paths become absolute."""
    named = [_absolute(str(source)) for source in read_options(_only(given, "plugin")).plugin]
    plugins.load_plugins(named)
    entrants = read_entrants([str(design.baseline), *candidates])
    workload, setup = _workload({key: given[key] for key in given if key != "plugin"})
    if design.target_metric:
        workload["target"] = {"metric": design.target_metric}
    sources = [*named, *(str(entrant.file) for entrant in entrants if entrant.file)]
    document = {
        "plugins": list(dict.fromkeys(sources)),
        "baseline": entrants[0].label,
        **{key: getattr(design, key) for key in ("num_trials", "num_studies", "num_seeds", "seed")},
        "precision": design.precision,
        "pack": "auto",
        "keep_checkpoints": "selected",
        "workloads": {setup.config.dataset.name: workload},
        "algorithms": algorithms_of(entrants, _ranges(design.tune), design.fix),
    }
    return Derived(
        {key: value for key, value in document.items() if value not in (None, [])}, setup
    )


def _workload(given: dict[str, Any]) -> tuple[dict[str, Any], TrialSetup]:
    overrides = read_layer(given.pop("hparam_overrides", {}), "hparam_overrides", Path.cwd())
    if not any(key in given or key in overrides for key in _CHOICES):
        dataset = "text" if "data_dir" in given else "python_source"
        length = _SMALL_RUN.keys() - ({"num_train_steps"} if "num_epochs" in overrides else set())
        given = {"model": "llama", "dataset": dataset} | _only(_SMALL_RUN, *length) | given
        overrides = _SMALL_MODEL | _SMALL_BATCHES | overrides
    if "hparam_file" in given and Path(given["hparam_file"]).is_file():
        given["hparam_file"] = str(Path(given["hparam_file"]).absolute())
    keywords = _only(given, *RunOptions.__dataclass_fields__)
    options, chosen = read_options(keywords), {k: given[k] for k in given if k not in keywords}
    config = read_config(build_hparams(**chosen, hparam_overrides=overrides))
    setup = TrialSetup.for_training(config, options)
    if not (budget := setup.num_steps):
        raise InputError("num_train_steps must be 1 or more.")
    # Only final values count, and a small model's evaluation costs as much as many steps.
    sparing = {"eval_frequency": MAX_SPEEDUP * budget, "eval_train_num_batches": 0}
    checked = {key: getattr(options, key) for key in keywords if key != "num_train_steps"}
    workload = {
        **chosen,
        "hparam_overrides": overrides,
        **sparing,
        **checked,
        "budgets": [budget],
        "baseline_budgets": "auto",
    }
    return to_plain(workload), setup


def _ranges(tune: Mapping[str, Any] | tuple[str, ...] | str) -> dict[str, Any]:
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


def _absolute(source: str) -> str:
    return str(Path(source).expanduser().resolve()) if plugins.is_file(source) else source


def _only(given: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: given[key] for key in given if key in keys}
