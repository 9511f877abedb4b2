"""The report of made-up studies at several scales and budgets, and the joining of studies."""

import dataclasses
import math
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure

from benchharness.analysis.report.latex import paper_to_latex
from benchharness.analysis.report.page import to_html
from benchharness.analysis.report.study_page import study_page
from benchharness.analysis.report.writing import write_report
from benchharness.errors import InputError
from benchharness.plan.manifest import Cell
from benchharness.results.joining import join_studies
from benchharness.results.study_results import Results
from tests.analysis import support
from tests.analysis.support import FIRST_RETEST_SEED, RATE, plan, results, retests, trial

SIZES = {"large": 9000, "small": 100, "a little larger": 11000}
POINTS = [{RATE: 0.1}, {RATE: 0.2}]


def scaled(speedups, rival="b", examples=8, broken=lambda algorithm, budget, seed: None, **target):
    """`a` is the baseline. The rival's steps take twice as long, and hold `examples`."""
    workloads, sign = [], -1 if target else 1
    for scale, budget in ((s, b) for s in speedups for b in (100, 200, 400, 800)):
        cell = Cell(workload="w", scale=scale, budget=budget, is_baseline_only=budget > 200)
        names = ["a"] if cell.is_baseline_only else ["a", rival]
        manifest = plan(names, name=cell.name, seeds=4, **target)
        for name, size in (("a", 8), (rival, examples)):
            length = {"num_train_steps": budget, "examples_per_step": size}
            manifest = support.with_points(manifest, POINTS, only=name, **length)

        def outcome(algorithm, point, seed, scale=scale, budget=budget):
            data = budget * (1 if algorithm == "a" else speedups[scale])
            loss = 1 + 10 / data**0.5 + 1e-3 * math.sin(seed * data)
            seconds = budget * (1 if algorithm == "a" else 2)
            made = trial(sign * loss, seconds=seconds, num_params=SIZES[scale])
            return broken(algorithm, budget, seed) or made

        [workload] = results(manifest, outcome).workloads
        cell_plan = dataclasses.replace(workload.plan, cell=cell)
        workloads.append(dataclasses.replace(workload, plan=cell_plan))
    plans = tuple(workload.plan for workload in workloads)
    manifest = dataclasses.replace(manifest, baseline="a", workloads=plans)
    return study_page(Results(Path("nowhere"), manifest, workloads))


def rival_rows(page):
    return page.tables["speedups"].query("algorithm != 'a'")


@pytest.mark.parametrize("target", [{}, {"mode": "above"}], ids=["below", "above"])
def test_the_page_leads_with_the_speed_up_and_its_trend_from_small_to_large(target):
    page = scaled({"large": 1.2, "small": 1.8}, **target)
    rows = rival_rows(page)
    assert list(rows.speedup) == pytest.approx([1.8, 1.8, 1.2, 1.2], rel=0.01)
    assert list(rows.speedup_by_time) == pytest.approx(list(rows.speedup / 2))
    assert (rows.ci_low < rows.speedup).all() and (rows.speedup < rows.ci_high).all()
    assert page.tables["trends"].factor[0] == pytest.approx(1.2 / 1.8, rel=0.01)
    html = to_html(page, {})
    assert html.index("It shrinks with scale: from small to large") < html.index("Judged by")
    assert not page.warnings


def drawn(page, name):
    [plot] = (plot for plot in page.plots if plot.name == name)
    plot.draw(figure := Figure(layout="constrained"))
    figure.draw_without_rendering()
    return figure.axes


def test_the_labels_of_scales_are_turned_only_if_they_would_overlap():
    for scales, angle in ((["small", "large"], 0), (SIZES, 90)):
        axes = drawn(scaled(dict.fromkeys(scales, 1.5)), "w-speedup")[0]
        assert {label.get_rotation() for label in axes.get_xticklabels()} == {angle}


def test_the_losses_of_all_scales_are_drawn_on_one_axis():
    small, large = drawn(scaled({"small": 6, "large": 0.5}), "w-budgets")
    assert small.get_ylim() == large.get_ylim()


def test_a_larger_batch_counts_as_more_data():
    rows = rival_rows(scaled({"small": 2}, examples=16))
    assert list(rows.speedup) == pytest.approx([1, 1], rel=0.01)


@pytest.mark.parametrize(("examples", "is_handicapped"), [(4, True), (16, False)])
def test_a_baseline_with_larger_batches_than_a_rival_gets_a_warning(examples, is_handicapped):
    warnings = " ".join(scaled({"small": 2}, examples=examples).warnings)
    assert ("a used larger batches than b" in warnings) == is_handicapped


def test_a_result_beyond_the_baselines_is_marked_everywhere():
    page = scaled({"small": 6, "large": 6})
    assert list(rival_rows(page).extrapolated) == [False, True] * 2
    assert "by extrapolation at small" in page.headlines["Speed-up of b over a on w"]
    assert "2 of the speed-ups are extrapolated, from results better" in page.warnings[0]
    assert paper_to_latex(page, {}).count(r"\dag") == 3
    assert page.tables["trends"].budgets[0] == (100,)
    assert "The trend is that after 100 steps." in page.headlines["Speed-up of b over a on w"]


@pytest.mark.parametrize(
    ("who", "where", "status", "missing", "warning"),
    [
        ("b", 200, "diverged", [False, True], "retest runs of b diverged"),
        ("a", 800, "incomplete", [True, True], "1 of the trials of a did not finish"),
        ("a", 800, "diverged", [False, False], "counts only as the worst of its budget's"),
    ],
)
def test_lost_runs_never_flatter_the_rival(who, where, status, missing, warning):
    def broken(*run):
        return trial(9, status=status) if run == (who, where, FIRST_RETEST_SEED) else None

    page = scaled({"small": 1.5}, broken=broken)
    assert list(rival_rows(page).speedup.isna()) == missing
    assert warning in " ".join(page.warnings)


def test_a_baselines_diverged_run_counts_as_its_worst_and_keeps_the_seeds_paired():
    def with_first(outcome):
        others = {FIRST_RETEST_SEED: outcome, FIRST_RETEST_SEED + 1: trial(1.6)}
        page = scaled({"small": 1.5}, broken=lambda *r: r[:2] == ("a", 400) and others.get(r[2]))
        return rival_rows(page)[["speedup", "ci_low", "ci_high"]]

    pd.testing.assert_frame_equal(with_first(trial(status="diverged")), with_first(trial(1.6)))


@pytest.mark.parametrize("who", "ab")
def test_runs_that_were_cut_short_give_no_speed_up(who):
    def broken(algorithm, budget, seed):
        return trial(1, stop_reason="max_train_secs") if algorithm == who else None

    page = scaled({"small": 1.5}, broken=broken)
    assert rival_rows(page).speedup.isna().all()
    [headline] = page.headlines.values()
    assert headline.startswith(f"None, because max_train_secs cut the schedule of {who} short")


def test_speed_ups_from_one_search_are_about_two_configurations_everywhere():
    page, limit = scaled({"small": 1.5, "large": 1.5}), "about two configurations only"
    assert all(limit in text for text in page.headlines.values())
    assert all(limit in block.limit for block in page.lead[0].blocks)
    assert {*page.tables["speedups"].scope, *page.tables["trends"].scope} == {"configurations"}


def test_the_paper_has_the_protocol_and_one_table_in_which_names_stay_text():
    page = scaled({"small": 1.5, "large": 1.5}, rival=r"\input{x}_50%&$#")
    for fact in (
        "for 100 and 200 steps of 8 examples, and the baseline also for 400 and 800 steps",
        "large (9,000 parameters)",
        "tuned in 2 trials",
        "on 4 other seeds",
        "16 trials (160 steps) for a",
        "95% t-intervals over 4 seeds",
        "Of 48 retest runs, none diverged",
    ):
        assert fact in page.methods
    latex = paper_to_latex(page, {})
    assert r"\input" not in latex
    assert latex.count(r"\begin{table*}") == 1
    assert latex.count(r"{\textbackslash{}input\{x\}\_50\%\&\$\#} &") == 2


LOSSES = {"a": [3, 3.1, 3.2], "b": [2, 2.2, 2.1], "c": [1, 1.3, 1.1]}


def study(names, hparams=(), metadata=(), **changes):
    def outcome(*run):
        about, reports = retests(**LOSSES)(*run)
        return about | {"data_fingerprint": "x"} | dict(metadata), reports

    found = results(plan(names, **{"seeds": 3} | changes), outcome, Path(names))
    for run in found.runs:
        run.record.hparams.update({"width": 8, "optimizer": run.algorithm}, **dict(hparams))
    return found


def test_joined_studies_give_the_comparisons_of_one_that_had_all(tmp_path):
    for names in ("ab", "ac"):
        support.write_study(tmp_path / names, plan(names, seeds=3), retests(**LOSSES))
    joined = write_report([tmp_path / "ab", tmp_path / "ac"], tmp_path / "out")
    whole = study_page(study("abc"))
    for name in ("comparisons", "summary"):
        pd.testing.assert_frame_equal(joined.tables[name], whole.tables[name])
    assert (tmp_path / "out" / "paper.tex").read_text().count("{c} &") == 1


def test_a_join_keeps_namesakes_apart_and_warns_of_unequal_tuning():
    joined = join_studies([study("ab"), study("ac", trials=5)])
    assert joined.manifest.algorithms == ["a", "b", "a (ac)", "c"]
    assert set(study_page(joined).tables["trials"].algorithm) == {"a", "b", "a (ac)", "c"}
    assert "2 trials of halton search in ab; 5 trials" in joined.manifest.setup_warnings[0]


@pytest.mark.usefixtures("blank_plots")
def test_joined_studies_keep_their_warnings_and_how_far_each_search_went(tmp_path):
    grown = plan("ab", trials=4, seeds=3)
    workloads = (dataclasses.replace(grown.workloads[0], num_trials=4),)
    growth = {"num_trials": 2, "max_trials": 8}
    manifests = {
        "ab": dataclasses.replace(grown, **growth, workloads=workloads, setup_warnings=("B_1.",)),
        "c": dataclasses.replace(plan("c", seeds=3), **growth, earlier_num_trials=(1,)),
    }
    for name, manifest in manifests.items():
        support.write_study(tmp_path / name, manifest, retests(**LOSSES))
    report = write_report([tmp_path / "c", tmp_path / "ab"], tmp_path / "out")
    assert "Warning: B_1." in report.text
    assert "<li>B_1.</li>" in (tmp_path / "out/report.html").read_text()
    paper = (tmp_path / "out/paper.tex").read_text()
    for fact in (r"Caveats.} B\_1.", "2 trials for c; 4 trials for a and b", "raised 1 time"):
        assert fact in paper


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"seeds": 2}, "their retest seeds differ"),
        ({"name": "v"}, "only a has the workload w and only b has the workload v"),
        ({"margin": 0.1}, "w differs in target"),
        ({"metadata": {"data_fingerprint": "y"}}, "w was trained on different data"),
        ({"hparams": {"width": 16}}, "w has width 8 in one and 16 in the other"),
    ],
)
def test_studies_that_do_not_fit_are_refused_with_the_reason(changes, reason):
    with pytest.raises(InputError, match=f"a and b cannot be joined: {reason}"):
        join_studies([study("a"), study("b", **changes)])
