"""Targets for what other runs left: weights, checkpoints, final losses and exported studies."""

import functools
import json
import shutil
import sys
import zipfile

import jax
import numpy as np
import safetensors.numpy
import torch

import benchharness as bh
from benchharness.analysis.report.study_page import study_page
from benchharness.analysis.statistics.scaling.losses_file import read_losses, speedups_of
from benchharness.bridges.algoperf.saving import StateCodec
from benchharness.bridges.pytorch import saving
from benchharness.hyperparameters.config import read_config
from benchharness.models.pretrained.importing import import_variables
from benchharness.params.paths import by_path
from benchharness.plan.manifest import read_manifest
from benchharness.results.study_results import check_has_target, load_results
from benchharness.storage.checkpoints import Checkpoint, read_checkpoint, save_checkpoint
from benchharness.studies.provenance.archive import export_study
from tests.analysis.support import plan, retests, write_study
from tests.datasets.written_data import write
from tests.datasets.written_workloads import as_text
from tests.fuzzing.damage import damage, damage_any_file, damaged_bytes, damaged_values
from tests.models import test_pretrained_llama as llama
from tests.support import ROOT, hparams

STORED = ROOT / "tests" / "stored"
LOSSES = [
    [name, "small", budget, round(factor * budget**-0.3 + seed / 100, 4), seed]
    for name, factor in (("adam", 20), ("mine", 19))
    for budget in (100, 200, 400, 800)
    for seed in range(2)
]


@functools.cache
def _llama():
    config = read_config(hparams(model="llama", dataset="text", rope_base=500, **llama.HPARAMS))
    spec = bh.DataSpec(input_shape=(4,), output_shape=(4, 256), input_kind="tokens")
    module, tokens = config.model(spec), np.zeros((1, 4), np.int32)
    return module, jax.eval_shape(lambda: module.init(jax.random.key(0), tokens, train=False))


def weights(folder, rng):
    """Only the header is damaged: safetensors has no checksum on its values."""
    tensors = {name: tensor.astype(np.float32) for name, tensor in llama.TENSORS.items()}
    good = safetensors.numpy.save(tensors)
    end = 8 + int.from_bytes(good[:8], "little")
    write(folder / "config.json", json.dumps(llama.CONFIG).encode())
    expected = import_variables(write(folder / "a.safetensors", good), "llama", *_llama())
    start = damaged_bytes(good[:end], rng)
    if rng.random() < 0.6:
        header = json.loads(good[8:end])
        if rng.random() < 0.3:
            header[rng.choice(list(header))]["dtype"] = rng.choice(["F32", "I32", "F16", "F8_E5M2"])
        else:
            header = damaged_values(header, rng)
        text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
        start = len(text).to_bytes(8, "little") + text
    found = import_variables(
        write(folder / "a.safetensors", start + good[end:]), "llama", *_llama()
    )
    np.testing.assert_equal(by_path(found), by_path(expected))


def weights_config(folder, rng):
    config = llama.CONFIG | {"rope_scaling": {"type": "default"}, "rms_norm_eps": 1e-5}
    file = write(folder / "config.json", json.dumps(config).encode())
    damage(file, rng)
    path = write(folder / "model.safetensors", safetensors.numpy.save(llama.TENSORS))
    import_variables(path, "llama", *_llama())
    accepted = json.loads(file.read_text("latin-1").removeprefix("ï»¿"))
    assert accepted["rope_theta"] == 500 and accepted.get("num_hidden_layers") in (1, None)


def _torch_state():
    param = torch.nn.Parameter(torch.ones(2, 3))
    optimizer, param.grad = torch.optim.AdamW([param]), torch.ones(2, 3)
    optimizer.step()
    return saving.to_arrays([optimizer], [param])


def _submission_state():
    state = {"moments": [np.arange(6.0).reshape(2, 3)], "count": 3}
    layout, arrays = StateCodec(state, sys.modules[__name__]).encode(state)
    return arrays | {"/optimizer_state/json": np.frombuffer(json.dumps(layout).encode(), np.uint8)}


def bridge_checkpoint(folder, rng):
    """The JSON that describes a foreign optimizer's state is under the checkpoint's checksum."""
    arrays = rng.choice([_torch_state, _submission_state])() | {"/step": np.array(1, np.int32)}
    save_checkpoint(folder, Checkpoint(arrays, {"train_time": 0.5}))
    damage_any_file(folder, rng)
    found = read_checkpoint(folder / "ckpt_1")
    np.testing.assert_equal((found.arrays, found.progress), (arrays, {"train_time": 0.5}))


@functools.cache
def _sharded():
    return read_checkpoint(STORED / "trial_format_2_sharded/latest/ckpt_10")


def sharded_checkpoint(folder, rng):
    good = _sharded()
    copy = shutil.copytree(good.path, folder / "ckpt_10")
    if rng.random() < 0.5:
        damage(copy / "process_0.json", rng)
    else:
        damage_any_file(copy, rng)
    found = read_checkpoint(copy)
    np.testing.assert_equal((found.arrays, found.progress), (good.arrays, good.progress))


def final_losses(folder, rng):
    rows = [["algorithm", "scale", "budget", "loss", "seed"], *map(list, LOSSES)]
    if rng.random() < 0.4:
        extreme = rng.choice([1e308, -1e308, 1e-320, 1e200, 1e-200, 1e30, 0, -1, 100.0000000001])
        rng.choice(rows[1:])[rng.choice([2, 3])] = extreme
        content = as_text(rows, ",").encode()
    else:
        content = damaged_bytes(as_text(rows, rng.choice("\t,;")).encode(), rng)
    table = read_losses(write(folder / "losses.csv", content))
    found = speedups_of(table, "adam")
    assert np.isfinite(found["loss"]).all() and not (found["speedup"] < 0).any()
    assert not (found["ci_low"] > found["speedup"]).any()
    assert not (found["ci_high"] < found["speedup"]).any()
    assert len(found) == len(table.groupby(["algorithm", "scale", "budget"]))


def exported_study(folder, rng):
    """A reviewer's unpacked copy, reported and exported again. It never takes in outside files."""
    study = folder / "study"
    if rng.random() < 0.5:
        shutil.copytree(STORED / "study_format_2", study, ignore=shutil.ignore_patterns("latest"))
    else:
        write_study(study, plan(seeds=2), retests(a=[1, 1.1], b=[2, 2.3]))
        place = {"host": "a", "gpus": "", "began": 1.5, "ended": 2.5}
        write(min(study.glob("trials/*/*/*")) / "placement.json", json.dumps(place).encode())
    write(folder / "private.txt", b"private")
    write(study / "plots" / ".report", b"report.html\n../private.txt")
    if rng.random() < 0.4:
        damage(study / "study.json", rng)
    else:
        damage_any_file(study, rng)
    results = load_results(study, read_manifest(study))
    for run in results.runs:
        check_has_target(run.workload.target, run.record)
    study_page(results)
    with zipfile.ZipFile(export_study(study, None)) as archive:
        assert not [name for name in archive.namelist() if "private" in name]
        assert archive.read("study/study.json") == (study / "study.json").read_bytes()


SLOW = [bridge_checkpoint, exported_study]
TARGETS = [weights, weights_config, sharded_checkpoint, final_losses, *SLOW]
