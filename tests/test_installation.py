"""The main job, installed outside the checkout. Dependencies come from this environment."""

import json
import shutil
import subprocess

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.slow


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


@pytest.fixture(params=[as_wheel, as_git_url])
def site(request, tmp_path, source):
    site, offline = tmp_path / "site", ["--no-index", "--no-deps", "--no-build-isolation"]
    offline += ["--disable-pip-version-check", "--no-compile"]
    result = python("-m", "pip", "install", *offline, "--target", site, request.param(source))
    assert result.returncode == 0, result.stderr
    shutil.rmtree(source)
    return site


def installed(site, *arguments):
    result = python(*arguments, cwd=site.parent, env={"PYTHONPATH": str(site)})
    assert result.returncode == 0, result.stderr
    return result.stdout


def files_in(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths if path.is_file()}


@pytest.mark.sampled("as_wheel")
def test_an_installed_copy_has_every_file_and_its_command_finds_the_recipes(site):
    assert files_in(site / "benchharness") >= files_in(ROOT / "benchharness")
    assert files_in(site / "benchharness/shipped/experiments") == files_in(ROOT / "experiments")
    location = installed(site, "-c", "import benchharness; print(benchharness.__file__)")
    assert location.startswith(str(site))
    recipes = sorted(path.stem for path in (ROOT / "hparams").glob("*.json"))
    assert installed(site, site / "bin" / "benchharness", "list", "recipes").split() == recipes


@pytest.mark.exhaustive
def test_an_installed_copy_trains_plans_and_reports(site):
    script = site / "bin" / "benchharness"
    assert json.loads(installed(site, script, "train"))["test/error_rate"] < 0.06
    assert "muon" in installed(site, script, "sweep", "quickstart", "--list_trials")
    installed(site, script, "report", "runs")
    assert (site.parent / "runs" / "report.html").exists()
