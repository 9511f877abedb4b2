"""A trial that cannot fit is refused before it allocates or writes anything."""

import json

import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.runtime import memory
from tests.support import hparams, run


@pytest.fixture(autouse=True)
def eight_gigabytes(monkeypatch):
    monkeypatch.setenv(memory.LIMIT_VARIABLE, "8")


@pytest.mark.parametrize(
    ("overrides", "parts"),
    [
        ({"hid_sizes": [100_000, 100_000]}, ["40.0 GB", "hid_sizes ([100000, 100000])"]),
        ({"hid_sizes": [30_000, 30_000], "optimizer": "adam"}, ["10.8 GB", "optimizer state"]),
        ({"batch_size": 10**9}, ["260.0 GB", "batch_size (1,000,000,000)"]),
        ({"batch_size": 2 * 10**7, "hid_sizes": [8 * 10**6]}, ["its state and one step's data"]),
        ({"total_accumulated_batch_size": 128 * 10**7}, ["total_accumulated_batch_size (1,280"]),
        ({"batch_size": 10**6, "hid_sizes": [10_000]}, ["activations", "batch_size (1,000,000)"]),
        ({"dataset": "noisy_stream", "batch_size": 10**10}, ["batch_size (10,000,000,000)"]),
    ],
    ids=str,
)
def test_the_message_has_both_sizes_and_the_hparam(tmp_path, capsys, overrides, parts):
    flags = f"--hparam_overrides={json.dumps(overrides)}", f"--experiment_dir={tmp_path / 'run'}"
    assert app.run(["train", *flags]) == 2
    message = capsys.readouterr().err
    assert all(part in message for part in [*parts, "each device has 8.0 GB"]), message
    assert not (tmp_path / "run").exists()


def test_an_example_too_large_to_read_is_refused(tmp_path):
    (path := tmp_path / "a.txt").write_text("some text" * 9)
    overrides = {"max_target_length": 10**12}
    hps = bh.build_hparams(model="transformer", dataset="text", hparam_overrides=overrides)
    with pytest.raises(bh.InputError, match=r"has 8\.0 GB\. Lower max_target_length \(10+\)"):
        run(hps, tmp_path / "run", data_dir=path)


def test_a_dataset_too_large_for_the_host_is_refused(tmp_path):
    hps = bh.build_hparams(dataset="fake", hparam_overrides={"train_size": 10**17})
    with pytest.raises(bh.InputError, match="fake does not fit in the host's memory"):
        run(hps, tmp_path)


@pytest.mark.exhaustive
def test_an_evaluation_that_cannot_fit_is_refused_too(tmp_path, monkeypatch):
    monkeypatch.setenv(memory.LIMIT_VARIABLE, "0.02")
    hps = hparams(hid_sizes=[5000], batch_size=4)
    with pytest.raises(bh.InputError, match="eval_batch_size"):
        run(hps, tmp_path, num_train_steps=1, eval_batch_size=1000)
    assert len(run(hps, tmp_path, num_train_steps=1, eval_batch_size=100)) == 1


@pytest.mark.usefixtures("blank_plots")
def test_in_a_study_only_that_point_fails(tmp_path):
    workload = {"num_train_steps": 2, "target": {"metric": "valid/ce_loss", "mode": "below"}}
    points = [{"hid_sizes": [100_000, 100_000]}, {"hid_sizes": [20, 10]}]
    study = {
        "num_studies": 1,
        "num_seeds": 1,
        "workloads": {"w": workload},
        "algorithms": {"a": {"search_space": points}},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    with pytest.warns(UserWarning, match=r"1 of the trials crashed.*needs 40\.0 GB"):
        bh.run_study(tmp_path / "study.yaml", tmp_path / "run")
    assert list(pd.read_csv(tmp_path / "run" / "trials.csv").status) == ["crashed", "done", "done"]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step\n", {"job/memory.max": "4000\n", "job/step/memory.max": "max\n"}),
        ("3:cpu:/x\n2:memory:/job/step\n", {"memory/job/memory.limit_in_bytes": "4000\n"}),
    ],
)
def test_the_limit_of_a_job_or_container_counts(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.cgroup_limits(tmp_path) == [4000]


@pytest.mark.parametrize("limit", ["lots", "nan", "0", "-8"])
def test_a_limit_must_be_a_positive_number(monkeypatch, limit):
    monkeypatch.setenv(memory.LIMIT_VARIABLE, limit)
    with pytest.raises(bh.InputError, match="must be a positive number"):
        memory.device_bytes()
