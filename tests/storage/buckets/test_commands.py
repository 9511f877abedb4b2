"""Each command and function gives in a bucket what it gives on a disk."""

import json
import shutil
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import benchharness as bh
from benchharness.analysis.report.page import Page
from benchharness.analysis.report.writing import was_reported, write_placeholder
from benchharness.cli import app
from benchharness.storage.buckets import folders
from tests.storage.buckets.server import KEY_ID, SECRET
from tests.studies.support import formula_study, study_file
from tests.support import assert_same_trial, hparams, run

STEPS = {"num_train_steps": 4, "eval_frequency": 1, "checkpoint_frequency_secs": 0}
SMALL = {"num_trials": 2, "num_studies": 1, "num_seeds": 1}


def arrays_among(keys):
    return {key.partition("/ckpt_")[2][0] for key in keys if "/ckpt_" in key and "progr" not in key}


@pytest.mark.sampled("s3")
def test_a_trial_goes_on_from_the_bucket_and_readers_fetch_only_what_they_need(
    server, bucket, tmp_path, capsys
):
    hps, url = hparams(rng_seed=1), f"{bucket}/é %41#[*]/1"
    run(hps, "plain", **STEPS)
    for report in bh.train(hps, url, **STEPS, checkpoint_steps=[1]):
        if report["global_step"] == 2:
            break
    assert not [*(tmp_path / "cache").rglob("*.json")]
    assert [row["global_step"] for row in run(hps, url, **STEPS)] == [3, 4]
    copy = server.save("é %41#[*]/1", tmp_path / "copy")
    assert_same_trial("plain", copy)
    saved = sorted(str(path.relative_to(copy)) for path in copy.glob("*/ckpt_*"))
    assert saved == ["checkpoints/ckpt_1", "latest/ckpt_3", "latest/ckpt_4"]

    server.downloads.clear()
    table = bh.load_measurements(url, bucket)
    assert table[["global_step", "trial_dir"]].values.tolist() == [[n, url] for n in (1, 2, 3, 4)]
    assert not arrays_among(server.downloads)
    np.testing.assert_equal(bh.load_checkpoint(Path(url)), bh.load_checkpoint("plain"))
    assert arrays_among(server.downloads) == {"4"}
    assert bh.load_checkpoint(f"{url}/checkpoints/ckpt_1")["global_step"] == 1
    assert app.run(["eval", url]) == 0
    assert json.loads(capsys.readouterr().out)["valid/ce_loss"] == table["valid/ce_loss"].iloc[-1]
    for _ in range(2):
        run(hps, "later", **STEPS, external_checkpoint_path=f"{url}/checkpoints")
    assert bh.load_checkpoint("later")["global_step"] == 4


def test_train_names_the_url(server, capsys):
    line = ["train", "--experiment_dir=s3://bucket/a", "--num_train_steps=2"]
    assert app.run(line) == 0
    assert not [key for key, content in server.history if b"/cache/" in (content or b"")]
    out, err = capsys.readouterr()
    assert json.loads(out)["trial_dir"] == "s3://bucket/a/1"
    assert "s3://bucket/a/1: starting" in err
    assert app.run([*line, '--hparam_overrides={"batch_size": 7}']) == 2
    assert "s3://bucket/a/1 holds a trial with other hparams" in capsys.readouterr().err
    assert app.run(["train", "--experiment_dir=s3://bucket/a/1"]) == 2
    assert "the folder above it, s3://bucket/a." in capsys.readouterr().err


@pytest.mark.exhaustive
def test_curvature_is_the_same_and_is_stored(server, tmp_path):
    run(hparams(), "s3://bucket/a/1", num_train_steps=2)
    settings = {"num_batches": 1, "num_lanczos_steps": 3}
    expected = bh.eval_checkpoints(server.save("a/1", tmp_path / "copy"), settings)
    pd.testing.assert_frame_equal(bh.eval_checkpoints("s3://bucket/a/1/latest", settings), expected)
    assert "a/1/checkpoints/hessian/step_2.npz" in server.objects
    assert not [key for key, content in server.objects.items() if SECRET.encode() in content]


@pytest.mark.usefixtures("blank_plots")
def test_a_study_is_run_reused_reported_and_exported(server, tmp_path, capsys):
    study = formula_study(**SMALL)

    def summary(study, directory):
        return bh.run_study(study, directory).drop(columns="seconds_per_step")

    expected = summary(study, "plain")
    assert len(bh.run_study(study, "gs://bucket/a", dry_run=True)) and not server.history
    pd.testing.assert_frame_equal(summary(study, "gs://bucket/a"), expected)
    trials = pd.read_csv(server.save("a", tmp_path / "copy") / "trials.csv")
    assert trials.trial_dir.str.startswith("gs://bucket/a/trials/").all()
    assert not [key for key, content in server.objects.items() if b"/cache/" in content]

    pd.testing.assert_frame_equal(summary(study | {"reuse": "gs://bucket"}, "again"), expected)
    placements = [json.loads(file.read_text()) for file in Path("again").rglob("placement.json")]
    assert placements and all(each["reused"] for each in placements)

    page = server.objects.pop("a/report.html")
    assert app.run(["report", "gs://bucket/a"]) == 0
    assert capsys.readouterr().out.endswith("gs://bucket/a/report.html\n")
    assert server.objects["a/report.html"] == page
    assert app.run(["report", "plain", "--output_dir=s3://bucket/b"]) == 0
    assert server.objects["b/summary.csv"] == Path("plain/summary.csv").read_bytes()

    assert app.run(["export", "gs://bucket/a"]) == 0
    assert "a/study.json" in zipfile.ZipFile("a.zip").namelist()
    for code in (0, 2):  # It does not overwrite.
        assert app.run(["export", "gs://bucket/a", "--output=gs://bucket/out/a.zip"]) == code
    assert zipfile.ZipFile(server.save("out", tmp_path / "out") / "a.zip").testzip() is None


def test_status_tells_that_a_study_has_stopped_and_a_browser_shows_its_page(server, bucket, capsys):
    bh.run_study(formula_study(**SMALL), "plain", phase="tune")
    with folders.writing(Path(bucket, "a")) as local:
        shutil.copytree("plain", local)
        (local / "report.html").write_text("<p>")
    assert server.types["a/report.html"] == "text/html"
    for age in (0, 7200):
        server.times = dict.fromkeys(server.objects, time.time() - age)
        assert app.run(["status", f"{bucket}/a"]) == 0
        assert ("may have stopped" in capsys.readouterr().out) == bool(age)


@pytest.mark.usefixtures("blank_plots")
def test_a_look_at_a_running_studys_results_is_remembered(server, monkeypatch):
    url, page = Path("gs://bucket/a"), Page(title="Running", introduction="", sections=[])
    bh.run_study(formula_study(**SMALL), url, phase="tune")
    with folders.writing(url) as local:
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(folders, "_open", [])
            assert app.run(["report", str(url)]) == 0
        write_placeholder(local, page)
    with folders.reading(url) as local:
        assert "no results yet" in (local / "report.html").read_text() and was_reported(local)


@pytest.mark.exhaustive
def test_a_teacher_in_a_bucket_teaches_the_same(server, tmp_path):
    run(hparams(), "gs://bucket/1", **STEPS)
    for name, teacher in (("a", "gs://bucket/1"), ("b", server.save("1", tmp_path / "copy"))):
        for steps in (1, 2):
            run(hparams(rng_seed=1, teacher_checkpoint=teacher), name, num_train_steps=steps)
    assert_same_trial("a", "b")


@pytest.mark.exhaustive
@pytest.mark.usefixtures("blank_plots")
def test_a_reused_trial_brings_its_checkpoint_and_is_explained(server, tmp_path):
    file = study_file(tmp_path, **SMALL)
    bh.run_study(file, "s3://bucket/a")
    server.downloads.clear()
    assert app.run(["sweep", str(file), "--experiment_dir=s3://bucket/a"]) == 0
    assert not arrays_among(server.downloads)
    bh.run_study(file, "gs://bucket/b", reuse="s3://bucket/a")
    trials = pd.read_csv(server.save("b", tmp_path / "b") / "trials.csv")
    url = trials.query("phase == 'retest'").trial_dir.iloc[0]
    np.testing.assert_equal(
        bh.load_checkpoint(url), bh.load_checkpoint(url.replace("/b/", "/a/", 1))
    )
    assert app.run(["explain", "gs://bucket/b"]) == 0
    assert len([key for key in server.below("b/explain/")[0] if key.endswith(".csv")]) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --experiment_dir={}-not/a", "the bucket {}-not does not exist"),
        ("sweep quickstart --experiment_dir={}-not", "the bucket {}-not does not exist"),
        ("compare sgd --dataset=digits --experiment_dir={}-not/a", "the bucket {}-not does not"),
        ("report {}-not/a", "the bucket {}-not does not exist"),
        ("report {}/a", "{}/a does not exist"),
        ("hessian --checkpoint_dir={}/a", "{}/a does not exist"),
        ("train --experiment_dir={}/a --num_processes=2", "a file system they share"),
        ("sweep quickstart --experiment_dir={}/a --phase=tune --shard=0/2", "on one machine"),
        ("train --experiment_dir={}/a/../b", "no `..`"),
        (f"train --experiment_dir={{}}/a?token={SECRET}", "without credentials"),
        (f"report s3://{KEY_ID}:{SECRET}/x@bucket/a", "without credentials"),
        (f"train --data_dir=s3://{KEY_ID}:{SECRET}/x@bucket/a?{SECRET}", "URL s3://bucket/a,"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(server, bucket, line, message, capsys):
    assert app.run(line.format(bucket).split()) == 2
    said = capsys.readouterr().err
    assert message.format(bucket) in said and SECRET not in said
    assert not server.history and {path.name for path in Path().iterdir()} <= {"cache"}


def test_missing_or_refused_credentials_are_named_and_not_repeated(
    server, bucket, monkeypatch, capsys, caplog
):
    line = ["train", f"--experiment_dir={bucket}/a"]
    server.failure = 403  # S3's answer quotes the request's key and signature.
    assert app.run(line) == 2
    server.failure = 401
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert app.run(line) == 2
    said = capsys.readouterr().err + caplog.text
    assert said.count("the credentials are missing") == 2 and KEY_ID not in said
