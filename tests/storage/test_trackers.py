"""The real clients of W&B (offline) and MLflow (a local store)."""

import contextlib
import importlib.util
import json
import signal
import socket
import sqlite3
import struct
import threading

import pytest

import benchharness as bh
from benchharness.storage.trackers import background, mlflow_run
from tests.studies.support import study_file
from tests.support import PLUGINS, command, forked, hparams, rows, run

pytestmark = pytest.mark.slow

READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
print(json.dumps([
    [run.info.run_name, run.data.params["optimizer"], [
        [metric.step, metric.value]
        for metric in client.get_metric_history(run.info.run_id, "valid/ce_loss")
    ]]
    for run in runs
]))
"""
# Waits for the trackers, so that the kill comes after rows that the checkpoint does not have.
SLOW_REPORTS = """
import time
from benchharness.storage.trackers.background import InBackground

append = InBackground.append

def append_and_wait(self, report):
    sent = self._num_sent
    append(self, report)
    while self._num_sent == sent and self._thread.is_alive():
        time.sleep(0.01)

InBackground.append = append_and_wait
"""


@pytest.fixture
def env(tmp_path):
    return {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "WANDB_MODE": "offline",
        "HOME": str(tmp_path),
    }


def mlflow_runs(env):
    result = forked("-c", READ_MLFLOW, env=env | {"MLFLOW_DISABLE_TELEMETRY": "true"})
    assert result.returncode == 0, result.stderr
    return {
        name: (optimizer, sorted(points)) for name, optimizer, points in json.loads(result.stdout)
    }


def wandb_history(trial):
    """Reads the run's one file, which is a LevelDB log of W&B's records."""
    from wandb.proto.wandb_internal_pb2 import Record

    [file] = trial.glob("wandb/offline-run-*/*.wandb")
    content, position, pending, history = file.read_bytes(), 7, b"", []
    while position + 7 <= len(content):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # A whole record, or its last part.
            record, pending = Record.FromString(pending), b""
            items = {
                i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item
            }
            history += [[items["_step"], items["valid/ce_loss"]]] if items else []
    return history


def stored(trial):
    return [[int(row["global_step"]), float(row["valid/ce_loss"])] for row in rows(trial)]


def test_a_killed_trial_stays_one_run_with_each_step_once(tmp_path, env, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    (plugin := tmp_path / "slow_reports.py").write_text(SLOW_REPORTS)
    flags = [
        "train",
        f"--experiment_dir={tmp_path / 'runs'}",
        "--tracker=wandb",
        "--tracker=mlflow",
    ]
    flags += ["--num_train_steps=20", "--eval_frequency=2", "--checkpoint_steps=6"]
    flags += [f"--plugin={plugin}", f"--plugin={PLUGINS / 'self_signalling.py'}"]
    killed = command(*flags, env=env | {"STOP_AT": "SIGKILL training 13"})
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as store:
        sent = store.execute("SELECT step FROM metrics WHERE key = 'valid/ce_loss'").fetchall()
    assert sorted(step for (step,) in sent) == [2, 4, 6, 8, 10, 12]

    resumed = command(*flags, env=env)
    assert resumed.returncode == 0, resumed.stderr
    assert "from step 6" in resumed.stderr
    assert "warning" not in resumed.stderr
    expected = stored(tmp_path / "runs/1")
    assert len(expected) == 10
    assert mlflow_runs(env) == {"runs/1": ("momentum", expected)}
    assert wandb_history(tmp_path / "runs/1") == expected


@pytest.mark.exhaustive
def test_each_trial_of_a_packed_study_is_a_run_and_a_tracker_reruns_nothing(tmp_path, env):
    flags = "sweep", study_file(tmp_path, pack=2), f"--experiment_dir={tmp_path / 'study'}"
    result = command(*flags, "--tracker=wandb", "--tracker=mlflow", env=env)
    assert result.returncode == 0, result.stderr
    assert "gets no more reports" not in result.stderr
    trials, runs = list(tmp_path.glob("study/trials/*/*/*")), mlflow_runs(env)
    assert len(runs) == len(trials) == 8
    for trial in (trial for trial in trials if (trial / "measurements.csv").exists()):
        assert runs["/".join(trial.parts[-3:])][1] == wandb_history(trial) == stored(trial)
    assert "tune: 0 of 4 trials to run" in command(*flags, env=env).stderr


@pytest.mark.exhaustive
def test_a_server_that_is_down_costs_a_warning(tmp_path, env):
    with socket.create_server(("127.0.0.1", 0)) as server:
        uri = f"http://127.0.0.1:{server.getsockname()[1]}"
    env |= {"MLFLOW_TRACKING_URI": uri, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    flags = f"--experiment_dir={tmp_path}", "--num_train_steps=20", "--tracker=mlflow"
    result = command("train", *flags, env=env)
    assert result.returncode == 0
    assert result.stderr.count("warning: the tracker mlflow gets no more reports") == 1
    assert len(rows(tmp_path / "1")) == 10


def test_a_tracker_that_hangs_does_not_hold_up_training(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(mlflow_run, "Run", lambda trial: released.wait())
    monkeypatch.setattr(background, "_PATIENCE_SECS", 0.1)
    with pytest.warns(UserWarning, match="it did not answer"):
        assert len(run(hparams(), tmp_path, num_train_steps=20, tracker="mlflow")) == 10
    released.set()


def test_an_unknown_or_missing_tracker_is_refused_before_any_work(tmp_path, monkeypatch):
    with pytest.raises(bh.InputError, match="wandb"):
        run(hparams(), tmp_path, tracker="wnb")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(bh.InputError, match="needs benchharness's extra wandb"):
        run(hparams(), tmp_path, tracker="wandb")
    assert not list(tmp_path.iterdir())
