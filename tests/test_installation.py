"""The main job, installed outside the checkout. Dependencies come from this environment."""

import json
import shutil
import subprocess

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.slow

MAIN_JOB = """
import benchharness
from benchharness.cli import app
print(benchharness.__file__)
for arguments in (["train"], ["sweep", "quickstart", "--dry_run"], ["report", "runs"]):
    assert app.run(arguments) == 0
"""


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in ("benchharness", "hparams", "experiments"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def as_wheel(source):
    result = python("-m", "build", "--wheel", "--no-isolation", source)
    assert result.returncode == 0, result.stderr
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        subprocess.run(["git", *arguments], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
@pytest.mark.sampled("as_wheel")
def test_an_installed_copy_trains_and_has_the_recipes(tmp_path, source, package):
    site, offline = tmp_path / "site", ["--no-index", "--no-deps", "--no-build-isolation"]
    offline += ["--disable-pip-version-check", "--no-compile"]
    result = python("-m", "pip", "install", *offline, "--target", site, package(source))
    assert result.returncode == 0, result.stderr
    shutil.rmtree(source)

    def installed(*arguments):
        result = python(*arguments, cwd=tmp_path, env={"PYTHONPATH": str(site)})
        assert result.returncode == 0, result.stderr
        return result.stdout

    recipes = sorted(path.stem for path in (ROOT / "hparams").glob("*.json"))
    assert installed(site / "bin" / "benchharness", "list", "recipes").split() == recipes
    location, report, *plan = installed("-c", MAIN_JOB).splitlines()
    assert location.startswith(str(site))
    assert json.loads(report)["test/error_rate"] < 0.06
    assert "muon" in "".join(plan)
    assert (tmp_path / "runs" / "report.html").exists()
