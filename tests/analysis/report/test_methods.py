"""What a report says of how the study was tuned, and of what its intervals are about."""

import dataclasses

import pytest

from benchharness.analysis.report.latex import paper_to_latex, to_latex
from benchharness.analysis.report.page import to_html
from benchharness.analysis.report.study_page import study_page
from benchharness.plan.dimension import Dimension
from benchharness.plan.manifest import AS_IT_IS
from tests.analysis.support import RATE, plan, results, trial, varied, with_points

DECAY, LIMIT = "opt_hparams.weight_decay", "about two configurations only"
HPARAMS = {
    "optimizer": "mine",
    "opt_hparams.power": 0.5,
    "opt_hparams.mask": None,
    "lr_hparams.schedule": "cosine",
    "lr_hparams.warmup_steps": "5%",
    "grad_clip": 1.0,
    "adaptive_grad_clip": None,
    "weight_decay_exclude": ("role:bias",),
    "embedding_lr_ratio": 4.0,
    "sam_rho": 0.0,
}


def outcome(algorithm, point, seed, **about):
    return trial(ord(algorithm) + abs(point - 1) + seed * ord(algorithm) % 5 / 100, **about)


def page_of(manifest, outcome=outcome, hparams=lambda run: {}, **changes):
    study = results(dataclasses.replace(manifest, **changes), outcome)
    for run in study.runs:
        run.record.hparams.update(hparams(run))
    return study_page(study)


@pytest.mark.parametrize("repeats", [1, 2, 3])
def test_with_fewer_than_three_repeats_every_interval_is_about_two_configurations(repeats):
    page, is_limited = page_of(plan(repeats=repeats)), repeats < 3
    blocks = [block for section in page.sections for block in section.blocks]
    texts = [block.limit for block in (*blocks, page.paper_table) if "95%" in block.caption]
    assert len(texts) == 4 + (not is_limited)  # With repeats, the tuning has a band.
    texts += [page.verdicts["w"], page.methods, to_latex(page.summaries)]
    texts.append(paper_to_latex(dataclasses.replace(page, methods=""), {}))
    assert [LIMIT in text for text in texts] == [is_limited] * len(texts)
    assert to_html(page, {}).count(LIMIT) == 6 * is_limited
    scopes = {*page.tables["summary"].scope, *page.tables["comparisons"].scope}
    assert scopes == {"configurations" if is_limited else "algorithms"}


def test_the_result_comes_before_all_else():
    html = to_html(page_of(plan(repeats=3), max_trials=8), {})
    first = html.partition("</h1>")[2].partition("</p>")[0]
    assert first.endswith("a beats b by 1 (1 to 1).")


def test_without_tuning_the_report_claims_none():
    page = page_of(with_points(plan(trials=16, repeats=3), [{}]))
    assert page.verdicts["w"].endswith(f"This is {LIMIT}, since nothing was tuned.")
    assert list(page.tables["comparisons"].scope) == ["configurations"]
    for text in (page.introduction, page.methods):
        assert "No algorithm was tuned" in text
        assert not [word for word in ("16", "search", "select", "best") if word in text]
    assert page.notes == page.warnings == []


def test_each_algorithm_is_given_the_trials_that_it_had():
    manifest = with_points(plan("abc", trials=16, repeats=3), [{}], only="b")
    page = page_of(with_points(manifest, [{RATE: 0.1}, {RATE: 0.2}, {RATE: 0.3}], only="c"))
    for text in (page.introduction, page.methods):
        assert "Tuning had 16 trials for a; 3 trials for c. There was no tuning for b." in text
    assert f"Each comparison with b is {LIMIT}, since b had no tuning." in page.verdicts["w"]
    assert list(page.tables["comparisons"].scope) == [
        "configurations",
        "algorithms",
        "configurations",
    ]


@pytest.mark.parametrize("names", ["a", "ab"])
def test_the_script_as_it_is_does_not_limit_what_is_said_of_tuned_algorithms(names):
    manifest = with_points(plan([*names, AS_IT_IS], trials=4, repeats=3), [{}], only=AS_IT_IS)
    page = page_of(
        manifest, lambda algorithm, *rest, **about: outcome(algorithm[0], *rest, **about)
    )
    assert (LIMIT in to_html(page, {})) == (names == "a")


def test_searches_that_went_on_and_a_budget_that_was_raised_are_disclosed():
    short, long = (varied(plan(trials=n, repeats=3), "x", [n]).workloads[0] for n in (4, 6))
    workloads = short, dataclasses.replace(long, num_trials=6)
    changes = {"num_trials": 4, "max_trials": 12, "earlier_num_trials": (2, 3)}
    page = page_of(plan(trials=6, repeats=3), workloads=workloads, **changes)
    for text in (page.introduction, page.methods):
        assert "tuned in 4 to 6 trials. Searches began with 4 trials." in text
        assert "while any still gained on its tuning trials, up to 12." in text
    for text in (page.notes[0], page.methods):
        assert "raised 2 times after results had been seen" in text
        assert "num_trials of 2 and 3." in text
    assert page.warnings == []


def test_the_methods_give_the_ranges_tried_and_all_that_was_fixed():
    points = [{DECAY: d, "opt_hparams.betas.0": b} for d, b in ((0.009, 0.8), (0.12, 0.9996))]
    space = {
        DECAY: Dimension(min=0.001, max=0.9, scaling="log"),
        "opt_hparams.betas.0": Dimension(min=0.5, max=0.9999, scaling="one_minus_log"),
    }

    def hparams(run):
        own = run.point.hparams
        betas = own["opt_hparams.betas.0"], 0.95
        return HPARAMS | {DECAY: own[DECAY], "opt_hparams.betas": betas}

    assert (
        "For a we tried opt_hparams.weight_decay (0.009 to 0.12, log scale) and "
        "opt_hparams.betas.0 (0.8 to 0.9996, log scale in 1 - x). It used the optimizer mine, the "
        "schedule cosine, gradient clipping (grad_clip = 1) and a weight decay mask that excludes "
        "[role:bias]. Fixed for a were opt_hparams.power = 0.5, lr_hparams.warmup_steps = 5%, "
        "embedding_lr_ratio = 4 and opt_hparams.betas.1 = 0.95."
    ) in page_of(with_points(plan(), points, space), hparams=hparams).methods


def test_a_point_that_has_not_started_was_not_tried():
    def unfinished(algorithm, point, seed):
        return trial(status="pending") if point == 2 else trial(1)

    assert f"{RATE} (0.25 to 0.5)" in page_of(plan(trials=3), unfinished).methods


def test_the_methods_say_what_is_absent_and_what_differs_between_workloads():
    workloads = tuple(plan(name=name).workloads[0] for name in ("lm", "mlp"))

    def hparams(run):
        clip = 1.0 if (run.workload.name, run.algorithm) == ("lm", "a") else None
        return HPARAMS | {"grad_clip": clip, "weight_decay_exclude": ()}

    methods = page_of(plan(), hparams=hparams, workloads=workloads).methods
    assert "gradient clipping (grad_clip = (1 on lm, none on mlp))" in methods
    assert "the schedule cosine, no gradient clipping and no weight decay mask." in methods


@pytest.mark.parametrize(
    ("test", "target", "said"),
    [
        (None, {}, "final test/loss, on the test split, which played no part in tuning."),
        (False, {}, "final valid/loss, on the valid split, which also selected the hparams."),
        (None, {"objective": "steps", "value": 97.5}, "of 97.5, on the valid split, which also"),
    ],
)
def test_the_methods_name_the_split_of_the_verdict(test, target, said):
    page = page_of(plan(**target), lambda *key: outcome(*key, test=test))
    assert said in page.methods
    assert not [warning for warning in page.warnings if "split" in warning]
