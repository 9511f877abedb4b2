"""Full and read-only disks, damaged files and second writers, for each command that writes."""

import contextlib
import gc
import json
import os
import resource
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.storage.checkpoints import Checkpoint, save_checkpoint
from benchharness.storage.files import WriteError
from benchharness.storage.lock import writer_lock
from tests.support import ROOT, assert_same_trial, files_under, rows

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*goes on with other",
    "ignore:.*compilation cache",
    "error::pytest.PytestUnraisableExceptionWarning",  # A user would see it as a traceback.
)

STORED = ROOT / "tests" / "stored"
FINISHED = "study/trials/w/sgd/e311f8b49b5e-297840432"
UNFINISHED = "study/trials/w/sgd/e311f8b49b5e-1090817501"
TRAIN = ["train", "--experiment_dir=.", "--hparam_file=1/hparams.json"]
TRAIN += ["--num_train_steps=20", "--eval_frequency=5"]
SWEEP = ["sweep", str(STORED / "study_format_1.yaml"), "--experiment_dir=study"]
SHARD = [*SWEEP, "--phase=retest", "--shard=0/1"]  # As the above, without the time for a report.
HESSIAN = ["hessian", f"--checkpoint_dir={FINISHED}"]
HESSIAN += ['--hessian_eval_config={"num_lanczos_steps": 3, "num_batches": 1}']
REPORT = ["report", "study"]


def copy_stored(folder):
    """A trial at step 10 of 20, and a study with one trial at step 5 of 10."""
    shutil.copytree(STORED / "trial_format_1", folder / "1")
    shutil.copytree(STORED / "study_format_1", folder / "study")


@pytest.fixture(scope="module")
def unharmed(tmp_path_factory):
    copy_stored(folder := tmp_path_factory.mktemp("unharmed"))
    with contextlib.chdir(folder):
        assert [app.run(command) for command in (TRAIN, SHARD, HESSIAN)] == [0, 0, 0]
    return folder


@pytest.fixture(scope="module")
def from_step_0(tmp_path_factory):
    """The stored steps were taken on another processor, which may round differently."""
    copy_stored(folder := tmp_path_factory.mktemp("from_step_0"))
    with contextlib.chdir(folder):
        for trial in ("1", UNFINISHED):
            shutil.rmtree(f"{trial}/latest")
        assert [app.run(command) for command in (TRAIN, SHARD)] == [0, 0]
    return folder


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    copy_stored(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def fails(capsys):
    def check(command, code, message):
        assert app.run(command) == code
        assert message in capsys.readouterr().err.splitlines()[-1]

    return check


def assert_recovers(command, unharmed):
    assert app.run(command) == 0
    if command == HESSIAN:
        results = f"{FINISHED}/checkpoints/hessian"
        assert rows(results) == rows(unharmed / results)
    else:
        trial = "1" if command[0] == "train" else UNFINISHED
        assert_same_trial(trial, unharmed / trial)


def saved(folder):
    return {path: file for path, file in files_under(folder).items() if path.name != ".lock"}


def cut(file, count):
    os.truncate(file, file.stat().st_size - count)


@contextlib.contextmanager
def files_limited_to(size):
    """What a full disk does, without the right to mount one."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("command", "size", "file"),
    [
        (TRAIN, 0, "measurements.csv"),
        (TRAIN, 2000, "ckpt_20"),
        ([*TRAIN, "--tensorboard"], 2200, "tensorboard"),
        (SHARD, 1000, "study.json"),
        (SHARD, 1500, "meta_data.json"),
        (SHARD, 2000, "measurements.csv"),
        (HESSIAN, 1000, "step_10.npz"),
        (HESSIAN, 10_000, "spectrum.png"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is cut short")
def test_a_full_disk_stops_a_command_and_loses_nothing(here, unharmed, fails, command, size, file):
    if file != "study.json":  # Otherwise, its migration is the first write of a sweep.
        shutil.copy(unharmed / "study/study.json", here / "study")
    before = bh.load_measurements(here)
    with files_limited_to(size):
        fails(command, 1, f"{file}: File too large. What was saved before is intact")
    assert len(before.merge(bh.load_measurements(here))) == len(before)
    assert not [*here.rglob("crash.txt"), *here.rglob("*.tmp"), *here.rglob(".staging")]
    assert_recovers(command, unharmed)


@pytest.mark.parametrize("size", [300, 20_000])
def test_a_failed_save_leaves_no_write_running(here, caplog, size):
    rng = np.random.default_rng(0)
    arrays = {f"/params/{i}": rng.random(200_000) for i in range(8)}
    for step in range(4):
        with files_limited_to(size), pytest.raises(WriteError, match="File too large"):
            save_checkpoint(
                here / f"saves/{step}", Checkpoint(arrays | {"/step": np.array(step)}, {})
            )
    save_checkpoint(here / "later", Checkpoint(arrays | {"/step": np.array(9)}, {}))
    gc.collect()  # An abandoned task complains when it is collected.
    assert not list(here.glob("saves/*/*"))
    assert not caplog.records


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_read_only_directory_is_named(here):
    as_a_user = []
    if os.geteuid() == 0:  # Root may write anywhere, until it gives that right up.
        as_a_user = [shutil.which("setpriv") or pytest.skip("run the tests as another user")]
        as_a_user += ["--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    script = "import json, sys; from benchharness.cli import app\n"
    script += "print([app.run(command) for command in json.loads(sys.argv[1])])"
    commands = [TRAIN, [*TRAIN, "--worker_id=2"], SWEEP, HESSIAN, REPORT]
    before, folders = files_under(here), [here, *here.glob("**/")]
    try:
        for folder in folders:
            folder.chmod(0o555)
        line = [*as_a_user, sys.executable, "-c", script, json.dumps(commands)]
        result = subprocess.run(line, capture_output=True, text=True, timeout=600)
    finally:
        for folder in folders:
            folder.chmod(0o755)
    assert result.stdout == "[2, 2, 2, 2, 2]\n", result.stderr
    assert result.stderr.count("error: cannot write to") == result.stderr.count("read-only") == 5
    assert files_under(here) == before


@pytest.mark.parametrize(
    ("command", "held"),
    [
        (SHARD, "study"),
        (SHARD, "study/.shards/0-of-1"),
        (SHARD, UNFINISHED),
        (HESSIAN, f"{FINISHED}/checkpoints/hessian"),
    ],
)
def test_a_second_writer_is_refused(here, unharmed, fails, command, held):
    shutil.copy(unharmed / "study/study.json", here / "study")  # So that it needs no migration.
    with writer_lock(here / held):
        before = saved(here)
        fails(command, 2, f"{held}. Wait for it")
    after = saved(here)
    if held == UNFINISHED:  # The sweep did get the study's own lock, and kept its source.
        for name in ("study_format_1.yaml", ".current"):
            del after[here / "study/study_source" / name]
    assert after == before
    assert_recovers(command, unharmed)


def test_a_shard_at_work_lets_in_other_shards_but_no_whole_sweep(here, fails):
    with writer_lock(here / "study", shared=True):
        fails(SWEEP, 2, "another run is writing to study")
        assert app.run(SHARD) == 0


def test_a_sweep_names_a_truncated_checkpoint_and_keeps_its_trial(here, from_step_0, fails):
    for file in (here / UNFINISHED).glob("latest/ckpt_5/**/d/*"):
        cut(file, 100)
    before = files_under(here / UNFINISHED)
    fails(SHARD, 1, "ckpt_5 is damaged")
    assert before.items() <= files_under(here / UNFINISHED).items()
    assert "Traceback" not in (here / UNFINISHED / "crash.txt").read_text()
    shutil.rmtree(here / UNFINISHED / "latest" / "ckpt_5")
    assert_recovers(SHARD, from_step_0)


def test_a_torn_row_that_the_checkpoint_would_skip_is_not_lost_silently(here, from_step_0, fails):
    cut(here / "1" / "measurements.csv", 40)
    before = saved(here)
    fails(TRAIN, 2, "measurements.csv is cut short")
    assert saved(here) == before
    shutil.rmtree(here / "1" / "latest" / "ckpt_10")
    with pytest.warns(UserWarning, match="is made again"):
        assert_recovers(TRAIN, from_step_0)


@pytest.mark.parametrize("command", [SWEEP, REPORT])
def test_a_finished_trial_with_a_torn_row_is_not_judged_by_the_one_before(here, fails, command):
    cut(here / FINISHED / "measurements.csv", 40)
    fails(command, 2, f"{FINISHED}/measurements.csv is cut short")


def test_a_last_row_without_its_line_break_still_counts(here, unharmed):
    for trial in ("1", FINISHED):
        cut(here / trial / "measurements.csv", 1)
    assert bh.load_measurements(FINISHED).global_step.max() == 10
    assert_recovers(TRAIN, unharmed)


def test_hessian_measures_a_torn_row_again_and_names_a_torn_spectrum(here, unharmed, fails):
    assert app.run(HESSIAN) == 0
    results = here / FINISHED / "checkpoints" / "hessian"
    cut(results / "measurements.csv", 5)
    with pytest.warns(UserWarning, match="is made again"):
        assert_recovers(HESSIAN, unharmed)
    cut(results / "step_10.npz", 100)
    (results / "spectrum.png").unlink()
    fails(HESSIAN, 2, "step_10.npz is damaged")
    assert list(pd.read_csv(results / "measurements.csv").step) == [10]
