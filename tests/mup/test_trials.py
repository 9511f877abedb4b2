"""Whole trials and commands under muP."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.mup.slopes import sizes_table, slopes_of
from benchharness.params.paths import by_path
from tests.mup.support import LLAMA, NET
from tests.support import assert_same_trial, forked, hparams, rows, run, virtual_devices

ADAM = {"optimizer": "adam", "lr_hparams.base_lr": 0.01, "opt_hparams.weight_decay": 0.1}
SHORT = {"num_train_steps": 4, "eval_frequency": 2, "eval_num_batches": 1}


@pytest.mark.parametrize("optimizer", ["adam", "momentum", "muon", "soap"])
@pytest.mark.sampled("adam")
def test_at_the_base_size_a_trial_equals_the_standard_one(tmp_path, optimizer):
    model = NET | ADAM | {"style": "module", "optimizer": optimizer}
    for kind in ("standard", "completep"):
        run(hparams(**model | {"parameterization": kind}), tmp_path / kind, **SHORT)
    assert_same_trial(tmp_path / "standard", tmp_path / "completep")


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:soap rotates")
def test_a_trial_resumes_bit_for_bit(tmp_path, optimizer):
    hps = hparams(**NET | ADAM | {"optimizer": optimizer}, width=32)
    run(hps, tmp_path / "whole", **SHORT)
    reports = bh.train(hps, tmp_path / "parts", **SHORT)
    next(reports)
    reports.close()
    run(hps, tmp_path / "parts", **SHORT)
    assert_same_trial(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize(
    ("ours", "theirs", "own"),
    [("adam", "AdamW", {"opt_hparams.eps": 1e-2}), ("sgd", "SGD", {})],
    ids=["adam", "sgd"],
)
@pytest.mark.sampled("adam")
def test_a_pytorch_optimizer_follows_the_rule_of_the_built_in_one(tmp_path, ours, theirs, own):
    model = NET | ADAM | {"width": 64}
    epsilon = {"opt_hparams.epsilon": 1e-2} if own else {}
    run(hparams(**model | epsilon | {"optimizer": ours}), tmp_path / "ours", **SHORT)
    run(
        hparams(**model | own | {"optimizer": f"torch.optim.{theirs}"}), tmp_path / "torch", **SHORT
    )
    expected, found = (
        by_path(bh.load_checkpoint(tmp_path / n)["params"]) for n in ("ours", "torch")
    )
    for path, tensor in expected.items():
        np.testing.assert_allclose(found[path], tensor, atol=1e-6, err_msg=path)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_sharding_and_remat_change_only_rounding(tmp_path, text_file):
    model = LLAMA | ADAM | {"width": 32, "num_layers": 2, "tie_embeddings": True}
    options = SHORT | {"data_dir": str(text_file)}
    trials = {str(tmp_path / "sharded"): model | {"param_shards": 2, "remat": "layer"}}
    script = Path(__file__).parents[1] / "runtime" / "layout_runs.py"
    child = forked(
        script, json.dumps({"trials": trials, "options": options}), env=virtual_devices(2)
    )
    assert child.returncode == 0, child.stderr
    expected = run(hparams(**model), tmp_path / "plain", **options)[-1]["valid/ce_loss"]
    assert float(rows(tmp_path / "sharded")[-1]["valid/ce_loss"]) == pytest.approx(expected, 1e-4)


def test_params_shows_the_factors(capsys):
    assert app.run(["params", f"--hparam_overrides={json.dumps(NET | ADAM | {'width': 64})}"]) == 0
    head = pd.read_csv(io.StringIO(capsys.readouterr().out), index_col="path").loc["/last/kernel"]
    assert head["fan_in_ratio":].tolist() == [4, 1, 1, 0.25, 0.25, 1, 4]


@pytest.mark.parametrize(
    ("overrides", "vary", "values", "code"),
    [
        ({"parameterization": "mup"}, "width", "32,512", 0),
        ({"parameterization": "standard"}, "width", "32,512", 1),
        ({"optimizer": "soap", "opt_hparams": {"variant": "blocked"}}, "width", "32,256", 0),
        ({"parameterization": "completep", "style": "scan"}, "depth", "2,32", 0),
        ({"parameterization": "mup", "style": "scan"}, "depth", "2,32", 1),
    ],
    ids=["mup", "standard", "soap", "completep", "mup_over_depth"],
)
@pytest.mark.filterwarnings("ignore:soap rotates")
@pytest.mark.sampled("mup", "standard")
def test_coord_check_fails_where_layers_grow(tmp_path, capsys, overrides, vary, values, code):
    given = NET | ADAM | {"base_hparams": {"width": 32, "depth": 2}, "depth": 2} | overrides
    flags = [f"--vary={vary}", f"--values={values}", f"--experiment_dir={tmp_path}"]
    flags += ["--num_train_steps=3", f"--hparam_overrides={json.dumps(given)}"]
    assert app.run(["coord_check", *flags]) == code
    printed = capsys.readouterr().out
    assert ("grows" if code else "flat") in printed
    assert (tmp_path / "coord_check.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vary=hid_sizes"], "--values are needed"),
        (["--vary=hid_size", "--values=8,16"], "Did you mean hid_sizes"),
        (["--vary=hid_sizes", "--values=8,8"], "two different sizes"),
        (["--vary=hid_sizes", "--values=8,x"], "--values[1] must be"),
        (["--vary=hid_sizes", "--values=8,16", "--distributed"], "leave out --distributed"),
    ],
)
def test_coord_check_names_a_mistake(tmp_path, capsys, flags, message):
    assert app.run(["coord_check", f"--experiment_dir={tmp_path / 'out'}", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_slopes_are_exponents_and_layers_that_come_with_depth_are_pooled():
    def mean_squares(depth):
        blocks = [(f"/blocks_{i}/Dense_0", 1, depth) for i in range(depth)]
        others = [("/Dense_0", 1, 1 / depth**2), ("/head", 1, np.nan if depth > 1 else 1)]
        return pd.DataFrame(blocks + others, columns=["layer", "output", "change"])

    slopes = slopes_of(sizes_table({depth: mean_squares(depth) for depth in (1, 2, 4)}))
    assert slopes.layer.tolist() == ["/blocks_*/Dense_0", "/Dense_0", "/head"]
    assert slopes.change.tolist() == pytest.approx([0.5, -1, np.inf])
    assert slopes.trend.tolist() == ["grows", "shrinks", "grows"]
