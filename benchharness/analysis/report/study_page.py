"""The report of a study: verdicts first, then the evidence for each workload."""

import collections
import math
from functools import partial
from typing import Any

import pandas as pd

from benchharness.analysis.formatting import NO_VALUE, format_interval, format_value
from benchharness.analysis.report import charts, csv_tables, study_plots
from benchharness.analysis.report.page import Page, PageTable, Plot, Section
from benchharness.analysis.report.verdict_sentences import describe_verdicts, measure_in_words
from benchharness.analysis.results.manifest import Manifest, folder_name
from benchharness.analysis.results.study_results import Results, WorkloadResults
from benchharness.analysis.statistics import scoring
from benchharness.analysis.statistics.fairness import warnings_about
from benchharness.analysis.statistics.inference import MIN_REPEATS
from benchharness.analysis.statistics.verdicts import Comparison, compare

_WEAKER_CLAIM = (
    "These verdicts hold for the selected configurations, and one algorithm may just have been "
    f"luckier in its search. To judge the algorithms themselves, set num_studies to {MIN_REPEATS} "
    "or more."
)


def study_page(results: Results) -> Page:
    manifest = results.manifest
    verdicts, sections, summaries, summary_rows, comparisons = {}, [], [], [], []
    for workload in results.workloads:
        pairs = compare(workload, manifest.candidates)
        rows = [csv_tables.summary_row(workload, entry) for entry in workload.entries]
        verdicts[workload.plan.name] = describe_verdicts(workload, pairs, manifest.candidates)
        summaries.append(_summary(workload, rows))
        sections.append(Section(workload.plan.name, _evidence(workload, pairs, summaries[-1])))
        summary_rows += rows
        comparisons += pairs
    files = {
        "summary": pd.DataFrame(summary_rows),
        "comparisons": csv_tables.comparisons_table(comparisons),
        "trials": csv_tables.trials_table(results),
    }
    if (scores := csv_tables.scores_table(results)) is not None:
        files["scores"] = scores
        sections.append(_scores(results, scores))
    is_weak = len(manifest.retest_seeds) < MIN_REPEATS and any(row.test for row in comparisons)
    return Page(
        title=f"Study: {manifest.name}",
        introduction=_protocol(manifest),
        verdicts=verdicts,
        notes=[_WEAKER_CLAIM] if is_weak else [],
        warnings=warnings_about(results),
        sections=[*_variations(results), *sections],
        tables=files,
        summaries=summaries,
    )


def _protocol(manifest: Manifest) -> str:
    repeats = len(manifest.retest_seeds)
    repeated = f"All this was repeated independently, {repeats} times in all. "
    return (
        f"Each algorithm's hparams were tuned in up to {len(manifest.tuning_seeds[0])} trials. The "
        f"best point was then retested: trained again on {len(manifest.retest_seeds[0])} fresh "
        f"seeds, the same for every algorithm. {repeated if repeats > 1 else ''}"
        "Verdicts rest on the retest alone."
    )


def _evidence(
    workload: WorkloadResults, pairs: list[Comparison], summary: PageTable
) -> list[Plot | PageTable]:
    target, folder = workload.plan.target, workload.plan.folder
    drawn = {
        # Before the retest has results, draw the selected tuning trials.
        entry.name: [run for run in entry.retests if len(run.record.reports)] or entry.selected
        for entry in workload.entries
    }
    curves = {name: [run.record.reports for run in runs] for name, runs in drawn.items()}
    is_tuned = any(run.status == "done" for run in workload.runs)
    blocks: list[Plot | PageTable] = []
    if any(run.status == "done" for entry in workload.entries for run in entry.retests):
        caption = (
            "Left: each mark is one seed and the bar their median; a cross on the right edge "
            "missed the target, diverged or is far off the scale. Right: each pair's mean "
            "difference and its 95% interval, if on the scale. A filled dot has a winner, after "
            "allowing for the number of pairs."
        )
        draw = partial(study_plots.seeds_and_differences, workload=workload, comparisons=pairs)
        blocks.append(Plot(f"{folder}-seeds", "Every seed, and every pair", caption, draw))
    if any(curves.values()):
        caption = "The median of the selected points' runs, with a band over their middle half."
        if target.value is not None:
            caption += " The dotted line is the target."
        curve = partial(
            charts.learning_curves, curves=curves, metric=target.metric, target=target.value
        )
        blocks.append(Plot(f"{folder}-curves", "Learning curves", caption, curve))
    blocks += [summary, _comparisons(workload, pairs)] if pairs else [summary]
    if workload.searched_keys and is_tuned:
        blocks += [
            _selected(workload),
            Plot(
                f"{folder}-hparams",
                "What tuning tried",
                "Each mark is a tuning trial's final value. The selected ones are ringed, and "
                "crosses on the top edge diverged.",
                partial(study_plots.metric_against_hparams, workload=workload),
            ),
            Plot(
                f"{folder}-tuning",
                "What tuning buys",
                "The best result to expect from so many random tuning trials. A curve that "
                "flattens early belongs to an algorithm that is easy to tune.",
                partial(study_plots.expected_best, workload=workload),
            ),
        ]
    caption = "The largest eigenvalue of the Hessian, plain or preconditioned."
    records = {name: [run.record for run in runs] for name, runs in drawn.items()}
    return [*blocks, *charts.sharpness_plots(f"{folder}-sharpness", caption, records)]


def _summary(workload: WorkloadResults, rows: list[dict[str, Any]]) -> PageTable:
    def cells(row: dict[str, Any]) -> dict[str, str]:
        final = format_interval(row["mean"], row["ci_low"], row["ci_high"])
        if row["num_diverged"] and math.isfinite(row["mean"]):
            final += ", survivors only"
        to_target = {
            "Reached target": f"{row['num_hits']} of {row['num_runs']}",
            "Steps to target": format_value(row["steps_to_target"]).replace("inf", "missed"),
            "Seconds to target": format_value(row["time_to_target"]).replace("inf", "missed"),
        }
        return {
            "Algorithm": row["algorithm"],
            f"Final {workload.metric}": final,
            **({} if workload.plan.target.value is None else to_target),
            "Diverged": f"{row['num_diverged']} of {row['num_runs']}",
            "ms a step": format_value(1000 * row["seconds_per_step"]),
            "Optimizer state, kB": format_value(row["optimizer_state_bytes"] / 1000),
        }

    caption = "Final values are means with their 95% intervals. Steps and times are medians."
    return PageTable(f"Retest on {workload.plan.name}", caption, [cells(row) for row in rows])


def _comparisons(workload: WorkloadResults, pairs: list[Comparison]) -> PageTable:
    def cells(row: Comparison) -> dict[str, str]:
        difference = format_interval(row.difference, row.ci_low, row.ci_high)
        return {
            "A": row.algorithm_a,
            "B": row.algorithm_b,
            "A \N{MINUS SIGN} B": difference + (", survivors only" if row.test == "sign" else ""),
            "p": format_value(row.p_value) + (" (sign test)" if row.test == "sign" else ""),
            "Better": f"withheld: {row.withheld}" if row.withheld else row.verdict,
            "Detectable": format_value(row.detectable_difference),
        }

    caption = (
        f"Differences in {measure_in_words(workload)}, paired by seed, with 95% intervals. A "
        "winner needs p below 0.05; p is corrected for the number of pairs, and the intervals are "
        "not. Undecided does not mean equal: a true difference smaller than the detectable one is "
        "often missed."
    )
    if workload.plan.target.objective != "final":
        caption += " A run that missed the target counts as the budget that both shared."
    return PageTable("Comparisons", caption, [cells(row) for row in pairs])


def _selected(workload: WorkloadResults) -> PageTable:
    rows = [
        {"Algorithm": entry.name}
        | {
            key.replace(".", ".\N{ZERO WIDTH SPACE}"): ", ".join(
                format_value(run.point.hparams[key])
                for run in entry.selected
                if key in run.point.hparams
            )
            or NO_VALUE
            for key in workload.searched_keys
        }
        for entry in workload.entries
    ]
    caption = "The best tuning trial of each search, which is what the retest ran."
    return PageTable("Selected hparams", caption, rows)


def _scores(results: Results, scores: pd.DataFrame) -> Section:
    rows = [
        {"Algorithm": name, "Score": f"{score:.3f}", "Score from the retest": f"{retest:.3f}"}
        for name, score, retest in scores.itertuples(index=False)
    ]
    caption = (
        "1 is the fastest to the target on every workload; 0 is never within four times the "
        "fastest. It describes and does not test: the first rests on the luckiest tuning trial, "
        "the second on the retest's medians."
    )
    times = scoring.study_times(results, "tune")
    profiles = Plot(
        "profiles",
        "Performance profiles",
        "The score is the area under an algorithm's line, as a share of the whole.",
        partial(study_plots.performance_profiles, times=times),
    )
    return Section("Across workloads", [PageTable("AlgoPerf score", caption, rows), profiles])


def _variations(results: Results) -> list[Section]:
    families = collections.defaultdict(list)
    for workload in results.workloads:
        if variation := workload.plan.variation:
            families[variation.workload, variation.key].append(workload)
    caption = "Each value was tuned anew. Left: the retest's median. Right: the selected rate."
    sections = []
    for (name, key), family in families.items():
        draw = partial(study_plots.against_varied, family=family)
        plot = Plot(f"{folder_name(name)}-vary", "The best result and rate", caption, draw)
        sections.append(Section(f"{name} by {key}", [plot]))
    return sections
