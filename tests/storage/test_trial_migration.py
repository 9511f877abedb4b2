"""Trials of formats 1 and 2. `test_promises.py` compares their numbers with the releases' own."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import benchharness as bh
from benchharness.cli import app
from benchharness.datasets.core import copies
from benchharness.registry.plugins import load_plugins
from benchharness.storage import trial as trial_module
from benchharness.storage.migrations.trial import FORMER_DEFAULTS, migrate_hparams
from benchharness.training.saved_trial import evaluate_checkpoint
from tests.support import PLUGINS, ROOT, assert_same_trial, files_under, hparams, run

pytestmark = pytest.mark.filterwarnings("ignore:.*goes on with other")

STORED_OPTIONS = {"num_train_steps": 20, "eval_frequency": 5}
SHORT = {"num_train_steps": 2, "eval_frequency": 1}


def stored(tmp_path, version):
    return shutil.copytree(ROOT / f"tests/stored/trial_format_{version}", tmp_path / "1")


def read(file):
    return json.loads(file.read_text())


def own_hparams(trial):
    return bh.build_hparams(hparam_file=trial / "hparams.json")


@pytest.mark.parametrize("version", [1, "1_muon", 2, 3])
@pytest.mark.sampled("1_muon")
def test_a_stored_trial_is_evaluated_and_measured_without_being_rewritten(tmp_path, version):
    trial = stored(tmp_path, version)
    before, last = files_under(trial), bh.load_measurements(trial).iloc[-1]
    found = evaluate_checkpoint(trial)["valid/ce_loss"]
    assert found == pytest.approx(last["valid/ce_loss"], rel=1e-3)
    assert bh.eval_checkpoints(trial, {"num_lanczos_steps": 4})["max_eig_hess"].item() > 0
    after = files_under(trial)
    assert {path: after[path] for path in before} == before


def test_todays_defaults_are_refused_with_the_way_to_go_on(tmp_path):
    trial = stored(tmp_path, "1_muon")
    before = read(trial / "hparams.json")
    with pytest.raises(bh.InputError, match=r"beta2 is 0\.999 there, 0\.95 here") as refusal:
        run(hparams(**before | {"opt_hparams": {}}), trial, **STORED_OPTIONS)
    assert read(trial / "hparams.json") == before
    assert read(trial / "meta_data.json")["format_version"] == 1
    (flag,) = (word for word in str(refusal.value).split() if word.startswith("--hparam_file="))

    flags = [f"--{name}={value}" for name, value in STORED_OPTIONS.items()]
    assert app.run(["train", f"--experiment_dir={tmp_path}", flag, *flags]) == 0
    assert read(trial / "meta_data.json")["format_version"] == 3
    assert read(trial / "hparams.json")["opt_hparams"]["bias_correction"] is True


def test_a_migration_that_is_cut_short_leaves_a_trial_that_goes_on(tmp_path, monkeypatch):
    trial, write = stored(tmp_path, "1_muon"), trial_module.write_json
    unbroken = shutil.copytree(trial, tmp_path / "unbroken")

    def only_hparams(path, content):
        if path.name != "hparams.json":
            raise RuntimeError("killed")
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        patch.setattr(trial_module, "write_json", only_hparams)
        run(own_hparams(trial), trial, **STORED_OPTIONS)
    assert read(trial / "meta_data.json")["format_version"] == 1
    for path in (trial, unbroken):
        run(own_hparams(path), path, **STORED_OPTIONS)
    assert_same_trial(trial, unbroken)


@pytest.mark.parametrize("name", FORMER_DEFAULTS)
def test_only_what_is_missing_gets_its_former_default(name):
    bare = hparams(optimizer=name).to_dict() | {"opt_hparams": {}}
    former = hparams(**migrate_hparams(bare)).to_dict()
    present = hparams(optimizer=name).to_dict()
    changed = {k for k, v in former["opt_hparams"].items() if v != present["opt_hparams"][k]}
    assert changed == FORMER_DEFAULTS[name].keys()
    assert hparams(**migrate_hparams(present)).to_dict() == present


def test_blocks_that_the_papers_soap_ignored_do_not_lock_its_trial():
    own = {"variant": "paper", "block_size": 64}
    migrated = hparams(**migrate_hparams({"optimizer": "soap", "opt_hparams": own}))
    optimizer = bh.registry.optimizers.get("soap")(0.1, **migrated.opt_hparams)
    assert optimizer.init({"w": np.ones((3, 2))})[0].tensors["w"].sides[0].basis.shape == (1, 3, 3)


def begun(trial, version, hps, **options):
    """A trial at step 1 of 2. Only its metadata tells of the faults that it ran under."""
    reports = bh.train(hps, trial, **SHORT, **options)
    next(reports)
    reports.close()
    file = trial / "meta_data.json"
    file.write_text(json.dumps(read(file) | {"format_version": version}))
    return lambda: run(hps, trial, **SHORT, **options)


def assert_outcome(trial, go_on, fault):
    if fault is None:
        assert [row["global_step"] for row in go_on()] == [2]
        return
    before = files_under(trial)
    with pytest.raises(bh.InputError, match=f"fault that is now corrected: .*{fault}"):
        go_on()
    assert files_under(trial) == before
    assert bh.load_checkpoint(trial)["global_step"] == 1


@pytest.mark.parametrize(
    ("version", "own", "fault"),
    [
        (1, {"model_dtype": "bfloat16"}, "16 bits"),
        (2, {"model_dtype": "bfloat16"}, None),
        (1, {"model": "llama_like", "optimizer": "lamb"}, "guessed from its name"),
        (1, {"model": "llama_like", "initializer": "variance_scaling"}, "guessed from its name"),
        (1, {"model": "llama_like", "optimizer": "adam"}, None),
    ],
    ids=["sums", "format_2", "optimizer", "initializer", "roles_unused"],
)
@pytest.mark.sampled("sums", "optimizer", "roles_unused")
def test_only_a_trial_that_ran_under_a_fault_is_refused(tmp_path, version, own, fault):
    load_plugins([PLUGINS / "llama_like.py"])
    assert_outcome(tmp_path, begun(tmp_path, version, hparams(**own)), fault)


@pytest.mark.parametrize(("alpha", "fault"), [(255, None), (100, "transparency.*7.png")])
def test_only_images_that_were_misread_are_a_fault(tmp_path, alpha, fault):
    for n in range(20):
        (folder := tmp_path / "data" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGBA", (8, 8), (n, 0, 0, alpha if n == 7 else 255)).save(folder / f"{n}.png")
    hps = hparams(dataset="image_folder", model="fully_connected", image_size=8, batch_size=4)
    go_on = begun(tmp_path / "trial", 1, hps, data_dir=tmp_path / "data")
    assert_outcome(tmp_path / "trial", go_on, fault)


def test_text_that_is_now_split_otherwise_names_the_fault(tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in ("a.txt", "b.txt"):
        (data / name).write_text(name * 100)
    sizes = {"width": 8, "head_dim": 8, "num_layers": 1, "max_target_length": 4, "batch_size": 4}
    hps = hparams(model="llama", dataset="text", **sizes)
    go_on = begun(tmp_path / "trial", 1, hps, data_dir=data)
    (data / "b.txt").rename(data / "eval.txt")  # Which format 1 trained on.
    assert_outcome(tmp_path / "trial", go_on, "held-out files")


@pytest.mark.parametrize(("optimizer", "fault"), [("muon", "experts"), ("adam", None)])
def test_experts_that_were_one_matrix_are_a_fault_if_the_optimizer_cares(
    tmp_path, optimizer, fault
):
    load_plugins([str(PLUGINS / "own_mesh.py")])
    go_on = begun(tmp_path, 2, hparams(model="constrained", optimizer=optimizer))
    assert_outcome(tmp_path, go_on, fault)


def test_a_table_whose_equal_rows_were_split_names_the_fault(tmp_path, monkeypatch):
    (data := tmp_path / "t.csv").write_text(
        "x,y\n" + 2 * "".join(f"{n},{n % 2}\n" for n in range(99))
    )
    own = hparams(dataset="table", target_column="y", batch_size=8)
    with monkeypatch.context() as patch:
        patch.setattr(copies, "first_copies", lambda hashes: np.arange(len(hashes)))
        go_on = begun(tmp_path / "1", 2, own, data_dir=data)
    assert_outcome(tmp_path / "1", go_on, "equal examples")
