"""The manual's script and the executor slurm, under a real Slurm of two nodes."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest

from tests.clusters.hosts import wait_until
from tests.clusters.slurm import Slurm
from tests.clusters.support import train_on_both, trial_flags
from tests.studies.support import assert_same_study
from tests.support import PLUGINS, ROOT, assert_same_trial, rows

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

PAGE = (ROOT / "docs/how-to/clusters.md").read_text()
SCRIPTS = dict(re.findall(r"this as\s`([\w.]+)`.*?```sh\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture
def slurm(network, tmp_path):
    assert list(SCRIPTS) == ["trial.sbatch"]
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


def test_compare_gives_the_local_result_after_preemption_time_limit_killed_driver_and_lost_node(
    slurm, network, tmp_path
):
    callbacks = json.dumps([{"callback_name": "dawdling", "folder": str(tmp_path)}])
    compare = [
        *("benchharness", "compare", "sgd", "--dataset=digits", "--num_train_steps=20"),
        *("--num_trials=8", "--num_studies=1", "--num_seeds=2", "--eval_frequency=5"),
        *('--hparam_overrides={"hid_sizes": [8]}', "--checkpoint_frequency_secs=0"),
        *(f"--plugin={PLUGINS / 'dawdling.py'}", f"--callback_configs={callbacks}"),
    ]
    # In two folders, or one would reuse the other's trials.
    local, out = tmp_path / "local" / "study", tmp_path / "on slurm" / "study"
    flags = "--executor=slurm", "--slurm_max_jobs=2", "--slurm_option=exclusive"
    on_slurm = *compare, *flags, "--slurm_option=mem=1G", f"--experiment_dir={out}"

    def wait_for(condition):
        wait_until(lambda: condition() or not driver.is_running(), 400)
        assert driver.is_running(), driver.log

    driver = slurm.login.start("bash", "-c", 'echo $$ > driver; exec "$@"', "driver", *on_slurm)
    wait_for((out / "study.json").exists)
    (tmp_path / "slow-host0").write_text("2")
    (tmp_path / "slow-host1").write_text("3600")
    slept = [tmp_path / "slept-host0", tmp_path / "slept-host1"]
    wait_for(lambda: all(file.exists() for file in slept))
    preempted, lost = (Path(file.read_text()) for file in slept)

    slurm.login.run("sbatch", "-p", "urgent", "-w", "host0", "--exclusive", "--wrap=true")
    wait_for(lambda: "was cut off" in driver.log)
    slept[0].unlink()
    wait_for(slept[0].exists)

    (tmp_path / "slow-host0").write_text("8")
    running = slurm.login.run("squeue", "-h", "-w", "host0", "-o", "%i").strip()
    slurm.login.run("scontrol", "update", f"JobId={running}", "TimeLimit=3")
    wait_for(lambda: f"job {running} was cut off" in driver.log)
    (tmp_path / "slow-host0").write_text("2")
    slept[0].unlink()
    wait_for(slept[0].exists)

    slurm.login.run("bash", "-c", "kill -KILL $(cat driver)")
    driver.exit_code()
    driver = slurm.login.start(*on_slurm)
    wait_for(lambda: "adopted the jobs" in driver.log)
    (tmp_path / "slow-host0").unlink()
    wait_for(lambda: "trials to run" in driver.log)

    network.hosts[1].shut_down()
    assert driver.exit_code(900) == 0, driver.log
    slurm.wait_for_all()
    slurm.login.run(*compare, f"--experiment_dir={local}")

    own = [job for job in slurm.jobs() if job["Partition"] == "all"]
    started = [job["JobState"] for job in own if job["NodeList"].startswith("host")]
    assert sorted(started) == ["CANCELLED", "COMPLETED", "NODE_FAIL", "PREEMPTED"]
    for trial in (preempted, lost):
        assert {row["preemption_count"] for row in rows(trial)} >= {"0", "1"}
    assert_same_study(local, out)
    tables = [pd.read_csv(folder / "speedups.csv") for folder in (local, out)]
    pd.testing.assert_frame_equal(
        *(t.drop(columns="speedup_by_time") for t in tables), check_exact=True
    )
    plans = [json.loads((folder / "study.json").read_text()) for folder in (local, out)]
    assert plans[0] == plans[1]
