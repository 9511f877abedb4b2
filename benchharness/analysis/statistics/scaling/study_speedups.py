"""A study's speed-ups: its retests, arranged by workload, scale and budget."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from benchharness.analysis.statistics import inference
from benchharness.analysis.statistics.scaling.noise import PooledNoise, sample_of
from benchharness.analysis.statistics.scaling.speedup import Baseline, Losses, Speedup
from benchharness.analysis.statistics.scaling.trend import Trend, trend_of
from benchharness.analysis.statistics.withholding import (
    why_hardware_differs,
    why_incomparable,
    why_unjudged,
)
from benchharness.plan.manifest import Cell, Manifest, Variation
from benchharness.results.formatting import join_some
from benchharness.results.study_results import Entry, Results, Run, WorkloadResults

_Found = dict[tuple[str, str], Losses | None]
"""By the names of the cell and the algorithm."""


@dataclasses.dataclass(frozen=True)
class CellResult:
    """One algorithm at one scale and budget."""

    cell: Cell
    entry: Entry
    losses: Losses | None
    speedup: Speedup
    speedup_by_time: float
    withheld: str

    @property
    def algorithm(self) -> str:
        return self.entry.name

    @property
    def budget(self) -> int:
        return self.cell.budget or 0


@dataclasses.dataclass(frozen=True)
class Scale:
    name: str
    num_params: int | None
    baseline: Baseline
    measurements: list[CellResult]
    tokens_per_example: int = 0

    @property
    def unit(self) -> str:
        """Of its data."""
        return "tokens" if self.tokens_per_example else "examples"

    def at(self, algorithm: str, length: str) -> CellResult:
        own = (each for each in self.measurements if each.algorithm == algorithm)
        return next(each for each in own if each.cell.length == length)


@dataclasses.dataclass(frozen=True)
class Scaling:
    """One workload of the study file, at all its scales and budgets."""

    name: str
    metric: str
    sign: int
    baseline: str
    algorithms: list[str]
    budgets: dict[int, str]
    """Those of every algorithm: the steps at the file's first scale, and the `length`."""
    scales: list[Scale]
    """From small to large."""
    variation: Variation | None = None

    @property
    def longest(self) -> str:
        return self.budgets[max(self.budgets)]

    @property
    def rivals(self) -> list[str]:
        return [name for name in self.algorithms if name != self.baseline]

    @property
    def measurements(self) -> list[CellResult]:
        return [measurement for scale in self.scales for measurement in scale.measurements]

    @property
    def sizes(self) -> list[int]:
        """The scales' parameter counts, or empty if those do not tell them apart."""
        sizes = [scale.num_params for scale in self.scales if scale.num_params]
        return sizes if len(set(sizes)) == len(self.scales) else []

    def scale_named(self, name: str) -> Scale:
        return next(scale for scale in self.scales if scale.name == name)

    def entries_of(self, algorithm: str) -> list[Entry]:
        """All that its speed-ups rest on: its own, and the baseline's."""
        return [m.entry for m in self.measurements if m.algorithm in (algorithm, self.baseline)]

    def trends(self) -> dict[str, Trend]:
        """By rival, with p-values corrected for their number. Empty with one scale."""
        if len(self.scales) < 2:
            return {}
        positions = [math.log(size) for size in self.sizes] or range(len(self.scales))
        found = [
            trend_of(
                positions,
                {
                    b: [s.at(name, own).speedup for s in self.scales]
                    for b, own in self.budgets.items()
                },
            )
            for name in self.rivals
        ]
        adjusted = inference.holm([trend.p_value for trend in found])
        return {
            name: dataclasses.replace(trend, p_value=p)
            for name, trend, p in zip(self.rivals, found, adjusted, strict=True)
        }


def scalings_of(results: Results) -> list[Scaling]:
    if (baseline := results.manifest.baseline) is None:
        return []
    grids: dict[str, dict[str, list[tuple[Cell, WorkloadResults]]]] = collections.defaultdict(dict)
    for workload in results.workloads:
        if (cell := workload.plan.cell) and cell.budget:
            grids[cell.workload].setdefault(cell.scale, []).append((cell, workload))
    found = []
    for name, grid in grids.items():
        first = next(iter(grid.values()))
        if len(first) < 2 and not first[0][0].has_automatic_budgets:
            continue
        scales = [_scale(scale, cells, results.manifest) for scale, cells in grid.items()]
        if all(scale.num_params for scale in scales):
            scales.sort(key=lambda scale: scale.num_params or 0)
        budgets = {cell.budget or 0: cell.length for cell, _ in first if not cell.is_baseline_only}
        metric, sign = first[0][1].metric, first[0][1].plan.target.sign
        algorithms, variation = results.manifest.algorithms, first[0][1].plan.variation
        found.append(Scaling(name, metric, sign, baseline, algorithms, budgets, scales, variation))
    return found


def _scale(name: str, cells: Sequence[tuple[Cell, WorkloadResults]], manifest: Manifest) -> Scale:
    baseline, is_bracketed = manifest.baseline, cells[0][0].has_automatic_budgets
    own = [next(e for e in workload.entries if e.name == baseline) for _, workload in cells]
    found = {(w.plan.name, e.name): _losses(w, e) for _, w in cells for e in w.entries}
    if is_bracketed or manifest.precision:
        found = _with_pooled_noise(found, manifest.first_repeats)
    points = [found[workload.plan.name, baseline or ""] for _, workload in cells]
    # A curve through only some of the budgets could be a weaker baseline.
    gaps = [_why_none(entry) for entry, point in zip(own, points, strict=True) if not point]
    curve = Baseline([] if gaps else [point for point in points if point], is_bracketed)
    fault = "" if curve.curves else f"more data did not improve {baseline}"
    if len(cells) == 1:
        fault = f"{baseline} has run at one budget only"
    measurements = []
    for (cell, workload), reference in zip(cells, own, strict=True):
        for entry in workload.entries:
            losses = found[workload.plan.name, entry.name]
            withheld = gaps[0] if gaps else why_incomparable(workload, [entry, *own]) or fault
            # Any finite loss in a diverged run's place would flatter the speed-up.
            if not losses or (entry is not reference and entry.num_diverged):
                withheld = _why_none(entry)
            speedup, by_time = Speedup(), math.nan
            if losses and not withheld:
                speedup = curve.speedup_of(losses)
                by_time = speedup.value * (
                    _ratio_of_times(own, entry, 0.25)
                    if is_bracketed
                    else _ratio_of_times([reference], entry, 0.5)
                )
            measurements.append(CellResult(cell, entry, losses, speedup, by_time, withheld))
    sizes = (run.record.metadata.get("num_params") for entry in own for run in entry.runs)
    tokens = cells[0][1].plan.size.tokens_per_example
    return Scale(name, next(filter(None, sizes), None), curve, measurements, tokens)


def _with_pooled_noise(found: _Found, first_repeats: int | None) -> _Found:
    pools = {
        algorithm: PooledNoise.of(
            [own.sample for (_, name), own in found.items() if own and name == algorithm],
            first_repeats,
        )
        for _, algorithm in found
    }
    return {k: own and dataclasses.replace(own, noise=pools[k[1]]) for k, own in found.items()}


def _why_none(entry: Entry) -> str:
    if reason := why_unjudged(entry):
        return reason
    if entry.failed_searches:
        return f"a search for {entry.name} diverged in every trial"
    return f"retest runs of {entry.name} diverged"


def _done(entry: Entry) -> list[Run]:
    return [run for run in entry.retests if run.status == "done"]


def _examples(run: Run) -> int:
    return run.point.num_train_steps * run.point.examples_per_step


def _losses(workload: WorkloadResults, entry: Entry) -> Losses | None:
    """A diverged run counts as the worst of the others, so that every repeat keeps its seeds."""
    if why_unjudged(entry) or entry.failed_searches or not _done(entry):
        return None
    sign = workload.plan.target.sign
    known = {run.seed: sign * run.final(workload.metric) for run in _done(entry)}
    worst = max(known.values())
    finals = [{run.seed: known.get(run.seed, worst) for run in r.retests} for r in entry.repeats]
    return Losses(statistics.fmean(map(_examples, _done(entry))), sample_of(finals))


def _ratio_of_times(baseline: Sequence[Entry], rival: Entry, quantile: float) -> float:
    """Of their seconds per example."""
    runs = [run for entry in baseline for run in _done(entry)], _done(rival)
    if why_hardware_differs([*runs[0], *runs[1]]):
        return math.nan
    speeds = ([run.record.last("train_time") / _examples(run) for run in own] for own in runs)
    theirs, own = (float(np.quantile(each, quantile)) or math.nan for each in speeds)
    return theirs / own


def warnings_about_speedups(scaling: Scaling) -> Iterator[str]:
    name, baseline = scaling.name, scaling.baseline
    of_rivals = [m for m in scaling.measurements if m.algorithm != baseline] or scaling.measurements
    if reasons := list(dict.fromkeys(m.withheld for m in of_rivals if m.withheld)):
        yield f"{name}: some speed-ups are missing, because {join_some(reasons)}."
    listed = [m for m in scaling.measurements if not m.cell.has_automatic_budgets]
    outside = [m.speedup for m in listed if m.speedup.extrapolated]
    for which, count in (
        ("better than any of {}'s. Add larger", sum(s.value > 1 for s in outside)),
        ("worse than any of {}'s. Add smaller", sum(s.value <= 1 for s in outside)),
    ):
        if count:
            yield (
                f"{name}: {count} of the speed-ups are extrapolated, from results "
                f"{which.format(baseline)} baseline_budgets."
            )
    if smaller := _with_smaller_batches(scaling):
        yield (
            f"{name}: {baseline} used larger batches than {join_some(smaller)}. Larger batches "
            "usually need more data, so the speed-ups may come from the batch size."
        )
    for scale in scaling.scales:
        place = f"{name} ({scale.name})" if scale.name else name
        if scale.baseline.curves and not scale.baseline.always_improves:
            yield (
                f"{place}: {baseline} does not improve with every budget. If it overfits or is "
                "undertuned there, the speed-ups are too high."
            )
        if any(m.entry.num_diverged and not m.withheld for m in scale.measurements):
            yield (
                f"{place}: retest runs of {baseline} diverged. Each counts only as the worst of "
                "its budget's other runs, so the speed-ups may be too low."
            )
        counts = {len(point.sample) for point in scale.baseline.points}
        if counts == {1}:
            yield f"{place}: an interval for the speed-up needs num_seeds of 2 or more."


def _with_smaller_batches(scaling: Scaling) -> list[str]:
    """Rivals with fewer examples a step than the baseline has at some budget of the same scale.

    Budgets count steps, so a search over the batch size favours the largest.
    """
    found: set[str] = set()
    for scale in scaling.scales:
        sizes = [(m.algorithm, m.losses.data / m.budget) for m in scale.measurements if m.losses]
        largest = max((size for name, size in sizes if name == scaling.baseline), default=0)
        found |= {name for name, size in sizes if size < largest}
    return [name for name in scaling.rivals if name in found]
