"""The figures' styles and labels, and `paper.tex` in a real two-column article."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib.figure import Figure

from benchharness.analysis.report.labels import hparam_label, metric_label
from benchharness.analysis.report.latex import paper_to_latex
from benchharness.analysis.report.page import Page, PageTable, Plot, Section
from benchharness.analysis.report.plots import charts, styles
from benchharness.analysis.report.study_page import study_page
from benchharness.analysis.report.writing import write_report
from benchharness.errors import InputError
from tests.analysis.support import FIRST_RETEST_SEED, plan, results, trial
from tests.studies.planning.test_bracketing import run
from tests.studies.planning.test_follow_ups import ASKED, study

ARTICLE = r"""\documentclass[twocolumn]{article}
\usepackage[T1]{fontenc}\usepackage{booktabs,graphicx}
\begin{document}\input{results/paper}\end{document}
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paper") / "results"
    w = {"budgets": [50], "baseline_budgets": [200], "tokens": 100}
    ablations = {r"no_50% $\boost": {"speed": 1.0}}
    document = study(
        ablations, w, baseline="slow", num_trials=5, num_studies=1, num_seeds=2, **ASKED
    )
    for phase in ("tune", "retest"):
        run(document, directory, phase=phase, shard="0/1")
    return directory, write_report([directory], style="paper").page


def compiled(folder):
    latex = shutil.which("pdflatex") or pytest.skip("install LaTeX")
    (folder / "article.tex").write_text(ARTICLE)
    command = [latex, "-halt-on-error", "-no-shell-escape", "article"]
    result = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", input="")
    assert result.returncode == 0, result.stdout[-2000:]
    return result.stdout


def drawn(plot):
    plot.draw(figure := Figure())
    return figure.axes


@pytest.mark.slow
def test_the_paper_compiles_in_two_columns_and_nothing_sticks_out(written):
    directory, _ = written
    log = compiled(directory.parent)
    assert "in paragraph" not in "".join(re.findall(r"Overfull \\hbox \(\d\d.*", log))
    assert (directory / "paper.tex").read_text().count(r"\includegraphics") == 4
    for file in directory.glob("plots/*.pdf"):
        assert re.search(rb"/MediaBox \[ 0 0 234 ", file.read_bytes())  # 3.25 inches.


@pytest.mark.slow
def test_the_first_screen_has_the_result_its_plot_in_tokens_and_the_protocol(written):
    directory, page = written
    html = (directory / "report.html").read_text()
    marks = "Speed-up of fast over slow", "<img", "Each algorithm was tuned", "<h2", "w (200 steps)"
    places = [html.index(mark) for mark in marks]
    assert places == sorted(places) and html.index("<details") < places[-1]
    [axes] = drawn(page.first_plot)
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("training tokens", "final test loss")
    assert [list(bars.lines[0].get_xdata()) for bars in axes.containers] == [[5000, 20000], [5000]]
    assert all(bars.has_yerr for bars in axes.containers)
    for axes in (axes for plot in page.plots for axes in drawn(plot)):
        assert not re.search("[_/]", axes.get_xlabel() + axes.get_ylabel())


def test_one_trial_that_blew_up_does_not_flatten_the_others():
    def outcome(algorithm, point, seed):
        return trial(1e6 if point == 7 and seed < FIRST_RETEST_SEED else 1 + point / 100)

    page = study_page(results(plan(trials=8), outcome))
    [axes] = drawn(next(plot for plot in page.plots if plot.name == "w-hparams"))
    assert np.ptp(axes.get_ylim()) < 0.3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_style_of_ones_own_sets_the_width_and_the_colours(tmp_path, encoding):
    lines = "figure.figsize: 5, 3\r\naxes.prop_cycle: cycler(color=['ff0001'])\r\ntext.usetex: True"
    (tmp_path / "own.mplstyle").write_text(lines, encoding)

    def draw(figure):
        charts.panels(figure, 1)
        charts.add_legend(figure, ["a_b"])

    svg = charts.render(draw, styles.read_style(str(tmp_path / "own.mplstyle")))["svg"]
    assert b'width="360pt"' in svg and b"#ff0001" in svg and b"a_b" in svg


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no file"),
        ("font.size: big", "font.size"),
        ("", "sets nothing"),
        ("# A\nfont.sizee: 8", "line 2.*Did you mean font.size"),
        ("figure.figsize: 0, 2", "1 inch"),
    ],
)
def test_a_bad_style_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "own.mplstyle").write_text(content)
    with pytest.raises(InputError, match=message):
        styles.read_style(str(tmp_path / "own.mplstyle"))


def test_keys_become_words():
    assert metric_label("valid/ce_loss") == "validation cross-entropy"
    assert metric_label("test/my_own_score") == "test my own score"
    keys = "lr_hparams.base_lr", "embedding_lr_ratio", "opt_hparams.betas.1", "1 - opt_hparams.b1"
    words = ["learning rate", "embedding rate factor", "β₂", "1 \N{MINUS SIGN} β₁"]
    assert list(map(hparam_label, keys)) == words


def test_two_rates_of_one_algorithm_have_different_labels():
    labels = map(hparam_label, ("encoder.lr", "decoder.lr", "opt_hparams.learning_rate"))
    assert list(labels) == ["encoder learning rate", "decoder learning rate", "learning rate"]


@pytest.mark.slow
def test_odd_names_and_many_large_figures_compile_and_stay_on_the_page(tmp_path):
    names = "λ-\N{GREEK SMALL LETTER MU}P", "优化器 ✓", "_".join(["long"] * 19)
    plot = Plot("tall", "Which part matters", "", print)
    page = Page(
        title="",
        introduction="",
        sections=[],
        methods=f"We compared {', '.join(names)}.",
        paper_table=PageTable("", "", [{"Algorithm": name, "Result": names[2]} for name in names]),
        follow_ups=[Section(f"Ablations on w{n}", [plot]) for n in range(60)],
    )
    (tmp_path / "results/plots").mkdir(parents=True)
    Figure((3.25, 9)).savefig(tmp_path / "results/plots/tall.pdf")
    (tmp_path / "results/paper.tex").write_text(
        text := paper_to_latex(page, {"tall": 3.25}), "utf-8"
    )
    assert len(set(re.findall(r"\\caption\{Ablations on w\d+", text))) == 60
    log = compiled(tmp_path)
    assert "too large" not in log and not re.search(r"Overfull \\hbox \((\d{3}|[3-9]\d)", log)
