"""The executor slurm, with real submitit and real workers, and a mock of Slurm's commands."""

import contextlib
import json
import os
import random
import signal
import sys
import threading
import time

import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli import app, signals
from benchharness.cli.study_progress import StudyProgress
from benchharness.runtime.monitor import Preempted
from benchharness.studies.executors.slurm import cluster, executor, pool
from benchharness.studies.executors.slurm.mailbox import Mailbox, Task
from benchharness.studies.executors.slurm.request import minutes_in
from benchharness.studies.options import read_options
from benchharness.studies.progress import Standing
from benchharness.studies.status import live_page
from benchharness.studies.sweep import StudyMonitor, sweep
from tests.engines.command.support import running_in, wait_until
from tests.studies.executors.mock_slurm import MockSlurm
from tests.studies.support import UNTUNED, formula_study, study_file
from tests.support import ROOT

pytest.importorskip("submitit")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the mock needs setsid")

SCRIPT = """
echo "$SLURM_JOB_ID" >> "$1/starts"
while [ -e "$1/hold" ]; do sleep 0.05; done
echo '{"valid/loss": 0.5}'
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    mock = MockSlurm(tmp_path / "mock")
    monkeypatch.setenv("PATH", f"{mock.folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(pool, "_ASK_EVERY_SECS", 0.1)
    yield mock
    mock.shut_down()


class Driver(StudyMonitor):
    """By default, it runs one trial of a shell script, which waits while there is a file `hold`."""

    def __init__(self, folder, study=None, **options):
        (work := folder / "work").mkdir(exist_ok=True)
        workload = {
            "command": ["sh", "-c", SCRIPT, "script", str(folder)],
            "workdir": str(work),
            "num_train_steps": 1,
        }
        self.study = study or {
            "workloads": {"w": workload},
            "algorithms": {"a": UNTUNED},
            "num_studies": 1,
            "num_seeds": 1,
        }
        self.folder, self.options, self.lines, self.error = folder, options, [], None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self):
        options = read_options({"executor": "slurm", "phase": "tune"} | self.options)
        try:
            self.outcome = sweep(self.study, self.folder / "out", options, self)
        except (Exception, Preempted) as error:
            self.error = error

    def notice(self, line):
        self.lines.append(line)

    def phase_began(self, phase, finished, total):
        self.total = total

    def wait_for_start(self, count):
        wait_until(lambda: self.error or len(starts(self.folder)) == count)
        assert not self.error

    def end(self, signal_number=0):
        self.signal_number = signal_number
        self._thread.join(60)
        assert not self._thread.is_alive()
        return self.error


def starts(folder):
    """The job of each run of the script."""
    return (folder / "starts").read_text().split() if (folder / "starts").exists() else []


def held(folder, **options):
    (folder / "hold").touch()
    driver = Driver(folder, **options)
    driver.wait_for_start(1)
    return driver


def assert_ends_well(driver):
    (driver.folder / "hold").unlink()
    assert driver.end() is None
    assert not driver.outcome.crashed
    [trial] = (driver.folder / "out").glob("trials/*/*/*")
    assert list(pd.read_csv(trial / "measurements.csv")["valid/loss"]) == [0.5]


@pytest.mark.slow
@pytest.mark.usefixtures("blank_plots")
def test_two_jobs_run_every_round_and_give_the_local_result(slurm, tmp_path):
    study = formula_study(num_trials=10, num_studies=1, num_seeds=2)
    folders = tmp_path / "local", tmp_path / "it's on slurm"
    bh.run_study(study, folders[0])
    bh.run_study(study, folders[1], executor="slurm", slurm_max_jobs=2)

    tables = [pd.read_csv(folder / "trials.csv").drop(columns="trial_dir") for folder in folders]
    pd.testing.assert_frame_equal(*tables)
    assert len({(folder / "study.json").read_text() for folder in folders}) == 1
    assert (len(tables[0]), len(slurm.scripts())) == (24, 2)
    wait_until(lambda: not slurm.queued())


@pytest.mark.slow
def test_a_trial_goes_on_after_a_preemption_and_a_lost_node(slurm, tmp_path):
    driver = held(tmp_path)
    slurm.signal("1", signal.SIGTERM)
    driver.wait_for_start(2)
    slurm.give_up("2")  # It has the trial's lock until it sees that it is dismissed.
    driver.wait_for_start(3)
    assert_ends_well(driver)
    assert starts(tmp_path) == ["1", "2", "3"]


@pytest.mark.slow
def test_a_new_driver_adopts_a_running_trial_which_a_mistyped_one_spares(slurm, tmp_path):
    assert isinstance(held(tmp_path).end(signal.SIGTERM), Preempted)
    with pytest.raises(bh.InputError, match="no_such_engine"):
        bh.run_study(
            formula_study({"engine": "no_such_engine"}), tmp_path / "out", executor="slurm"
        )
    (slurm.folder / "down").touch()
    assert "squeue failed" in str(Driver(tmp_path).end())
    (slurm.folder / "down").unlink()

    driver = Driver(tmp_path)
    wait_until(lambda: driver.error or hasattr(driver, "total"))
    with pytest.raises(bh.InputError, match="another run is writing"):
        bh.run_study(formula_study(), tmp_path / "out", executor="slurm")
    (slurm.folder / "down").touch()  # The controller restarts.
    wait_until(lambda: len(driver.lines) > 1)
    (slurm.folder / "down").unlink()
    assert_ends_well(driver)
    assert driver.lines[0] == "slurm: adopted the jobs 1"
    assert starts(tmp_path) == ["1"]
    assert len(slurm.scripts()) == 2  # The second checked the study while the first was busy.


VERSIONED = """
import os, pathlib, time
import benchharness as bh

@bh.registry.callbacks.register("version")
def version(trial, *, folder: str):
    def measure(snapshot):
        if os.environ.get("SLURM_JOB_ID") == "1":
            pathlib.Path(folder, "starts").write_text("1")
            while pathlib.Path(folder, "hold").exists():
                time.sleep(0.05)
        return {"number": 1}
    return measure
"""


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("blank_plots")
def test_no_earlier_job_ends_a_retest_with_the_former_code(slurm, tmp_path):
    (plugin := tmp_path / "versioned.py").write_text(VERSIONED)
    callback = {"callback_name": "version", "folder": str(tmp_path)}
    keys = {"plugins": [plugin.name], "algorithms": {"a": UNTUNED}, "num_seeds": 1}
    study = study_file(tmp_path, w={"callback_configs": [callback]}, **keys)
    bh.run_study(study, tmp_path / "out", phase="tune")
    held(tmp_path, study=study, phase="retest").end(signal.SIGTERM)

    plugin.write_text(VERSIONED.replace('"number": 1', '"number": 2'))
    driver = Driver(tmp_path, study=study, phase="retest", allow_code_change=True)
    was_stopped = tmp_path / "out/slurm/tasks/stopped/1"
    wait_until(lambda: driver.error or hasattr(driver, "total") or was_stopped.exists())
    (tmp_path / "hold").unlink()
    assert driver.end() is None and not driver.outcome.crashed
    tables = map(pd.read_csv, (tmp_path / "out").glob("trials/w/a/*/measurements.csv"))
    assert sorted(list(table["version/number"]) for table in tables) == [[1] * 3, [2] * 3]
    assert len(list((tmp_path / "out").glob("superseded/w/a/*"))) == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_other_settings_replace_the_jobs_and_ctrl_c_cancels_them(slurm, tmp_path):
    held(tmp_path).end(signal.SIGTERM)
    driver = Driver(tmp_path, slurm_option="mem=2G")
    driver.wait_for_start(2)
    assert slurm.queued() == starts(tmp_path)[1:] == ["2"]
    assert isinstance(driver.end(signal.SIGINT), Preempted)
    wait_until(lambda: not slurm.queued() and not running_in(tmp_path / "work"))
    assert not list(tmp_path.rglob("crash.txt"))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("mishap", ["time limit", "death"])
def test_a_trial_that_never_gets_further_is_not_sent_for_ever(slurm, tmp_path, mishap):
    driver = held(tmp_path, slurm_time=1)
    for job in "123":
        driver.wait_for_start(int(job))
        slurm.signal(job, signal.SIGTERM if mishap == "time limit" else signal.SIGKILL)
        if mishap == "death":
            slurm.give_up(job)
    if mishap == "time limit":
        assert "within a job's 1 min. Raise slurm_time" in str(driver.end())
    else:
        assert driver.end() is None
        assert "Its worker died 3 times" in driver.outcome.crash_message
    assert len(slurm.scripts()) == 3


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_dry_run_and_a_workers_refusal_leave_nothing(slurm, tmp_path):
    out = tmp_path / "runs" / "out"
    assert len(bh.run_study(formula_study(), out, dry_run=True, executor="slurm"))
    with pytest.raises(bh.InputError, match="no space `auto`"):
        bh.run_study(formula_study(algorithms={"a": {}}), out, executor="slurm")
    wait_until(lambda: not slurm.queued())
    assert not out.parent.exists()


@pytest.mark.parametrize("flag", ["--dry_run", "--list_trials"])
def test_ctrl_c_cancels_the_job_that_a_dry_run_waits_for(slurm, tmp_path, monkeypatch, flag):
    (slurm.folder / "prologue").write_text("sleep 60; exit")
    (file := tmp_path / "study.json").write_text(json.dumps(formula_study()))
    line = ["sweep", str(file), f"--experiment_dir={tmp_path}/out", "--executor=slurm", flag]
    monkeypatch.setattr(signals, "_exit", lambda number: None)
    grow = pool.Pool.grow

    def grow_and_interrupt(self, size):
        grow(self, size)
        wait_until(lambda: ["sleep", "60"] in [each["cmdline"] for each in running_in(tmp_path)])
        assert signals._can_save()  # Otherwise the process would end at once.
        signal.raise_signal(signal.SIGINT)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pool.Pool, "grow", grow_and_interrupt)
    assert app.run(line) == 130
    assert len(slurm.scripts()) == 1 and not slurm.queued()


def test_ctrl_c_is_deferred_between_trials_too(slurm, tmp_path):
    with StudyProgress() as monitor, contextlib.ExitStack() as resources:
        executor.OnSlurm(tmp_path, read_options({"executor": "slurm"}), monitor, resources)
        monitor.phase_began("retest", 0, 2)
        monitor.stands_at(Standing(2, "", 0))
        monitor.trial_ended("w: a", "done")
        assert signals._can_save()


@pytest.mark.usefixtures("blank_plots")
def test_the_page_is_refreshed_while_no_trial_ends(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "_REFRESH_SECS", 0.1)
    monkeypatch.setattr(live_page, "_SECONDS", 0)
    monkeypatch.setattr(live_page, "_MAX_SHARE_OF_TIME", 1)
    driver = held(tmp_path, phase=None)
    wait_until((page := tmp_path / "out/report.html").exists)
    page.unlink()
    wait_until(lambda: page.exists() and "1 running" in page.read_text())
    assert isinstance(driver.end(signal.SIGINT), Preempted) and len(slurm.scripts()) == 1


def test_jobs_that_cannot_start_end_the_study_with_their_log(slurm, tmp_path):
    (slurm.folder / "prologue").write_text("echo no such python; exit 1")
    with pytest.raises(OSError, match=r"3_0_log.out ends:\nno such python"):
        bh.run_study(formula_study(), tmp_path / "out", executor="slurm")


def test_a_refusal_of_sbatch_is_shown_and_leaves_nothing(slurm, tmp_path):
    (slurm.folder / "refusal").write_text("sbatch: error: invalid partition specified: gpus")
    with pytest.raises(bh.InputError, match="invalid partition specified: gpus"):
        bh.run_study(formula_study(), tmp_path / "out", executor="slurm", slurm_partition="gpus")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("partitions", "options", "present", "absent"),
    [
        ("a*|infinite|(null)", {}, ["--time=240", "TERM@180", "JAX_PLATFORMS=cpu"], ["--gres"]),
        ("a*|8:00|gpu:h100:8\nb|1:00|", {}, ["--time=8", "TERM@120", "gpu:1", "unset JAX"], []),
        ("a|2-00:00:00|gpu:4", {"gpus_per_trial": 0}, ["CUDA_VISIBLE_DEVICES=\n"], ["--gres"]),
        ("a*|infinite|gpu:4", {"slurm_option": "gres=gpu:a100:2"}, ["=gpu:a100:2\n"], ["gpu:1"]),
        (
            "a|1:00:00|gpu:4",
            {"slurm_partition": "a", "slurm_time": "1-2", "cpus_per_trial": 6, "gpus_per_trial": 2}
            | {"slurm_option": ["--mem=5G", "exclusive", "gres=ssd:1", "comment=two words"]},
            [
                *("--partition=a", "--time=1560", "--cpus-per-task=6", "--gres=gpu:2,ssd:1"),
                *("--mem=5G", "--exclusive\n", "--comment='two words'"),
            ],
            ["wckey"],
        ),
    ],
)
def test_a_job_asks_for_what_is_given(
    slurm, tmp_path, monkeypatch, partitions, options, present, absent
):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    (slurm.folder / "partitions").write_text(partitions)
    (slurm.folder / "prologue").write_text("exit")
    given = read_options({"executor": "slurm"} | options)
    cluster.Cluster(tmp_path, Mailbox(tmp_path), given).submit()
    [script] = slurm.scripts()
    assert [text for text in (*present, *absent) if text in script] == present


def test_variables_neither_overrule_the_flags_nor_describe_the_drivers_own_job(
    slurm, tmp_path, monkeypatch
):
    kept = ["SBATCH_QOS", "SLURM_CONF"]
    dropped = ["SBATCH_JOB_NAME", "SBATCH_TIMELIMIT", "SBATCH_ACCOUNT", "SLURM_MEM_PER_CPU"]
    for name in (*kept, *dropped, "SLURM_JOB_ID"):
        monkeypatch.setenv(name, "theirs")
    (slurm.folder / "prologue").write_text("env | sed -n s/=theirs//p; exit")
    given = read_options({"executor": "slurm", "slurm_option": "account=lab"})
    cluster.Cluster(tmp_path, Mailbox(tmp_path), given).submit()
    wait_until(lambda: not slurm.queued())
    assert sorted((tmp_path / "logs" / "1_0_log.out").read_text().split()) == kept
    assert os.environ["SBATCH_ACCOUNT"] == "theirs"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executor": "local", "slurm_time": 5}, "slurm_time needs --executor=slurm"),
        ({"ray_address": "auto"}, "ray_address needs --executor=ray"),
        ({"slurm_time": "4h"}, "slurm_time must be"),
        ({"slurm_time": 0}, "slurm_time must be"),
        ({"slurm_max_jobs": 0}, "slurm_max_jobs"),
        ({"slurm_partition": "a\nb"}, "must be a name"),
        ({"slurm_option": "-A lab"}, "a long option"),
        ({"slurm_option": "comment=a\rb"}, "a long option"),
        ({"slurm_option": "time=5"}, "Use --slurm_time"),
        ({"slurm_option": "job_name=x"}, "cannot set job-name"),
        ({"slurm_option": ["mem=1G", "mem=2G"]}, "mem twice"),
        ({"slurm_option": "gpus=1", "gpus_per_trial": 1}, "both ask for GPUs"),
        ({"gpus_per_trial": 0.5}, "whole number"),
        ({"phase": "tune", "shard": "0/2"}, "runs every trial"),
        ({"experiment_dir": "100%"}, "without %"),
    ],
)
def test_bad_options_are_refused_before_any_job(slurm, tmp_path, options, message):
    options = {"executor": "slurm", "experiment_dir": "out"} | options
    with contextlib.chdir(tmp_path), pytest.raises(bh.InputError, match=message):
        bh.run_study(formula_study(), **options)
    assert not slurm.scripts()
    assert os.listdir(tmp_path) == ["mock"]  # noqa: PTH208


def test_times_are_read_as_the_manual_of_sbatch_defines_them():
    texts = "90", "90:01", "4:00:00", "2-3", "2-3:04", "2-03:04:05", "infinite", "1:2:3:4"
    assert list(map(minutes_in, texts)) == [90, 91, 240, 3060, 3064, 3065, None, None]


def test_each_task_goes_to_one_of_many_competing_jobs(tmp_path):
    mailbox, taken = Mailbox(tmp_path), []
    for number in range(60):
        mailbox.post(str(number), Task("driver", [], True, b""))

    def work(job):
        rng = random.Random(job)
        mailbox.join(job)
        while found := mailbox.take(job):
            taken.append(found[0])
            time.sleep(rng.random() / 1000)
            mailbox.reply(job, found[0], b"")

    threads = [threading.Thread(target=work, args=(job,)) for job in "abcdef"]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert sorted(taken) == sorted(mailbox.collect()) == sorted(map(str, range(60)))
