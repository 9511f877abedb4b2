"""The methods paragraph: the protocol of a study, with its numbers, as a paper would give it."""

import collections
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from benchharness.analysis.report.page import POWER_LAW
from benchharness.analysis.report.sentences import tuning_sentences
from benchharness.analysis.report.sentences.hparam_sentences import about_hparams
from benchharness.analysis.statistics.inference import ALPHA, MIN_REPEATS
from benchharness.analysis.statistics.scaling.study_speedups import Scaling
from benchharness.analysis.statistics.verdicts import Comparison
from benchharness.plan.manifest import NEIGHBOURS
from benchharness.results.formatting import counted, format_value, join_with_and
from benchharness.results.ledger import Ledger, steps_trained
from benchharness.results.records import read_placement
from benchharness.results.study_results import Results, Run, WorkloadResults

_SEARCHES = {
    "halton": "quasi-random (Halton) search",
    "adaptive": "Bayesian optimization with a Gaussian process",
}


def unit_of_noise(results: Results) -> str:
    """`3 repeats` or `10 seeds`"""
    seeds = results.manifest.retest_seeds
    if len(seeds) >= MIN_REPEATS:
        return counted(len(seeds), "repeat")
    return counted(sum(map(len, seeds)), "seed")


def methods(results: Results, ledger: Ledger, scalings: Sequence[Scaling]) -> str:
    families = collections.defaultdict(list)
    for workload in results.workloads:
        families[workload.family].append(workload)
    names = join_with_and(results.manifest.algorithms)
    return " ".join(
        [
            f"We compared {names} on {counted(len(families), 'workload')}.",
            *(text for name, family in families.items() for text in _workload(name, family)),
            *_tuning(results, ledger),
            *about_hparams(results),
            *_tests(results),
            *_speedups(scalings, bool(results.manifest.precision)),
            *_follow_ups(results),
            *_environment(results),
        ]
    )


def caveats(results: Results, comparisons: Sequence[Comparison]) -> list[str]:
    withheld = dict.fromkeys((row.workload, row.withheld) for row in comparisons if row.withheld)
    return [
        *results.manifest.setup_warnings,
        *(f"A verdict on {name} is withheld, because {reason}." for name, reason in withheld),
    ]


def _listed(values: Iterable[Any]) -> str:
    distinct = dict.fromkeys(value for value in values if value is not None)
    return join_with_and([f"{v:,}" if isinstance(v, int) else format_value(v) for v in distinct])


def _workload(name: str, family: Sequence[WorkloadResults]) -> Iterator[str]:
    runs = [run for each in family if not each.plan.is_baseline_only for run in each.runs]
    plans, target = [each.plan for each in family], family[0].plan.target
    model, data = (_listed(r.record.hparams.get(key) for r in runs) for key in ("model", "dataset"))
    what = f"the model {model} on the dataset {data}" if model and data else "its model"
    steps = _listed(run.point.num_train_steps for run in runs)
    sizes = _listed(sorted(run.point.examples_per_step for run in runs))
    text = f"The workload {name} trains {what} for {steps} steps of {sizes} examples"
    if tokens := _listed(plan.size.tokens_per_example or None for plan in plans):
        text += f" of {tokens} tokens"
    if data := _listed(p.cell.data or None for p in plans if p.cell and not p.is_baseline_only):
        text += f" ({data})"
    commands = (run.record.metadata.get("run_options", {}).get("command") for run in runs)
    if command := next(filter(None, commands), None):
        text = f"The workload {name} runs `{shlex.join(map(str, command))}` for {steps} steps"
    if extra := _listed(p.cell.budget for p in plans if p.cell and p.is_baseline_only):
        text += f", and the baseline also for {extra} steps"
    if limit := _listed(plan.max_train_secs for plan in plans):
        text += f", or at most {limit} seconds"
    yield f"{text}."
    scales: dict[tuple[str, str], list[Run]] = collections.defaultdict(list)
    for each in family:
        if (cell := each.plan.cell) and cell.scale:
            settings = [f"{key} = {format_value(value)}" for key, value in cell.hparams.items()]
            scales[cell.scale, ", ".join(settings)] += each.runs
    described = [
        f"{scale} ({'; '.join(filter(None, [settings, _size(own)])) or 'as given'})"
        for (scale, settings), own in scales.items()
    ]
    if described:
        yield f"Its scales are {join_with_and(described)}."
    elif size := _size(runs):
        yield f"The model has {size}."
    if variations := [plan.variation for plan in plans if plan.variation]:
        values = _listed(str(variation.value) for variation in variations)
        yield f"It was tuned anew at {variations[0].key} = {values}."
    yield _measures(family)
    margin = "a tenth of the standard deviation over seeds"
    margin = margin if target.margin is None else f"{target.margin:g}"
    yield f"A winner must lead by more than {margin}."
    if tuned_at := _listed(plan.tuned_at for plan in plans):
        yield (
            f"Each budget was tuned at {tuned_at} only. At the other scales, every algorithm tried "
            f"its selected point at {_listed(sorted(NEIGHBOURS))} times the learning rate, and "
            "kept the best."
        )


def _measures(family: Sequence[WorkloadResults]) -> str:
    """What selected the points, and on which split the verdict rests."""
    target, metric = family[0].plan.target, family[0].metric
    goal, result = f"the final {target.metric}", f"the final {metric}"
    if target.objective != "final":
        unit, metric = "steps" if target.objective == "steps" else "seconds", target.metric
        goal = result = f"the {unit} to a {metric} of {target.value:g}"
    split = metric.partition("/")[0]
    where = f", on the {split} split" if split in ("train", "valid", "test") else ""
    verdict = f"The verdict rests on {result}{where}"
    if not any(entry.is_tuned for workload in family for entry in workload.entries):
        return f"{verdict}."
    if goal == result:
        return f"{verdict}, which also selected the hparams."
    return f"Points were selected by {goal}. {verdict}, which played no part in tuning."


def _size(runs: Sequence[Run]) -> str:
    sizes = sorted({run.record.metadata.get("num_params", 0) for run in runs} - {0})
    ends = " to ".join(dict.fromkeys(f"{size:,}" for size in sizes[:1] + sizes[-1:]))
    return ends and f"{ends} parameters"


def _tuning(results: Results, ledger: Ledger) -> Iterator[str]:
    manifest = results.manifest
    yield from tuning_sentences.amounts(results)
    entries = [
        entry for own in tuning_sentences.searched_entries(results).values() for entry in own
    ]
    if any(entry.is_tuned and entry.search.space for entry in entries):
        pruning = ", with pruning" if manifest.prune else ""
        yield f"Ranges were searched by {_SEARCHES[manifest.search]}{pruning}."
        if manifest.selection == "model":
            yield (
                "The trials of a repeat shared one seed, and the point with the best posterior "
                "mean was selected."
            )
    if any(workload.cell and workload.cell.budget for workload in manifest.workloads):
        is_warm = any(workload.starts_from for workload in manifest.workloads)
        tuned = ", and was tuned by itself" if results.is_tuned and not is_warm else ""
        yield f"Each budget is a whole run with its own schedule{tuned}."
    if pilots := [run for workload in results.pilots for run in workload.runs]:
        yield (
            f"To place its budgets around the crossing, {manifest.baseline} first ran its selected "
            f"points at other budgets, in {counted(len(pilots), 'trial')} "
            f"({sum(map(steps_trained, pilots)):,} steps)."
        )
    if manifest.precision:
        yield (
            f"The number of repeats was chosen for a precision of {100 * manifest.precision:g}% "
            f"from the variance of the first {manifest.first_repeats}, by Stein's procedure."
        )
    if reused := sum(bool(read_placement(run.record.path).get("reused")) for run in results.runs):
        yield f"Of all trials, {reused:,} came from earlier studies that had run the same ones."
    yield from tuning_sentences.raised(results)
    count, repeats = len(manifest.retest_seeds[0]), len(manifest.retest_seeds)
    if results.is_tuned:
        seeds = counted(count, "other seed")
        yield f"The selected point was trained again on {seeds}, the same for all algorithms."
        if repeats > 1:
            yield f"Tuning and retest were done {repeats} times independently."
    else:
        yield f"Results are from {counted(count * repeats, 'seed')}, the same for all algorithms."
    if results.is_tuned or any(spending.dropped_trials for spending in ledger.values()):
        yield _spent(ledger)
    if manifest.exploratory:
        yield "The study was changed after results had been seen, so it is exploratory."
    if manifest.confirmations:
        yield f"The study was redrawn on new seeds {counted(manifest.confirmations, 'time')}."


def _spent(ledger: Ledger) -> str:
    spent = collections.defaultdict(list)
    for (_, name), spending in ledger.items():
        spent[name].append(spending)
    each = [
        f"{counted(sum(s.trials for s in own), 'trial')} "
        f"({sum(s.steps for s in own):,} steps) for {name}"
        for name, own in spent.items()
    ]
    return f"In all, with any earlier versions of the study, tuning took {join_with_and(each)}."


def _tests(results: Results) -> Iterator[str]:
    yield (
        f"Intervals are {1 - ALPHA:.0%} t-intervals over {unit_of_noise(results)}. Pairs were "
        f"compared by two-sided paired t-tests at {ALPHA:.0%} with Holm's correction within each "
        "workload."
    )
    entries = [entry for workload in results.workloads for entry in workload.entries]
    yield from filter(None, [tuning_sentences.limit_of_scope(entries)])
    retests = [run for entry in entries for run in entry.retests]
    diverged = sum(run.status == "diverged" for run in retests)
    yield f"Of {counted(len(retests), 'retest run')}, {diverged or 'none'} diverged."
    if failed := sum(entry.failed_searches for entry in entries):
        yield f"In {failed} of the searches, every trial diverged."
    if diverged or failed:
        yield (
            "A divergence counts as the worst result in a test, and doubles the p-value of final "
            "values. Means leave it out."
        )


def _speedups(scalings: Sequence[Scaling], has_precision: bool) -> Iterator[str]:
    if not scalings:
        return
    yield (
        f"The speed-up is the amount of data that {scalings[0].baseline} needs to reach an "
        "algorithm's final result, divided by the amount that the algorithm used."
    )
    bracketed = [scaling.scales[0].baseline.is_bracketed for scaling in scalings]
    if not all(bracketed):
        yield (
            f"It is read from a least-squares fit of {POWER_LAW} to the baseline's results, or, "
            "with fewer than four budgets or a significant lack of fit, from a monotone "
            "interpolation in log D."
        )
    if any(bracketed):
        yield (
            "Where the baseline's budgets were placed around the crossing, it is read from a "
            "least-squares fit of the log loss against log D, at the three nearest."
        )
    yield "Its interval is Fieller's, and includes the noise of both sides."
    if any(bracketed) or has_precision:
        yield "Each algorithm's variance was pooled over its own budgets, in log loss."
    if any(len(scaling.scales) > 1 for scaling in scalings):
        yield "The trend is a t-test of the slope of the log speed-up across scales."


def _follow_ups(results: Results) -> Iterator[str]:
    origins = [e.search.origin for w in results.workloads for e in w.follow_ups]
    kinds = collections.Counter(origin.kind for origin in origins if origin)
    if count := kinds["ablation"]:
        yield (
            "Each ablation was tuned and retested like its parent, and compared with it by the "
            f"same test, with Holm's correction for {counted(count, 'ablation')}."
        )
    if kinds["sensitivity"]:
        yield (
            "For sensitivity, each repeat's selected point was retested with one hparam multiplied "
            "by 1/4, 1/2, 2 and 4."
        )
    if kinds["tuning_curve"]:
        yield "We also retested what each search would have selected after fewer trials."


def _environment(results: Results) -> Iterator[str]:
    metadata = [run.record.metadata for run in results.runs]
    devices = [each["devices"] for each in metadata if "devices" in each]
    hardware = _listed(f"{d.get('count')} x {d.get('processor') or d.get('kind')}" for d in devices)
    versions = [each["versions"] for each in metadata if "versions" in each]
    ours, jax = (_listed(each.get(name) for each in versions) for name in ("benchharness", "jax"))
    if hardware and ours:
        yield f"Trials ran on {hardware}, with benchharness {ours} and JAX {jax}."
