"""The README's optimizers, the length of the examples, the generated page, and all links."""

import re

import pandas as pd
import pytest

import benchharness as bh
from tests.manual.blocks import PAGES, blocks_of, name_of
from tests.support import ROOT, built_in_names, command, forked


def test_the_examples_of_components_are_short():
    examples = [block for block in blocks_of(ROOT / "docs/how-to/extending.md") if block.file]
    assert len(examples) == 6
    for _, source, name in examples:
        limit = 35 if name == "words.py" else 20  # It has four components, and the others fewer.
        assert sum(bool(line.strip()) for line in source.splitlines()) < limit, name


@pytest.mark.parametrize("kind", ["optimizers", "initializers"])
def test_each_built_in_one_is_on_its_page(kind):
    page = (ROOT / f"docs/reference/{kind}.md").read_text("utf-8")
    names = built_in_names(getattr(bh.registry, kind))
    assert [name for name in names if f"`{name}`" not in page] == []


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


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = r'(?:\]\(|src=")([\w./-]*)(?:#([\w-]+))?[)"]'
    for name, anchor in re.findall(links, page.read_text()):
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
