"""An archive tells a reviewer nothing about who ran the study, or where."""

import base64
import dataclasses
import getpass
import json
import re
import socket
import zipfile

import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli.app import run
from benchharness.plan.manifest import Variation, folder_name
from benchharness.studies.provenance.anonymity import Anonymizer
from tests.analysis.support import plan, trial, write_study
from tests.studies.support import RATE, study_file
from tests.support import ROOT

USER, HOST, SECRET = "zelda", "hyrule-gpu7", "sk-0123secret"
SIZE = {"num_studies": 1, "num_seeds": 2, "num_trials": 2, "search": "halton"}
PLUGIN = f'''"""Written by {USER} on {HOST}."""
import optax
import benchharness as bh

NOTES = "/home/{USER}/notes.txt"

@bh.registry.optimizers.register("fussy")
def fussy(learning_rate, *, kind="plain"):
    return optax.sgd(learning_rate)
'''


@pytest.fixture(autouse=True)
def identity(monkeypatch, tmp_path):
    """Takes `tmp_path` first, since pytest names its folder after the user."""
    monkeypatch.setattr(socket, "gethostname", lambda: f"{HOST}.example.org")
    monkeypatch.setattr(getpass, "getuser", lambda: USER)


def every_byte(file):
    """The archive with its headers, each file in it, and the pictures inside the page."""
    with zipfile.ZipFile(file) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    pictures = re.findall(rb"base64,([^\"]+)", b"".join(contents.values()))
    decoded = b"".join(map(base64.b64decode, pictures))
    return contents | {"the archive": file.read_bytes(), "pictures": decoded}


def holders(contents, *words):
    return [
        (name, word)
        for name, content in contents.items()
        for word in words
        if word.encode() in content
    ]


@pytest.mark.slow
def test_no_byte_of_an_archive_holds_a_name_a_path_or_what_was_taken_back(tmp_path):
    home = tmp_path / USER / "my work"
    home.mkdir(parents=True)
    (home / "fussy.py").write_text(f"{PLUGIN}KEY = '{SECRET}'\n")
    (home / "keys.py").write_text(f"KEY = '{SECRET}'\n")
    (home / "recipe.json").write_text('{"batch_size": 32}')
    workload = {
        "hparam_file": str(home / "recipe.json"),
        "data_dir": str(home),
        "checkpoint_steps": [5],
    }
    fussy = {"hparam_overrides": {"optimizer": "fussy"}, "search_space": [{RATE: 0.1}, {RATE: 0.2}]}
    study = home / "study"
    bh.run_study(
        study_file(home, plugins=["fussy.py", "keys.py"], w=workload, a=fussy, **SIZE),
        study,
        phase="tune",
    )
    (study / "trials").rename(home / "old trials")  # Changed code must run again.
    (home / "fussy.py").write_text(PLUGIN)
    bh.run_study(
        study_file(home, plugins=[str(home / "fussy.py")], w=workload, a=fussy, **SIZE), study
    )
    (crashed := study / "trials/w/a/dropped-1").mkdir()
    (crashed / "crash.txt").write_text(f'File "{ROOT}/benchharness/x.py"\nOSError: {USER}@{HOST}\n')
    private = USER, HOST, SECRET, str(tmp_path), tmp_path.name, "my work", str(ROOT), "/home/"
    before = {str(file): file.read_bytes() for file in study.rglob("*") if file.is_file()}
    assert {word for _, word in holders(before, *private)} == set(private)

    assert run(["export", str(study), f"--output={tmp_path / 'out.zip'}"]) == 0
    contents = every_byte(tmp_path / "out.zip")
    private = (*private[:5], "my work/", *private[6:])  # The data folder keeps its last name.
    assert holders(contents, *private, "earlier/") == []
    assert json.loads(next(v for k, v in contents.items() if "placement" in k))["host"] == "host1"
    assert before == {str(file): file.read_bytes() for file in study.rglob("*") if file.is_file()}

    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        archive.extractall(tmp_path / "reviewer")
    copy = tmp_path / "reviewer/study"
    assert all((copy / folder).is_dir() for folder in pd.read_csv(copy / "trials.csv").trial_dir)
    assert run(["report", str(copy)]) == 0
    assert (copy / "comparisons.csv").read_text() == (study / "comparisons.csv").read_text()


def test_workloads_that_are_named_after_paths_stay_apart_and_keep_their_trials(tmp_path):
    manifest, paths = plan(trials=1, seeds=2), [f"/lab/{USER}/{n}/words" for n in ("é a", "b")]
    workloads = tuple(
        dataclasses.replace(
            manifest.workloads[0],
            name=f"w (tokenizer={path})",
            folder=folder_name(f"w (tokenizer={path})"),
            variation=Variation(workload="w", key="tokenizer", value=path),
        )
        for path in paths
    )
    study = tmp_path / "study"
    write_study(study, dataclasses.replace(manifest, workloads=workloads), lambda *_: trial(1))
    for workload, path in zip(workloads, paths, strict=True):
        for file in (study / "trials" / workload.folder).rglob("hparams.json"):
            file.write_text(json.dumps({"tokenizer": path, "frozen_params": ["/Dense_0/kernel"]}))
    with pytest.warns(UserWarning, match="has not kept its study file"):
        assert run(["export", str(study)]) == 0
    contents = every_byte(tmp_path / "study.zip")
    assert holders(contents, USER, "/lab/") == []
    with zipfile.ZipFile(tmp_path / "study.zip") as archive:
        archive.extractall(tmp_path / "reviewer")
    rows = bh.load_measurements(tmp_path / "reviewer/study")
    assert set(rows.tokenizer) == {"path1/words", "path2/words"}
    assert list(rows.workload) == [f"w (tokenizer={path})" for path in rows.tokenizer]
    assert set(rows.frozen_params) == {("/Dense_0/kernel",)}


def test_a_name_that_the_study_depends_on_stays_with_a_warning(tmp_path):
    write_study(tmp_path / "study", plan([USER, "b"], trials=1, seeds=2), lambda *_: trial(1))
    with pytest.warns(UserWarning) as caught:
        assert run(["export", str(tmp_path / "study")]) == 0
    assert str(caught[0].message).startswith(f"{USER} is the name of a user or a host")
    assert f"w,{USER},".encode() in every_byte(tmp_path / "study.zip")["study/summary.csv"]


def test_a_binary_file_loses_its_paths_and_keeps_its_length(tmp_path):
    content = b"\n\x20/home/zelda/corpus.txt\x12\xff"
    assert (
        Anonymizer(tmp_path, []).without_paths_in_binary(content)
        == b"\n " + b"x" * 22 + b"\x12\xff"
    )


def test_what_only_looks_like_a_path_stays(tmp_path):
    text = (
        "valid/loss, a /data, x = y /2, https://example.org/home/page, ../data/novels, /head/kernel"
    )
    assert Anonymizer(tmp_path, []).without_paths(text) == text
