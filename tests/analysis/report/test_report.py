import csv
import dataclasses
import re
import shutil

import pandas as pd
import pytest

from benchharness.cli import app
from benchharness.plan.manifest import Variation, folder_name
from tests.analysis.support import plan, trial, write_init2winit_trial, write_study, write_trial
from tests.support import files_under, python

pytestmark = pytest.mark.slow

SCRIPT, FORMULA, TEX = "<script>document.title='x'</script>", "=1+1", r"_50% $\input{x}$ é"
WORKLOAD = "../../<b>out</b>"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    def outcome(algorithm, point, seed):
        if (algorithm, point) == (TEX, 0):
            return trial(status="diverged")
        metadata, reports = trial(9, 3, 1 + (algorithm != FORMULA) + 0.01 * (seed % 7))
        return metadata, reports.assign(**{"hessian/max_eig_hess": [1, 2, 3]})

    manifest = plan([SCRIPT, FORMULA, TEX], name=WORKLOAD, value=1.5)
    variation = Variation(workload=WORKLOAD, key="batch_size", value=8)
    workloads = (dataclasses.replace(manifest.workloads[0], variation=variation),)
    directory = tmp_path_factory.mktemp("outside") / "one" / "study"
    write_study(directory, dataclasses.replace(manifest, workloads=workloads), outcome)
    result = python("-X", "importtime", "-m", "benchharness", "report", directory)
    assert result.returncode == 0, result.stderr[-2000:]
    assert not re.search(r"\| +jax$|warning", result.stderr.replace("warnings", ""), re.MULTILINE)
    return directory


def test_names_stay_inside_the_directory(study):
    assert all(study in path.parents for path in files_under(study.parent.parent))
    names = ["adam", "Adam", "..", ".", "a/b", "a-b", "é", "è", "x" * 99, "x" * 100]
    folders = {folder_name(name) for name in names}
    assert len(folders) == len(names)
    assert all(re.fullmatch(r"[a-z0-9_-]{1,49}", folder) for folder in folders)


def test_no_cell_is_a_formula_and_numbers_stay_numbers(study):
    for name in ("summary", "comparisons", "trials", "scores"):
        with (study / f"{name}.csv").open(newline="", encoding="utf-8") as file:
            cells = {cell for row in csv.reader(file) for cell in row}
        assert f"'{FORMULA}" in cells
        assert FORMULA not in cells
    assert list(pd.read_csv(study / "comparisons.csv").difference) == pytest.approx([1, 0, -1])


def test_papers_get_latex_and_a_pdf_of_each_plot(study):
    latex = (study / "summary.tex").read_text("utf-8")
    assert r"{\_50\% \$\textbackslash{}input\{x\}\$ é} &" in latex
    plots = {path.stem.split("-")[-1]: path.read_bytes() for path in study.glob("plots/*.pdf")}
    of_workload = {"seeds", "curves", "hparams", "tuning", "sharpness"}
    assert set(plots) == {*of_workload, "profiles", "vary", "rates"}
    assert all(content.startswith(b"%PDF") for content in plots.values())


def test_chromium_shows_the_report_offline_with_names_as_text(study):
    browser = shutil.which("chromium") or pytest.skip("install Chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    offline += ["--disable-quic", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
    address, requests, errors = (study / "report.html").as_uri(), [], []
    with playwright.sync_playwright() as driver:
        context = driver.chromium.launch(executable_path=browser, args=offline).new_context(
            offline=True, viewport={"width": 420, "height": 800}
        )
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(address)
        assert (requests, errors, page.title()) == ([address], [], "Study: made up")
        assert page.locator("script, b").count() == 0
        verdict = page.locator(".verdict").inner_text()
        assert verdict.startswith(WORKLOAD)
        assert f"{FORMULA} beats {SCRIPT} by 1 (1 to 1) and {TEX} by 1 (1 to 1)." in verdict
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 8
        assert page.evaluate("document.documentElement.scrollWidth") == 420
        page.get_by_role("link", name="Across workloads").click()
        playwright.expect(page.get_by_text("AlgoPerf score")).to_be_in_viewport()


@pytest.mark.parametrize("status", ["incomplete", "diverged"])
def test_a_study_without_results_has_a_report_and_no_verdict(tmp_path, capsys, status):
    write_study(tmp_path, plan(value=1), lambda *_: trial(status=status))
    assert app.run(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("w: No verdict, because")


def test_plain_trials_are_reported_whether_unfinished_or_init2winits(tmp_path):
    ours, theirs, output = tmp_path / "ours", tmp_path / "theirs", tmp_path / "output"
    for seed, outcome in enumerate([trial(3, 1), trial(3, 2), trial(9, status="incomplete")]):
        write_trial(ours / str(seed), *outcome, {"optimizer": "adam", "rng_seed": seed})
    write_trial(ours / "new", *trial(status="incomplete"), {"optimizer": "sgd"})
    write_init2winit_trial(theirs / "1", 0.25)
    before = files_under(tmp_path)
    assert app.run(["report", str(ours), str(theirs), f"--output_dir={output}"]) == 0
    assert files_under(ours) | files_under(theirs) == before
    trials = pd.read_csv(output / "trials.csv")
    assert list(trials.status) == ["done", "done", "incomplete", "incomplete", "done"]
    assert trials["valid/error_rate"].iloc[-1] == 0.25
    summary = pd.read_csv(output / "summary.csv", index_col="configuration")
    assert summary.loc["optimizer=adam", "valid/loss"] == 1.5


def test_a_users_own_file_is_not_overwritten(tmp_path, capsys):
    write_trial(tmp_path / "1", *trial(status="incomplete"), {})
    (tmp_path / "summary.csv").write_text("mine")
    before = files_under(tmp_path)
    assert app.run(["report", str(tmp_path)]) == 2
    assert "--output_dir" in capsys.readouterr().err
    assert files_under(tmp_path) == before


def test_a_new_report_removes_what_is_left_of_the_last_and_nothing_else(study, tmp_path):
    shutil.copytree(study / "plots", tmp_path / "plots")
    shutil.copy(study / "scores.csv", tmp_path)
    own = [tmp_path / "notes.csv", tmp_path / "plots" / "figure.pdf"]
    for file in own:
        file.write_text("mine")
    write_study(tmp_path, plan(), lambda *_: trial(status="incomplete"))
    assert app.run(["report", str(tmp_path)]) == 0
    assert not (tmp_path / "scores.csv").exists()
    assert list(tmp_path.glob("plots/*.pdf")) == own[1:]
    assert own[0].read_text() == "mine"


def test_the_folder_above_a_study_is_told_where_the_verdicts_are(tmp_path, capsys):
    write_study(tmp_path / "my study", plan(), lambda *_: trial(status="incomplete"))
    assert app.run(["report", str(tmp_path)]) == 0
    assert f"verdicts: benchharness report '{tmp_path}/my study'" in capsys.readouterr().out
    assert "For its verdicts" in (tmp_path / "report.html").read_text("utf-8")
