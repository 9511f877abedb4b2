"""The shipped study `algoperf`: its table, and its checks on small data in the real formats."""

import json
import re

import numpy as np
import pytest
import yaml

import benchharness as bh
from benchharness.bridges.algoperf.hparams import check_applicable
from benchharness.datasets.core.dataset import Location
from benchharness.hyperparameters.config import read_config
from benchharness.registry.plugins import load_plugins
from benchharness.studies.spec.study_file import read_study
from benchharness.training.inspection import model_cost
from tests.datasets.written_data import encode, photograph, prepare_from_catalog, write
from tests.datasets.written_pairs import write_wmt
from tests.datasets.written_recordings import write_fastmri, write_librispeech
from tests.datasets.written_workloads import as_text, click_rows
from tests.studies.support import planned
from tests.support import PLUGINS, ROOT

FILE = yaml.safe_load((ROOT / "experiments" / "algoperf.yaml").read_text())
PUBLISHED = {
    "criteo1tb": ("ce_loss", "below", 0.123735, 10_666, 262_144),
    "fastmri": ("ssim", "above", 0.723653, 18_094, 32),
    "imagenet_resnet": ("error_rate", "below", 0.22569, 195_999, 1024),
    "imagenet_vit": ("error_rate", "below", 0.22691, 167_999, 1024),
    "librispeech_conformer": ("wer", "below", 0.085884, 76_000, 256),
    "librispeech_deepspeech": ("wer", "below", 0.119936, 38_400, 256),
    "ogbg": ("average_precision", "above", 0.28098, 52_000, 512),
    "wmt": ("bleu", "above", 30.8491, 120_000, 128),
    "finewebedu_lm": ("perplexity", "below", 22.2995, 72_000, 64),
}


def test_the_study_has_the_published_targets_and_rules():
    study = read_study("algoperf")
    assert (study.num_studies, study.num_trials) == (3, 5)
    assert [workload.name for workload in study.workloads] == list(PUBLISHED)
    for workload in study.workloads:
        metric, mode, value, steps, batch_size = PUBLISHED[workload.name]
        target, options = workload.target, workload.options
        assert (target.metric, target.mode, target.value) == (f"valid/{metric}", mode, value)
        assert (target.objective, options.num_train_steps) == ("time", steps)
        assert options.early_stopping_target_name == target.metric
        assert (options.early_stopping_mode, options.early_stopping_target_value) == (mode, value)
        config = read_config(bh.build_hparams(hparam_file=workload.hparam_file))
        assert config.training.examples_per_step == batch_size


def config_of(name, overrides):
    recipe = FILE["workloads"][name]["hparam_file"]
    return read_config(bh.build_hparams(hparam_file=recipe, hparam_overrides=overrides))


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_algorithms_differ_only_in_their_optimizer(name):
    adamw, nadamw = (
        config_of(name, own["hparam_overrides"] | dict.fromkeys(own["search_space"], 0.5)).to_dict()
        for own in FILE["algorithms"].values()
    )
    assert adamw | {"optimizer": "nadamw"} == nadamw


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_submission_is_asked_for_the_workload_and_takes_the_docs_overrides(monkeypatch, name):
    load_plugins([PLUGINS / "adamw_submission.py"])
    page = (ROOT / "docs/how-to/algoperf.md").read_text()
    entry = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", page, re.S)[0])["algorithms"]["entry"]
    config = config_of(name, entry["hparam_overrides"] | {"optimizer": "adamw_submission"})
    submission = config.optimizer(None)
    monkeypatch.setattr(submission.module, "get_batch_size", {name: 3}.get)
    with pytest.warns(UserWarning, match="asks for 3"):
        check_applicable(submission, config)


def test_the_click_model_has_one_table_and_the_published_layers():
    interactions = 27 * 28 // 2
    layers = [13, 512, 256, 128], [128 + interactions, 1024, 1024, 512, 256, 1]
    dense = sum(np.dot(np.add(sizes[:-1], 1), sizes[1:]) for sizes in layers)
    config = read_config(bh.build_hparams(hparam_file="algoperf_criteo"))
    assert model_cost(config, Location())["num_params"] == 4_194_304 * 128 + dense


def write_clicks(folder):
    for day in (22, 23):
        write(folder / f"day_{day}", as_text(click_rows(seed=day), "\t").encode())


def write_photographs(folder):
    for split in ("train", "val"):
        for seed in range(2):
            write(folder / split / "n01440764" / f"{seed}.JPEG", encode(photograph(seed)))


def write_molecules(folder):
    records = [
        {
            "num_nodes": np.array([2]),
            "node_feat": np.zeros((2, 9), np.float32),
            "num_edges": np.array([1]),
            "edge_feat": np.zeros((1, 3), np.float32),
            "edge_index": np.array([[0, 1]]),
            "labels": np.full(128, label, np.float32),
        }
        for label in (0, 1)
    ]
    splits = dict.fromkeys(("train", "validation", "test"), records)
    prepare_from_catalog("ogbg_molpcba", folder, splits)


def write_tokens(folder):
    write(folder / "train.bin", np.arange(2000, dtype=np.uint16).tobytes())


SMALLER = {
    "criteo1tb": (write_clicks, {"shared_vocab_size": 64}),
    "fastmri": (write_fastmri, {"image_size": 16, "num_levels": 1}),
    "imagenet_resnet": (write_photographs, {"image_size": 32, "stage_depths": [1]}),
    "imagenet_vit": (write_photographs, {"image_size": 32, "num_layers": 1}),
    "librispeech_conformer": (write_librispeech, {"max_clip_seconds": 1, "num_layers": 1}),
    "librispeech_deepspeech": (write_librispeech, {"max_clip_seconds": 1, "num_layers": 1}),
    "ogbg": (write_molecules, {"num_message_passing_steps": 1}),
    "wmt": (write_wmt, {"tokenizer": "unigram:48", "num_layers": 1, "max_target_length": 24}),
    "finewebedu_lm": (write_tokens, {"num_layers": 1, "vocab_size": 2000, "max_target_length": 8}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.sampled("criteo1tb")
def test_a_smaller_copy_of_a_workload_passes_the_studys_checks(tmp_path, name):
    workload, (write_data, sizes) = FILE["workloads"][name], SMALLER[name]
    write_data(tmp_path / workload["data_dir"])
    smaller = workload | {"hparam_overrides": sizes | {"batch_size": 2}}
    (tmp_path / "study.json").write_text(json.dumps(FILE | {"workloads": {name: smaller}}))
    jobs = planned(tmp_path / "study.json").jobs("tune")
    assert len({job.path for job in jobs}) == len(FILE["algorithms"]) * 3 * 5
