"""A study keeps its source, and its archive gives the same report and the same numbers."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli.app import run
from benchharness.studies.provenance.source import keep_source
from benchharness.studies.spec.study_file import read_study
from tests.studies.support import RATE, STUDY, assert_same_study, study_file
from tests.support import ROOT, files_under

PLUGIN = """
import optax
import benchharness as bh
from exported_parts.numbers import BETA

@bh.registry.optimizers.register("exported")
def exported(learning_rate):
    return optax.sgd(learning_rate, BETA)
"""


@pytest.mark.slow
def test_an_archive_gives_the_same_report_and_when_rerun_the_same_numbers(tmp_path):
    author, study = tmp_path / "author", tmp_path / "results" / "my study"
    (author / "code/exported_parts").mkdir(parents=True)
    (author / "code/exported_parts/__init__.py").touch()
    (author / "code/exported_parts/numbers.py").write_text("BETA = 0.5\n")
    (author / "code/optimizer.py").write_text(PLUGIN)
    (author / "studies").mkdir()
    (author / "studies/space.json").write_text(json.dumps([{RATE: 0.05}, {RATE: 0.2}]))
    (author / "recipe.json").write_text('{"batch_size": 32}')
    file = study_file(
        author / "studies",
        plugins=["../code/optimizer.py"],
        w={"hparam_file": str(author / "recipe.json"), "checkpoint_steps": [5]},
        a={"hparam_overrides": {"optimizer": "exported"}, "search_space": "space.json"},
    )
    bh.run_study(file, study)
    (study / "private notes.txt").write_text("not for the reviewer")
    assert run(["export", str(study)]) == 0
    assert run(["export", str(study)]) == 2
    shutil.rmtree(author)

    with zipfile.ZipFile(tmp_path / "results/my study.zip") as archive:
        assert not [name for name in archive.namelist() if "ckpt_" in name or "private" in name]
        archive.extractall(tmp_path / "reviewer")
    copy = tmp_path / "reviewer/my study"
    (copy / "report.html").unlink()
    lines = (copy / "README.txt").read_text().splitlines()
    commands = [line for line in lines if line.startswith("    ") and "benchharness " in line][:2]
    for line in commands:
        line = line.replace("benchharness ", f"{sys.executable} -m benchharness ")
        result = subprocess.run(line, shell=True, cwd=copy, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    assert (copy / "report.html").read_text() == (study / "report.html").read_text()
    assert (copy / "comparisons.csv").read_text() == (study / "comparisons.csv").read_text()
    tables = [bh.load_measurements(folder) for folder in (study, copy / "rerun")]
    columns = ["algorithm", "rng_seed", "global_step", "train_cost", "test/ce_loss"]
    one, other = (t[columns].sort_values(columns, ignore_index=True) for t in tables)
    pd.testing.assert_frame_equal(one, other, check_exact=True)


@pytest.mark.usefixtures("blank_plots")
def test_a_dict_is_a_study_and_its_kept_copy_reruns_nothing(tmp_path):
    study = STUDY | {"seed": np.int64(0), "workloads": {"w": STUDY["workloads"]["w"]}}
    plan = bh.run_study(study, tmp_path / "dict", dry_run=True)
    assert not (tmp_path / "dict").exists()
    assert list(plan.algorithm) == list("aabb")
    assert [hparams["lr_hparams"]["base_lr"] for hparams in plan.hparams[2:]] == [1e30, 0.1]

    bh.run_study(study, tmp_path / "dict")
    assert all(Path(trial).is_dir() for trial in plan.trial_dir)
    bh.run_study(study_file(tmp_path), tmp_path / "file")
    assert_same_study(tmp_path / "dict", tmp_path / "file")
    before = files_under(tmp_path / "dict/trials")
    bh.run_study(tmp_path / "dict/study_source/study.yaml", tmp_path / "dict")
    assert files_under(tmp_path / "dict/trials") == before

    first = (tmp_path / "file.json").read_text()
    bh.run_study(study_file(tmp_path, description="Edited."), tmp_path / "file", phase="tune")
    source = tmp_path / "file/study_source"
    assert (source / "file.json").read_text() == (tmp_path / "file.json").read_text()
    assert [file.read_text() for file in source.glob("earlier/*")] == [first]
    with pytest.raises(bh.InputError, match="num_trails is not a known key"):
        bh.run_study(study | {"num_trails": 3}, tmp_path / "other", dry_run=True)


@pytest.mark.parametrize("named", ["words", "words/tokenizer.json"])
def test_a_tokenizer_is_found_beside_the_study_file_and_kept(tmp_path, named):
    (tmp_path / "words").mkdir()
    (tmp_path / "words/tokenizer.json").write_text("{}")
    study = read_study(study_file(tmp_path, w={"hparam_overrides": {"tokenizer": named}}))
    assert study.workloads[0].hparams["tokenizer"] == str(tmp_path / named)
    keep_source(tmp_path / "out", study, [])
    assert (tmp_path / "out/study_source/words/tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize("named", ["pieces.model", "sentencepiece_model"])
def test_so_is_a_sentencepiece_model(tmp_path, named):
    (tmp_path / named).write_text("pieces")
    study = read_study(study_file(tmp_path, w={"hparam_overrides": {"tokenizer": named}}))
    assert study.workloads[0].hparams["tokenizer"] == str(tmp_path / named)
    keep_source(tmp_path / "out", study, [])
    assert (tmp_path / "out/study_source" / named).read_text() == "pieces"


@pytest.mark.usefixtures("blank_plots")
def test_a_study_without_its_source_is_exported_with_a_warning(tmp_path):
    study, output = ROOT / "tests/stored/study_format_1", tmp_path / "new/study.zip"
    with pytest.warns(UserWarning) as caught:
        assert run(["export", str(study), f"--output={output}"]) == 0
    assert "2 of the study's trials have not finished" in str(caught[0].message)
    assert "has not kept its study file" in str(caught[1].message)
    shutil.unpack_archive(output, tmp_path)
    assert len(bh.load_measurements(tmp_path / study.name)) == len(bh.load_measurements(study))
