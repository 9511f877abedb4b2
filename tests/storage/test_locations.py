"""URLs, unusual names and unusual file systems."""

import errno
import fcntl
import os
import stat
from pathlib import Path

import pytest

import benchharness as bh
from benchharness.cli import app
from tests.studies.support import planned, study_file
from tests.support import assert_same_trial, hparams, run


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "train --experiment_dir=az://bucket/run",
        "train --data_dir=s3://bucket/data",
        "train --external_checkpoint_path=hdfs://host/run",
        "train --hparam_file=gs://bucket/a.json",
        "train --plugin=gs://bucket/a.py",
        'train --hparam_overrides={"teacher_checkpoint":"az://bucket/run"}',
        "sweep quickstart --experiment_dir=az://bucket/run",
        "sweep gs://bucket/study.yaml",
        "eval file:///run",
        "hessian --checkpoint_dir=az://bucket/run",
        "report az://bucket/run",
        "report . --output_dir=az://bucket/run",
        "score gs://bucket/times.csv",
    ],
)
def test_any_url_but_a_directory_in_a_bucket_is_refused_by_every_command(tmp_path, line, capsys):
    assert app.run(line.split()) == 2
    assert "Mount the bucket" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["az://bucket/run", Path("az://bucket") / "run"])
def test_a_url_is_refused_in_python_and_in_a_study_file(tmp_path, url):
    for call in (
        lambda: run(hparams(), url),
        lambda: bh.run_study("quickstart", url),
        lambda: bh.load_checkpoint(url),
        lambda: bh.load_measurements(url),
        lambda: planned(study_file(tmp_path, w={"data_dir": str(url)})),
    ):
        with pytest.raises(bh.InputError, match="Mount the bucket"):
            call()
    assert list(tmp_path.iterdir()) == [tmp_path / "file.json"]


def test_a_url_in_tfds_data_dir_does_not_stop_a_trial_that_needs_no_files(monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", "gs://bucket/data")
    with pytest.warns(UserWarning, match="TFDS_DATA_DIR is the URL"):
        assert run(hparams(), "trial", num_train_steps=1)


@pytest.mark.parametrize("name", ["a\\b", "é %41?#|[*]{x}:", "a/../b", "a.__lock"])
def test_a_trial_resumes_in_a_directory_of_any_name(tmp_path, name):
    (tmp_path / "a").mkdir()
    hps = hparams(rng_seed=1)
    for trial, steps in (("plain", 2), (name, 1), (name, 2)):
        run(hps, trial, num_train_steps=steps, eval_frequency=1)
    assert_same_trial("plain", name)
    assert not list((tmp_path / "a").iterdir())


@pytest.mark.parametrize("number", [524, errno.EINVAL, errno.ENOSYS])
def test_a_file_system_without_locks_or_flushing_of_folders_is_tolerated(monkeypatch, number):
    def unsupported(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(
        os, "fsync", lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode) and unsupported()
    )
    with pytest.warns(UserWarning, match="has no locks"):
        run(hparams(), "trial", num_train_steps=1)
    assert bh.load_checkpoint("trial")["global_step"] == 1
