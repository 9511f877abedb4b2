"""A study does not know how a trial is run."""

import json
import re

import pandas as pd
import pytest

import benchharness as bh
from tests.studies.support import formula_study, run_phases
from tests.support import ROOT, python

WITHOUT_JAX = """
import sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "optax", "orbax"]))
from benchharness.cli import app
sys.exit(app.run(sys.argv[1:]))
"""


@pytest.mark.slow
def test_an_adaptive_study_of_a_formula_reaches_its_report_with_jax_unimportable(tmp_path):
    budgets = {"budgets": [16], "baseline_budgets": [24, 48]}
    study = formula_study(budgets, num_trials=6, num_studies=3, num_seeds=2)
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    flags = tmp_path / "study.yaml", f"--experiment_dir={tmp_path / 'out'}"
    result = python("-c", WITHOUT_JAX, "sweep", *flags)
    assert result.returncode == 0, result.stderr
    assert "fast beats slow" in (tmp_path / "out" / "report.html").read_text()
    [row] = pd.read_csv(tmp_path / "out" / "speedups.csv").query("algorithm == 'fast'").itertuples()
    assert row.ci_low < 2 < row.ci_high and row.speedup == pytest.approx(2, rel=0.05)
    assert "diverged" in set(pd.read_csv(tmp_path / "out" / "trials.csv").status)


def test_its_trials_are_ordinary_directories(tmp_path):
    assert run_phases(formula_study(num_trials=2, num_studies=1, num_seeds=1), tmp_path) == 6
    rows = bh.load_measurements(tmp_path).query("algorithm == 'fast' and phase == 'retest'")
    assert list(rows.global_step) == [3, 6, 9, 12]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": {"engine": "formla"}}, r"no engine named 'formla'\. Did you mean formula"),
        ({"w": {"model": "llama"}}, "workloads.w.model is not a known key"),
        ({"algorithms": ["a"]}, "algorithms.a on workloads.w: this engine has no space `auto`"),
    ],
)
def test_a_mistake_is_named(tmp_path, changes, message):
    with pytest.raises(bh.InputError, match=message):
        bh.run_study(formula_study(**changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_engine_in_the_manual_finds_the_bottom_of_its_bowl(tmp_path):
    [source] = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/architecture.md").read_text(), re.S
    )
    (plugin := tmp_path / "bowl.py").write_text(source)
    study = formula_study({"engine": "bowl", "num_train_steps": 1}, plugins=[str(plugin)])
    del study["algorithms"]["fast"]
    run_phases(study | {"num_trials": 12, "num_studies": 1, "num_seeds": 1}, tmp_path / "out")
    assert bh.load_measurements(tmp_path / "out")["valid/loss"].min() < 1.05
