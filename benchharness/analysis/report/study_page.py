"""The report of a study: verdicts first, then the evidence for each workload."""

import dataclasses
from functools import partial
from typing import Any

import pandas as pd

from benchharness.analysis.report import csv_tables
from benchharness.analysis.report.page import Page, PageTable, Plot, Section
from benchharness.analysis.report.plots import charts, study_plots, tuning_plots
from benchharness.analysis.report.sections import batch_size_section, page_tables, speedup_section
from benchharness.analysis.report.sections.follow_up_section import FollowUps
from benchharness.analysis.report.sections.paper_table import paper_table
from benchharness.analysis.report.sections.variations import variation_sections
from benchharness.analysis.report.sentences import protocol_sentences
from benchharness.analysis.report.sentences.methods import caveats, methods, unit_of_noise
from benchharness.analysis.report.sentences.tuning_sentences import limit_of_scope
from benchharness.analysis.report.sentences.verdict_sentences import describe_verdicts
from benchharness.analysis.statistics import ranking, scoring
from benchharness.analysis.statistics.fairness import warnings_about
from benchharness.analysis.statistics.groups import groups_of
from benchharness.analysis.statistics.inference import MIN_REPEATS
from benchharness.analysis.statistics.scaling.critical_batch import critical_batches
from benchharness.analysis.statistics.scaling.study_speedups import (
    scalings_of,
    warnings_about_speedups,
)
from benchharness.analysis.statistics.verdicts import Comparison, compare
from benchharness.plan.dimension import is_rate
from benchharness.plan.manifest import Manifest
from benchharness.results.ledger import Ledger, read_ledger
from benchharness.results.records import ENDED
from benchharness.results.study_results import Results, WorkloadResults

_MAX_PAIRS = 10
"""With more pairs than this, the page shows a ranking in their place."""
_MAX_HPARAM_PANELS = 9


def study_page(results: Results) -> Page:
    manifest, ledger = results.manifest, read_ledger(results)
    verdicts, summaries, comparisons = {}, [], []
    sections: list[Section] = []
    appendix: list[Section] = []
    summary_rows: list[dict[str, Any]] = []
    for workload in results.workloads:
        name, pairs = workload.plan.name, compare(workload, manifest.candidates)
        rows = {
            entry.name: csv_tables.summary_row(workload, entry, ledger[name, entry.name])
            for entry in workload.entries
        }
        if not workload.plan.is_baseline_only:
            verdicts[name] = describe_verdicts(workload, pairs, manifest.candidates)
        summary, section = _evidence(workload, manifest, ledger, pairs, rows)
        summaries.append(summary)
        (appendix if workload.plan.is_baseline_only else sections).append(section)
        summary_rows += rows.values()
        comparisons += pairs
    files = {
        "summary": pd.DataFrame(summary_rows),
        "comparisons": csv_tables.comparisons_table(comparisons),
        "trials": csv_tables.trials_table(results),
    }
    if (scores := csv_tables.scores_table(results)) is not None:
        files["scores"] = scores
        sections.append(_scores(results, scores))
    scalings, lead, warnings = scalings_of(results), [], warnings_about(results, ledger)
    headlines: dict[str, str] = {}
    files |= speedup_section.csv_tables(scalings)
    varied, unit = speedup_section.varied_families(scalings), unit_of_noise(results)
    for name, family in varied.items():
        headlines |= speedup_section.varied_headlines(name, family, manifest.candidates)
        lead.append(speedup_section.varied_section(name, family, manifest.candidates, unit))
    for scaling in scalings:
        if not any(scaling is each for family in varied.values() for each in family):
            headlines |= speedup_section.headlines(scaling, manifest.candidates)
        lead.append(speedup_section.section(scaling, manifest.candidates, unit))
        warnings += warnings_about_speedups(scaling)
    if batches := critical_batches(results):
        files["critical_batch_sizes"] = batch_size_section.csv_table(batches)
    for name, fits in batches.items():
        headlines[f"Critical batch size on {name}"] = batch_size_section.headline(fits)
        lead.append(batch_size_section.section(name, fits))
    follow_ups = FollowUps(results)
    searches = (search for workload in manifest.workloads for search in workload.all_searches)
    has_rounds_left = any(search.open_repeats for search in searches)
    statuses = {run.status for run in results.runs}
    return Page(
        title=f"Study: {manifest.title}",
        introduction=protocol_sentences.introduction(results, ledger),
        verdicts=verdicts,
        notes=protocol_sentences.notes(results, ledger, comparisons),
        warnings=warnings,
        sections=[*variation_sections(results), *sections],
        follow_ups=follow_ups.sections,
        appendix=appendix,
        is_running=bool(statuses - {*ENDED}) or (has_rounds_left and "crashed" not in statuses),
        tables=files | follow_ups.tables,
        summaries=summaries,
        headlines=headlines,
        lead=lead,
        methods=methods(results, ledger, scalings),
        caveats=caveats(results, comparisons),
        paper_table=paper_table(results, summary_rows, scalings),
    )


def _evidence(
    workload: WorkloadResults,
    manifest: Manifest,
    ledger: Ledger,
    pairs: list[Comparison],
    rows: dict[str, dict[str, Any]],
) -> tuple[PageTable, Section]:
    """The summary, and the workload's section, which includes it."""
    is_ranked = len(pairs) > _MAX_PAIRS or len(workload.entries) > charts.MAX_LINES
    if is_ranked:
        workload = dataclasses.replace(workload, entries=ranking.ranked(workload))
    names = study_plots.names_of(workload)
    drawn = study_plots.first_few(workload, manifest.candidates)
    groups = groups_of(names, pairs) if is_ranked else {}
    which = f" Only {len(drawn.entries)} leading algorithms are drawn."
    which = which if len(drawn.entries) < len(names) else ""
    summary = page_tables.summary(workload, [rows[name] for name in names])
    summary = page_tables.with_groups(summary, groups) if groups else summary
    blocks: list[Plot | PageTable] = []
    if any(run.status == "done" for entry in workload.entries for run in entry.retests):
        has_order = any(row.test for row in pairs)
        blocks.append(
            _ranking(workload, groups, drawn, has_order) if is_ranked else _seeds(workload, pairs)
        )
    curves, sharpness = _curves(drawn, which)
    blocks += [*curves, summary]
    listed = pairs
    if is_ranked and not manifest.candidates:
        own = (row for row in pairs if names[0] in (row.algorithm_a, row.algorithm_b))
        listed = [row.starting_with(names[0]) for row in own]
        listed.sort(key=lambda row: names.index(row.algorithm_b))
    if listed:
        blocks.append(page_tables.comparisons(workload, listed, len(pairs)))
    has_results = any(run.status == "done" for run in workload.runs)
    is_tuned = has_results and any(entry.is_tuned for entry in workload.entries)
    has_dropped = any(ledger[workload.plan.name, name].dropped_trials for name in names)
    if has_dropped or is_tuned:
        blocks.append(page_tables.tuning(workload, ledger))
    if is_tuned:
        blocks += [] if workload.plan.tuned_at else [_progress(drawn, manifest, which)]
        blocks += [page_tables.selected(workload)]
        blocks += [_tried(drawn, which)] if drawn.searched_keys else []
    if workload.plan.is_automatic:  # It is only a point of the baseline's curve.
        blocks = [block for block in blocks if isinstance(block, PageTable)]
    return summary, Section(workload.plan.name, [*blocks, *sharpness])


_SEEDS = (
    "mark is one seed and the bar their median; a cross on the right edge missed the target, "
    "diverged or is far off the scale."
)


def _seeds(workload: WorkloadResults, pairs: list[Comparison]) -> Plot:
    caption = (
        f"First: each {_SEEDS} Second: each pair's mean difference and its 95% interval, if on the "
        "scale, with the margin shaded. A filled dot has a winner, after allowing for the number "
        "of pairs."
    )
    draw = partial(study_plots.seeds_and_differences, workload=workload, comparisons=pairs)
    if not pairs:
        return Plot(f"{workload.plan.folder}-seeds", "Every seed", f"Each {_SEEDS}", draw)
    limit = limit_of_scope(workload.entries)
    return Plot(f"{workload.plan.folder}-seeds", "Every seed, and every pair", caption, draw, limit)


def _ranking(
    workload: WorkloadResults, groups: dict[str, range], drawn: WorkloadResults, has_order: bool
) -> Plot:
    title, caption = "Every seed", f"Each {_SEEDS}"
    if has_order:
        title, caption = "Ranking", f"Best first, by the retest's mean and divergences. {caption}"
    if groups:
        caption += " Algorithms beside one bar on the right cannot be told apart."
    coloured = study_plots.names_of(drawn)
    draw = partial(study_plots.ranking, workload=workload, groups=groups, coloured=coloured)
    return Plot(
        f"{workload.plan.folder}-seeds", title, caption, draw, limit_of_scope(workload.entries)
    )


def _curves(workload: WorkloadResults, which: str) -> tuple[list[Plot], list[Plot]]:
    """The learning curves and the sharpness, if there are any."""
    target, folder = workload.plan.target, workload.plan.folder
    drawn = {
        # Before the retest has results, draw the selected tuning trials.
        entry.name: [run for run in entry.retests if len(run.record.reports)] or entry.selected
        for entry in workload.entries
    }
    curves = {name: [run.record.reports for run in runs] for name, runs in drawn.items()}
    caption = "The median of the selected points' runs, with a band over their middle half."
    if target.value is not None:
        caption += " The dotted line is the target."
    draw = partial(charts.learning_curves, curves=curves, metric=target.metric, target=target.value)
    plot = Plot(f"{folder}-curves", "Learning curves", caption + which, draw)
    caption = "The largest eigenvalue of the Hessian, plain or preconditioned."
    records = {name: [run.record for run in runs] for name, runs in drawn.items()}
    sharpness = charts.sharpness_plots(f"{folder}-sharpness", caption + which, records)
    # Beside a speed-up's own plot, single points add nothing.
    fewest = 2 if (cell := workload.plan.cell) and cell.has_automatic_budgets else 1
    has_lines = any(len(reports) >= fewest for own in curves.values() for reports in own)
    return [plot] if has_lines else [], sharpness


def _progress(workload: WorkloadResults, manifest: Manifest, which: str) -> Plot:
    # Subsets of a search stand for smaller searches only if no trial depended on another.
    had_rounds = any(entry.search.had_rounds for entry in workload.entries)  # As with `widen`.
    is_random = manifest.search == "halton" and not (manifest.prune or had_rounds)
    caption = "The best tuning trial so far, in the order tried, as a mean over any repeats."
    if len(manifest.retest_seeds) >= MIN_REPEATS:
        caption += " The band is its 95% interval."
    if manifest.prune:
        caption += " A pruned trial counts as the share of its steps that it ran."
    if is_random:
        caption += " Second: the best to expect from so many of these trials in a random order."
    caption += " A curve that flattens early belongs to an algorithm that is easy to tune."
    draw = partial(tuning_plots.best_against_trials, workload=workload, with_expected=is_random)
    limit = limit_of_scope(workload.entries) * (len(manifest.retest_seeds) >= MIN_REPEATS)
    return Plot(f"{workload.plan.folder}-tuning", "What tuning buys", caption + which, draw, limit)


def _tried(workload: WorkloadResults, which: str) -> Plot:
    keys = page_tables.most_searched(workload, _MAX_HPARAM_PANELS)
    caption = f"Each mark is a tuning trial's final value. {tuning_plots.MARKS}"
    if tuned_at := workload.plan.tuned_at:
        keys = list(filter(is_rate, workload.searched_keys))
        caption += f" The middle rate and all other hparams were selected at {tuned_at}."
    elif len(keys) < len(workload.searched_keys):
        caption += f" These are the {len(keys)} most searched hparams; trials.csv has all."
    draw = partial(tuning_plots.metric_against_hparams, workload=workload, keys=keys)
    return Plot(f"{workload.plan.folder}-hparams", "What tuning tried", caption + which, draw)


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
    about = "The score is the area under an algorithm's line, as a share of the whole."
    if len(times) > charts.MAX_LINES:
        about += f" These are the best {charts.MAX_LINES}."
        shown = list(scores.nlargest(charts.MAX_LINES, "score")["algorithm"])
    else:
        shown = list(times.index)
    profiles = Plot(
        "profiles",
        "Performance profiles",
        about,
        partial(study_plots.performance_profiles, profiles=scoring.profiles(times).loc[shown]),
    )
    return Section("Across workloads", [PageTable("AlgoPerf score", caption, rows), profiles])
