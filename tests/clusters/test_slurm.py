"""The scripts of docs/how-to/clusters.md, as written, under a real Slurm with two nodes."""

import json
import re

import pytest

from benchharness.cli import app
from tests.clusters.hosts import wait_until
from tests.clusters.slurm import Slurm
from tests.clusters.support import dawdling_study, train_on_both, trial_flags
from tests.studies.support import STUDY, assert_same_study
from tests.support import ROOT, assert_same_trial, rows

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

PAGE = (ROOT / "docs/how-to/clusters.md").read_text()
SCRIPTS = dict(re.findall(r"this as\s`([\w.]+)`.*?```sh\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture
def slurm(network, tmp_path):
    assert list(SCRIPTS) == ["trial.sbatch", "shard.sbatch", "submit.sh"]
    for name, script in SCRIPTS.items():
        (tmp_path / name).write_text(script)
    return Slurm(network)


def test_a_trial_is_requeued_at_its_time_limit_and_ends_as_if_unbroken(slurm, network, tmp_path):
    (tmp_path / "slow-host0").write_text("3")
    # Two processes in place of eight, which would take four times as long.
    submit = "sbatch", "--parsable", "--ntasks-per-node=1", "trial.sbatch"
    job = slurm.login.run(*submit, *trial_flags(tmp_path, "requeued")).strip()
    wait_until((tmp_path / "slept-host0").exists)
    slurm.login.run("scontrol", "update", f"JobId={job}", "TimeLimit=3")
    wait_until(lambda: slurm.jobs()[0]["Restarts"] == "1")
    # The short limit would outlast the requeue, and stop every later run at once.
    slurm.login.run("scontrol", "update", f"JobId={job}", "TimeLimit=240")
    (tmp_path / "slow-host0").unlink()
    train_on_both(network, trial_flags(tmp_path, "unbroken"))
    slurm.wait_for_all()

    [ended] = slurm.jobs()
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), slurm.output()
    assert slurm.output().count("stopped: run the same command to resume") == 2
    assert {row["preemption_count"] for row in rows(tmp_path / "requeued" / "1")} == {"0", "1"}
    assert_same_trial(tmp_path / "requeued" / "1", tmp_path / "unbroken" / "1")


def test_chained_arrays_with_a_requeued_task_give_the_local_study(slurm, tmp_path):
    only_a = {"a": STUDY["algorithms"]["a"]}
    file = dawdling_study(tmp_path, search="adaptive", num_trials=8, algorithms=only_a)
    orders = [tmp_path / "slow-host0", tmp_path / "slow-host1"]
    for order in orders:
        order.write_text("3")
    slurm.login.run("bash", "submit.sh", file, tmp_path / "on slurm", 2, 3)
    wait_until(lambda: list(tmp_path.glob("slept-*")))
    # The last task of an array has the array's own id.
    slurm.login.run("scancel", "--signal=TERM", "1_1")
    for order in orders:
        order.unlink()
    assert app.run(["sweep", str(file), f"--experiment_dir={tmp_path / 'local'}"]) == 0
    slurm.wait_for_all()

    jobs = slurm.jobs()
    assert [job["JobState"] for job in jobs] == ["COMPLETED"] * 9, slurm.output()
    assert [(j["JobId"], j["ArrayTaskId"]) for j in jobs if j["Restarts"] != "0"] == [("1", "1")]
    assert "rounds may be left" in slurm.output()
    assert_same_study(tmp_path / "local", tmp_path / "on slurm")
    plans = [(tmp_path / name / "study.json").read_text() for name in ("local", "on slurm")]
    assert json.loads(plans[0]) == json.loads(plans[1])
