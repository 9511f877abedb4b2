"""The study that `compare` runs on a PyTorch script, as the keys of a study file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchharness.bridges.file_names import split_name
from benchharness.comparing.design import (
    Derived,
    Design,
    ablations_of,
    auto_with,
    check_tuned_and_fixed,
    is_for_candidates,
    labels_of,
    ranges_of,
)
from benchharness.engines.auto.draft import OPT
from benchharness.engines.command.keys import arguments_of
from benchharness.engines.command.placeholders import Template
from benchharness.engines.command.sources import snapshot
from benchharness.engines.command.swapping import is_for_the_swap
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.hyperparameters.values import convert, to_plain
from benchharness.plan.dimension import is_rate
from benchharness.plan.fields import read_layer
from benchharness.plan.spaces import RATE

WORKLOAD_KEYS = (
    *("command", "loss", "num_train_steps", "steps_per_epoch", "timeout_secs", "workdir"),
    *("depends_on", "hparam_overrides"),
)


def derive(candidates: Sequence[str], design: Design, given: Mapping[str, Any]) -> Derived:
    """Paths become absolute."""
    if "num_train_steps" not in given:
        raise InputError("a command needs num_train_steps, which it gets as {num_train_steps}.")
    template, metric = Template(arguments_of(given["command"], "the command")), design.target_metric
    workdir = convert(given.get("workdir", "."), Path, "workdir").absolute()
    paths = given.get("depends_on", ())
    paths = convert(
        [paths] if isinstance(paths, str | Path) else paths, tuple[Path, ...], "depends_on"
    )
    depends_on = tuple(path.absolute() for path in paths)
    workload = {
        "command": template.arguments,
        "workdir": workdir,
        "depends_on": depends_on,
        "read": {metric or "valid/loss": given["loss"]} if "loss" in given else {},
        "target": {"metric": metric or "valid/loss"}
        | ({"mode": "below"} if "loss" in given else {}),
        "hparam_overrides": read_layer(
            given.get("hparam_overrides", {}), "hparam_overrides", workdir
        ),
        **{key: given[key] for key in ("steps_per_epoch", "timeout_secs") if key in given},
        "budgets": [convert(given["num_train_steps"], PositiveInt, "num_train_steps")],
        "baseline_budgets": "auto",
    }
    names = [str(design.baseline), *candidates]
    optimizers = [*map(_optimizer, names)]
    labels = labels_of(names, [short for short, _, _ in optimizers])
    algorithms = {}
    for label, (_, name, _) in zip(labels, optimizers, strict=True):
        fixed, ranges = (
            _for_one(values, template, is_baseline=label == labels[0])
            for values in (design.fix, ranges_of(design.tune))
        )
        check_tuned_and_fixed(ranges, fixed)
        algorithms[label] = {
            "hparam_overrides": {"optimizer": name} | fixed,
            "search_space": auto_with(ranges),
        }
        ablations = ablations_of(design.ablate) if label != labels[0] else {}
        for ablation, changes in ablations.items():
            own = _for_one(changes, template, is_baseline=False)
            algorithms[label].setdefault("ablations", {})[ablation] = own
    document = {
        "baseline": labels[0],
        **design.study_keys,
        "keep_checkpoints": "selected",
        "workloads": {"script": to_plain({key: own for key, own in workload.items() if own})},
        "algorithms": algorithms,
    }
    files = (file for *_, file in optimizers if file)
    snapshot.cache_clear()
    return Derived(
        document, [snapshot((*template.arguments, *files), workdir, depends_on).fingerprint]
    )


def _optimizer(given: str) -> tuple[str, str, str]:
    """Its short name, its name in a study, and any file."""
    if not (parts := split_name(given)):
        return given, given, ""
    file, member = Path(parts[0]).expanduser().resolve(), parts[1]
    return member or file.stem, f"{file}:{member}" if member else str(file), str(file)


def _for_one(values: Mapping[str, Any], template: Template, is_baseline: bool) -> dict[str, Any]:
    found = {}
    for key, value in values.items():
        if not (template.mentions(key) or is_for_the_swap(key)):
            key = RATE if is_rate(key) else OPT + key
        if not (is_baseline and is_for_candidates(key)):
            found[key] = value
    return found
