"""Joins studies of the same workloads, data and seeds, so that their algorithms can be compared."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from benchharness.errors import InputError
from benchharness.plan.manifest import Manifest
from benchharness.results.formatting import format_value, join_some
from benchharness.results.study_results import Entry, Repeat, Results, WorkloadResults

_OF_THE_ALGORITHM = (
    *("optimizer", "opt_hparams", "lr_hparams", "initializer", "rng_seed", "num_epochs"),
    *("l2_decay", "grad_clip", "adaptive_grad_clip", "weight_decay_exclude", "lr_multipliers"),
    *("sam_rho", "cautious", "hyperball", "ema_", "param_roles", "param_shards", "remat"),
    *("parameterization", "base_hparams", "embedding_lr_ratio", "head_lr_ratio"),
)
"""Prefixes of the hparams that belong to the algorithm, and not to the problem."""
_OF_THE_PROBLEM = (
    *("num_train_steps", "eval_num_batches", "test_num_batches", "external_checkpoint_path"),
    *("early_stopping_target_value", "early_stopping_patience"),
)
"""Options of `train`."""


def join_studies(studies: Sequence[Results]) -> Results:
    """Warnings about the join go to the manifest. Raises with the reasons if they do not fit."""
    first = studies[0]
    for index, one in enumerate(studies):
        for other in studies[index + 1 :]:
            if reasons := list(dict.fromkeys(_differences(one, other))):
                raise InputError(
                    f"{one.directory} and {other.directory} cannot be joined: {join_some(reasons)}."
                )
    workloads: dict[str, WorkloadResults] = {}
    warnings = list(_about_tuning(studies))
    # A study that names the baseline goes first, so that the name keeps its meaning.
    for study in sorted(studies, key=lambda study: study.manifest.baseline is None):
        renamed = _renamed(study, workloads)
        warnings += [
            f"In {study.directory.resolve().name}, other trials ran as {old}, which is {new} here."
            for old, new in renamed.items()
        ]
        for workload in study.workloads:
            known = workloads.get(workload.plan.name, WorkloadResults(workload.plan, []))
            entries = [_named(entry, renamed.get(entry.name)) for entry in workload.entries]
            names = [entry.name for entry in known.entries]
            if workload.plan.is_baseline_only:
                entries = [] if names else [e for e in entries if e.name not in renamed.values()]
            added = [entry for entry in entries if entry.name not in names]
            origins = {each.search.origin for each in known.follow_ups}
            own = (_follows(each, renamed) for each in workload.follow_ups)
            follow_ups = known.follow_ups + [e for e in own if e.search.origin not in origins]
            entries = [*known.entries, *added]
            if entries:
                plan = dataclasses.replace(
                    known.plan,
                    searches=tuple(entry.search for entry in entries),
                    follow_ups=tuple(entry.search for entry in follow_ups),
                )
                workloads[plan.name] = WorkloadResults(plan, entries, follow_ups)
    manifests = [study.manifest for study in studies]
    warnings += [warning for each in manifests for warning in each.setup_warnings]
    growths = {(each.budget, each.max_trials) for each in manifests}
    manifest = dataclasses.replace(
        first.manifest,
        name=" + ".join(dict.fromkeys(each.name for each in manifests)),
        candidates=tuple(dict.fromkeys(name for each in manifests for name in each.candidates)),
        baseline=next((each.baseline for each in manifests if each.baseline), None),
        num_trials=max(each.budget for each in manifests),
        max_trials=first.manifest.max_trials if len(growths) == 1 else None,
        earlier_num_trials=tuple(n for each in manifests for n in each.earlier_num_trials),
        setup_warnings=tuple(dict.fromkeys(warnings)),
        exploratory=any(each.exploratory for each in manifests),
        edits=tuple(edit for each in manifests for edit in each.edits),
        workloads=tuple(workload.plan for workload in workloads.values()),
    )
    pilots = [pilot for study in studies for pilot in study.pilots]
    return Results(first.directory, manifest, list(workloads.values()), pilots)


def _differences(one: Results, other: Results) -> Iterator[str]:
    if one.manifest.retest_seeds != other.manifest.retest_seeds:
        yield "their retest seeds differ (from seed, num_seeds, num_studies or --confirm)"
    baselines = one.manifest.baseline, other.manifest.baseline
    if all(baselines) and baselines[0] != baselines[1]:
        yield f"their baselines are {baselines[0]} and {baselines[1]}"
    for study, rest in ((one, other), (other, one)):
        names = {workload.name for workload in rest.manifest.workloads}
        for plan in study.manifest.workloads:
            if plan.name not in names and not plan.is_baseline_only:
                yield f"only {study.directory} has the workload {plan.name}"
    others = {workload.plan.name: workload for workload in other.workloads}
    for workload in one.workloads:
        if twin := others.get(workload.plan.name):
            yield from _workload_differences(workload, twin)


def _workload_differences(one: WorkloadResults, other: WorkloadResults) -> Iterator[str]:
    name = one.plan.cell.workload if one.plan.cell else one.plan.name
    for key in ("target", "max_train_secs", "is_baseline_only", "tuned_at"):
        if getattr(one.plan, key) != getattr(other.plan, key):
            label = {"is_baseline_only": "budgets", "tuned_at": "tune_at"}.get(key, key)
            yield f"{name} differs in {label}"
    settings, others = _settings(one), _settings(other)
    for key in sorted(settings.keys() & others.keys()):
        # Algorithms may set any hparam, so it differs only if no value occurs in both studies.
        if not any(value in others[key] for value in settings[key]):
            if key.endswith("_fingerprint"):
                yield f"{name} was trained on different {key.removesuffix('_fingerprint')}"
            else:
                values = (format_value(each[key][0]) for each in (settings, others))
                yield f"{name} has {key} {' in one and '.join(values)} in the other"


def _settings(workload: WorkloadResults) -> dict[str, list[Any]]:
    """What defines the problem, with the values that the trials have. Searched keys do not."""
    found: dict[str, list[Any]] = {}
    options = list(_OF_THE_PROBLEM)
    if workload.plan.target.objective != "final":  # More reports meet a target sooner.
        options += ["eval_frequency", "eval_steps"]
    for run in workload.runs:
        metadata, searched = run.record.metadata, {key.split(".")[0] for key in run.point.hparams}
        own = {
            key: value
            for key, value in run.record.hparams.items()
            if not key.startswith(_OF_THE_ALGORITHM) and key not in searched
        }
        own |= {k: v for k, v in metadata.get("run_options", {}).items() if k in options}
        own |= {k: v for k, v in metadata.items() if k.endswith("_fingerprint")}
        for key, value in own.items():
            if value not in found.setdefault(key, []):
                found[key].append(value)
    return found


def _about_tuning(studies: Sequence[Results]) -> Iterator[str]:
    def protocol(manifest: Manifest) -> str:
        cap = f" to {manifest.max_trials}" if manifest.max_trials else ""
        pruning = " with pruning" if manifest.prune else ""
        how = " selected by its model" if manifest.selection == "model" else ""
        return f"{manifest.budget}{cap} trials of {manifest.search} search{pruning}{how}"

    protocols = [(protocol(study.manifest), study.directory.resolve().name) for study in studies]
    if len({text for text, _ in protocols}) > 1:
        each = "; ".join(f"{text} in {name}" for text, name in protocols)
        yield f"The joined studies were tuned unequally: {each}."


def _renamed(study: Results, known: dict[str, WorkloadResults]) -> dict[str, str]:
    """New names for algorithms whose namesakes ran other trials. A true copy counts once."""

    def identity(entry: Entry) -> list[Any]:
        return [(run.record.path.name, run.record.metadata.get("plugins")) for run in entry.tuning]

    taken = {entry.name for workload in known.values() for entry in workload.entries}
    renamed = {}
    for workload in study.workloads:
        earlier = known[workload.plan.name].entries if workload.plan.name in known else []
        for entry in workload.entries:
            if any(e.name == entry.name and identity(e) != identity(entry) for e in earlier):
                name = f"{entry.name} ({study.directory.resolve().name})"
                renamed[entry.name] = f"{entry.name} ({study.directory})" if name in taken else name
    return renamed


def _follows(entry: Entry, renamed: dict[str, str]) -> Entry:
    """A follow-up, under the new name of its origin."""
    origin = entry.search.origin
    if not (origin and (name := renamed.get(origin.algorithm))):
        return entry
    search = dataclasses.replace(entry.search, origin=dataclasses.replace(origin, algorithm=name))
    own = entry.name.replace(origin.algorithm, name, 1)
    return _named(dataclasses.replace(entry, search=search), own)


def _named(entry: Entry, name: str | None) -> Entry:
    if name is None:
        return entry
    runs = {id(run): dataclasses.replace(run, algorithm=name) for run in entry.runs}
    repeats = [
        Repeat(
            [runs[id(run)] for run in repeat.tuning],
            runs.get(id(repeat.selected)),
            [runs[id(run)] for run in repeat.retests],
            repeat.num_lost,
        )
        for repeat in entry.repeats
    ]
    search = dataclasses.replace(entry.search, algorithm=name)
    return dataclasses.replace(entry, search=search, repeats=repeats)
