"""Which hardware a study's trials get, and what the report says about it."""

import contextlib
import json

import pytest

from benchharness.analysis.statistics.fairness import warnings_about
from benchharness.plan.manifest import read_manifest
from benchharness.results.study_results import load_results
from benchharness.studies.executors.host import Host
from benchharness.studies.sweep import StudyMonitor
from tests.analysis.support import plan, results, trial
from tests.studies.support import UNTUNED, planned, run_phases, study_file
from tests.support import command


@pytest.mark.parametrize(
    ("jobs", "is_shared"),
    [
        ([("2", "0"), ("3", "0")], False),
        ([("2", "0"), ("2", "0")], True),
        ([("2,3", "0"), ("2,3", "1")], False),
        ([("2", "2"), ("3", "3")], False),
        ([("", "0,1"), ("", "1")], True),
    ],
)
def test_the_gpus_of_slurm_jobs_are_told_apart(tmp_path, monkeypatch, jobs, is_shared):
    path, out = study_file(tmp_path, algorithms={"a": UNTUNED}, num_seeds=1), tmp_path / "out"
    run_phases(path, out)
    study = planned(path)
    for phase, (allocated, visible) in zip(("tune", "retest"), jobs, strict=True):
        monkeypatch.setenv("SLURM_JOB_GPUS", allocated)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        [job] = study.jobs(phase)
        with contextlib.ExitStack() as resources:
            Host(StudyMonitor(), False, resources).run([job])
        file = job.path / "placement.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"began": 0}))
    found = warnings_about(load_results(out, read_manifest(out)))
    assert any("side by side" in text for text in found) == is_shared


@pytest.mark.parametrize(("other", "expected"), [({}, 0), ({"cores": 2}, 0), ({"cores": 8}, 1)])
def test_only_recorded_cores_that_differ_make_the_hardware_mixed(other, expected):
    def outcome(algorithm, point, seed):
        return trial(1 + point, **({"cores": 2} if algorithm == "a" else other))

    found = warnings_about(results(plan(), outcome))
    assert sum("not comparable" in text for text in found) == expected


REPORTING = """
import os
raise ValueError([os.environ.get(name) for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES")])
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_ray_workers_without_gpus_see_only_the_cpu(tmp_path):
    pytest.importorskip("ray")
    (tmp_path / "reporting.py").write_text(REPORTING)
    path = study_file(tmp_path, plugins=["reporting.py"])
    # Ray keeps a token in the home directory.
    env = {"HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0,1", "JAX_PLATFORMS": ""}
    result = command("sweep", path, "--executor=ray", "--gpus_per_trial=0", cwd=tmp_path, env=env)
    assert "ValueError: ['cpu', '']" in result.stderr
