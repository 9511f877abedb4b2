"""The examples of the README and of extending.md as written, the generated page, and all links."""

import json
import re
import shlex

import pandas as pd
import pytest

from benchharness.cli import app
from tests.support import ROOT, command, forked

PAGE = (ROOT / "docs/how-to/extending.md").read_text()
EXAMPLES = re.findall(r"```python\n# (\w+\.py)\n(.*?)```\n\n```sh\n(.*?)\n```", PAGE, re.DOTALL)


def test_every_example_is_found():
    assert len(EXAMPLES) == PAGE.count("```python") == 6


@pytest.mark.parametrize(("name", "source", "line"), EXAMPLES, ids=[name for name, *_ in EXAMPLES])
@pytest.mark.sampled("normed.py", "sparsity.py", "words.py")
def test_an_example_is_short_and_trains(tmp_path, monkeypatch, capsys, name, source, line):
    limit = 35 if name == "words.py" else 20  # It has four components, and the others have fewer.
    assert sum(bool(text.strip()) for text in source.splitlines()) < limit
    if "import nnx" in source:
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind a new JAX.
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(source)
    assert app.run(shlex.split(line)[1:]) == 0, capsys.readouterr().err
    assert json.loads(capsys.readouterr().out)["test/error_rate"] < 0.15


@pytest.fixture(params=["optax", "torch"])
def readmes_files(request, tmp_path):
    pytest.importorskip(library := request.param)
    readme = (ROOT / "README.md").read_text()
    [plugin] = (
        code for code in re.findall(r"```python\n(.*?)```", readme, re.S) if library in code
    )
    (tmp_path / "mine.py").write_text(plugin)


@pytest.mark.slow
@pytest.mark.sampled("optax")
def test_the_readmes_optimizer_passes_the_checks(tmp_path, readmes_files):
    result = command("compare", "mine.py", "--dry_run", cwd=tmp_path)
    assert result.returncode == 0 and "mine" in result.stdout, result.stderr


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_readme_takes_an_optimizer_to_a_speedup(tmp_path, readmes_files):
    command("compare", "mine.py", "--num_trials=4", "--num_seeds=2", cwd=tmp_path)
    mine = pd.read_csv(tmp_path / "runs/mine/speedups.csv").set_index("algorithm").loc["mine"]
    assert mine.ci_low < mine.speedup < mine.ci_high


@pytest.mark.slow
def test_the_page_of_components_is_current():
    generated = forked(ROOT / "docs" / "components.py").stdout
    assert generated == (ROOT / "docs/reference/components.md").read_text()


@pytest.mark.parametrize(
    "page",
    [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))],
    ids=lambda page: page.name,
)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_path_in_the_guide_for_contributors_exists():
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "CONTRIBUTING.md").read_text())
    assert "storage/checkpoints.py" in paths
    folders = ROOT, ROOT / "benchharness"
    assert [path for path in paths if not any((f / path).exists() for f in folders)] == []
