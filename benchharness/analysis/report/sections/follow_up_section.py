"""What a study's page says of its follow-ups. Each kind has a sentence, a plot and a table."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchharness.analysis.report.labels import hparam_label
from benchharness.analysis.report.page import PageTable, Plot, Section
from benchharness.analysis.report.plots import follow_up_plots, study_plots
from benchharness.analysis.report.plots.follow_up_plots import FACTOR_NAMES, Lines
from benchharness.analysis.report.sentences.tuning_sentences import limit_of_scope
from benchharness.analysis.statistics import follow_ups
from benchharness.analysis.statistics.follow_ups import Ablation, Estimate
from benchharness.analysis.statistics.pairing import objective_sign
from benchharness.analysis.statistics.verdicts import Comparison, measure_of
from benchharness.plan.manifest import UNDECIDED
from benchharness.results.formatting import (
    NO_VALUE,
    format_interval,
    format_value,
    join_some,
    join_with_and,
)
from benchharness.results.study_results import Results, WorkloadResults

_DIVERGED = "A cross on the top edge means that some runs diverged, which the mean leaves out."
_MISSED = (
    "A cross on the top edge means that some runs missed the target. Each counts as its whole "
    "length, so the true mean is higher."
)


@dataclasses.dataclass
class FollowUps:
    results: Results

    def __post_init__(self) -> None:
        self.sections: list[Section] = []
        self._rows: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
        ablations = follow_ups.ablations_of(self.results)
        for workload in self.results.workloads:
            self._add_ablations(
                workload, [a for a in ablations if a.row.workload == workload.plan.name]
            )
            self._add_sensitivity(workload)
            self._add_tuning_curve(workload)

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {name: pd.DataFrame(rows) for name, rows in self._rows.items()}

    def _add_ablations(self, workload: WorkloadResults, found: Sequence[Ablation]) -> None:
        if not found:
            return
        for origin, row, *_ in found:
            self._rows["ablations"].append(
                {"algorithm": origin.algorithm, "ablation": origin.label}
                | {key: getattr(row, key) for key in ("difference", "ci_low", "ci_high")}
                | {"verdict": origin.label if row.verdict == row.algorithm_a else row.verdict}
                | {key: getattr(row, key) for key in ("p_value", "equivalent", "fragile")}
                | {key: getattr(row, key) for key in ("workload", "measure", "scope", "withheld")}
                | {"why_fragile": row.why_fragile}
            )
        measure, limit = study_plots.measure_label(workload), limit_of_scope(workload.entries)
        caption = (
            f"The change in the {measure} from each ablation, with its 95% interval. Each variant "
            "was tuned like its parent."
        )
        rows = [
            {
                "Algorithm": origin.algorithm,
                "Ablation": origin.label,
                "Change": format_interval(row.difference, row.ci_low, row.ci_high),
                "p": format_value(row.p_value),
                "The variant is": f"withheld: {row.withheld}" if row.withheld else _outcome(row),
            }
            for origin, row, *_ in found
        ]
        about = (
            " The p-values are corrected for all the study's ablations, and the intervals are not."
        )
        blocks: list[Plot | PageTable] = [PageTable("Each ablation", caption + about, rows, limit)]
        if drawn := [each for each in found if math.isfinite(each.row.difference)]:
            caption += " A filled dot is a difference, after allowing for the number of ablations."
            draw = partial(follow_up_plots.ablations, workload=workload, found=drawn)
            blocks.insert(
                0,
                Plot(
                    f"{workload.plan.folder}-ablations", "Which part matters", caption, draw, limit
                ),
            )
        finding = " ".join(_about_ablations(found, measure))
        self.sections.append(Section(f"Ablations on {workload.plan.name}", blocks, finding))

    def _add_sensitivity(self, workload: WorkloadResults) -> None:
        by_hparam: dict[str, dict[str, dict[float, Estimate]]] = {}
        keys: dict[str, str] = {}  # Algorithms may have different keys for the learning rate.
        for origin, entry in follow_ups.of_kind(workload, "sensitivity"):
            estimate = follow_ups.estimate_of(workload, entry)
            lines = by_hparam.setdefault(
                keys.setdefault(hparam_label(origin.label), origin.label), {}
            )
            lines.setdefault(origin.algorithm, {})[origin.amount] = estimate
            about = {"algorithm": origin.algorithm, "hparam": origin.label, "factor": origin.amount}
            self._rows["sensitivity"].append(_row(about, estimate, workload))
        if not by_hparam:
            return
        rows = [
            {"Hparam": hparam_label(key), "Algorithm": name}
            | {FACTOR_NAMES.get(f, f"{f:g}"): _cell(estimate) for f, estimate in line.items()}
            for key, lines in by_hparam.items()
            for name, line in lines.items()
        ]
        caption = (
            f"The mean {study_plots.measure_label(workload)}, with its 95% interval, when one "
            "hparam of each algorithm's own selected point is multiplied by a factor."
        )
        draw = partial(follow_up_plots.sensitivity, by_hparam=by_hparam)
        finding = " ".join(_about_sensitivity(k, own, workload) for k, own in by_hparam.items())
        self._add(
            workload, "Sensitivity", "How much a wrong value costs", caption, draw, rows, finding
        )

    def _add_tuning_curve(self, workload: WorkloadResults) -> None:
        lines: dict[str, dict[float, Estimate]] = {}
        for origin, entry in follow_ups.of_kind(workload, "tuning_curve"):
            estimate = follow_ups.estimate_of(workload, entry)
            lines.setdefault(origin.algorithm, {})[origin.amount] = estimate
            about = {"algorithm": origin.algorithm, "num_trials": int(origin.amount)}
            self._rows["tuning_curve"].append(_row(about, estimate, workload))
        if not lines:
            return
        counts = sorted({count for line in lines.values() for count in line})
        rows = [
            {"Algorithm": name}
            | {f"{n:,.0f} trials": _cell(line.get(n, Estimate())) for n in counts}
            for name, line in lines.items()
        ]
        caption = (
            f"The mean {study_plots.measure_label(workload)}, with its 95% interval, of the point "
            "that each search would have selected after so many trials, on new seeds."
        )
        baseline = self.results.manifest.baseline
        reference = baseline if baseline in lines else next(iter(lines))
        tested = follow_ups.with_less_tuning(workload, reference)
        finding = " ".join(_about_tuning(tested)) or _about_gains(lines, workload)
        draw = partial(follow_up_plots.tuning_curve, lines=lines)
        self._add(workload, "Tuning curve", "With less tuning", caption, draw, rows, finding)

    def _add(
        self,
        workload: WorkloadResults,
        kind: str,
        title: str,
        caption: str,
        draw: partial[None],
        rows: list[dict[str, str]],
        finding: str,
    ) -> None:
        manifest = self.results.manifest
        leading = {*manifest.candidates, manifest.baseline or ""}
        names = study_plots.names_of(study_plots.first_few(workload, leading))
        own = follow_ups.of_kind(workload, kind.lower().replace(" ", "_"))
        estimates = (follow_ups.estimate_of(workload, entry) for _, entry in own)
        limit, stem = limit_of_scope(workload.entries), kind.lower().replace(" ", "-")
        about = caption
        if any(each.num_diverged or each.num_missed for each in estimates):
            about += f" {_DIVERGED if workload.plan.target.objective == 'final' else _MISSED}"
        if len(names) < len(workload.entries):
            about += f" Only {len(names)} of the algorithms are drawn."
        draw = partial(draw, workload=workload, names=names)
        plot = Plot(f"{workload.plan.folder}-{stem}", title, about, draw, limit)
        blocks: list[Plot | PageTable] = [
            plot,
            PageTable("The means", "With their 95% intervals.", rows, limit),
        ]
        self.sections.append(Section(f"{kind} on {workload.plan.name}", blocks, finding))


def _row(about: dict[str, Any], estimate: Estimate, workload: WorkloadResults) -> dict[str, Any]:
    return (
        about | vars(estimate) | {"workload": workload.plan.name, "measure": measure_of(workload)}
    )


def _cell(estimate: Estimate) -> str:
    if math.isnan(estimate.mean):
        return "diverged" if estimate.num_diverged else estimate.withheld or NO_VALUE
    counts = {"diverged": estimate.num_diverged, "missed the target": estimate.num_missed}
    text = format_interval(estimate.mean, estimate.ci_low, estimate.ci_high)
    return ", ".join([text, *(f"{count} {what}" for what, count in counts.items() if count)])


def _outcome(row: Comparison) -> str:
    if row.verdict == UNDECIDED:
        return "equivalent" if row.equivalent else "not told apart"
    return ("better" if row.verdict == row.algorithm_a else "worse") + " (fragile)" * row.fragile


def _about_ablations(found: Sequence[Ablation], measure: str) -> Iterator[str]:
    for origin, row, is_idle, num_failed in found:
        subject = f"With {origin.label}, {origin.algorithm}"
        if row.withheld:
            yield f"{subject} has no verdict, because {row.withheld}."
        elif is_idle:
            yield f"{subject} ends exactly as before on every seed, so the change may be unused."
        elif math.isnan(row.difference):
            yield f"{subject} is {_outcome(row)}: one of the two always diverged."
        else:
            outcome = _outcome(row).replace("not told apart", "not shown to differ")
            change = format_interval(row.difference, row.ci_low, row.ci_high)
            yield f"{subject} is {outcome}: its {measure} changes by {change}."
            if num_failed:
                what = "diverged" if math.isnan(row.budget) else "missed the target"
                yield f"That size is only nominal, since {num_failed} of the runs {what}."
        if row.fragile:
            yield f"More tuning might overturn that: {row.why_fragile}."


def _about_sensitivity(key: str, lines: Lines, workload: WorkloadResults) -> str:
    def cost(line: Any, factors: tuple[float, float]) -> str:
        near = [line[factor] for factor in factors]
        if any(each.num_diverged > line[1].num_diverged for each in near):
            return "a divergence"
        if any(each.num_missed > line[1].num_missed for each in near):
            return "a missed target"
        lower, higher = (objective_sign(workload) * (each.mean - line[1].mean) for each in near)
        if line[1].num_missed or (math.isnan(lower) and math.isnan(higher)):
            return "an unknown amount"
        side = " (if lower)" * math.isnan(higher) + " (if higher)" * math.isnan(lower)
        return format_value(float(np.nanmax([lower, higher, 0]))) + side

    near, far = (
        join_some([f"{cost(line, factors)} for {name}" for name, line in lines.items()], 6)
        for factors in ((0.5, 2), (0.25, 4))
    )
    return (
        f"Missing the selected {hparam_label(key)} by a factor of 2 costs up to {near}, in "
        f"{study_plots.measure_label(workload)}. By a factor of 4, it costs up to {far}."
    )


def _about_tuning(tested: Sequence[tuple[int, Comparison]]) -> Iterator[str]:
    by_rival: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
    for count, row in tested:
        verbs = {row.algorithm_a: "beats", row.algorithm_b: "loses to"}
        verb = verbs.get(row.verdict, "cannot be told apart from")
        verb = "has no verdict against" if row.withheld else verb
        by_rival[row.algorithm_a].setdefault(f"{verb} {row.algorithm_b}", []).append(f"{count:,}")
    for rival, counts in by_rival.items():
        clauses = (f"{what} after {join_with_and(own)} trials" for what, own in counts.items())
        yield f"{rival} {', and '.join(clauses)}."


def _about_gains(lines: Lines, workload: WorkloadResults) -> str:
    """For where no two algorithms had as many trials."""
    sign, each = objective_sign(workload), []
    for name, line in ((name, line) for name, line in lines.items() if len(line) > 1):
        gain = sign * (line[min(line)].mean - line[max(line)].mean)
        each.append(
            f"from {min(line):,.0f} to {max(line):,.0f} trials, {name} gains {format_value(gain)}"
        )
    return f"Going {join_some(each)}." if each else "The searches are too short for a curve."
