"""Sharded and rematerialized trials against the same trial on one device."""

import json
import socket
from pathlib import Path

import numpy as np
import pytest
from jax.sharding import AbstractMesh

import benchharness as bh
from benchharness.params.paths import by_path
from benchharness.runtime.layout import Layout
from tests.fork_server import Forked
from tests.support import (
    built_in_names,
    command,
    finish,
    hparams,
    rows,
    run,
    virtual_devices,
)

pytestmark = pytest.mark.slow

LLAMA = {
    "model": "llama",
    "dataset": "text",
    "width": 32,
    "head_dim": 16,
    "num_layers": 2,
    "mlp_dim": 48,
    "max_target_length": 16,
    "batch_size": 8,
    "init_std": 0.1,
    "grad_clip": 1.0,
}
# Large epsilons: with small ones, these optimizers blow rounding up into full-size steps.
ALGORITHMS = {
    "adam": {
        "optimizer": "adam",
        "opt_hparams.epsilon": 1e-5,
        "ema_decay": 0.9,
        "total_accumulated_batch_size": 16,
        "initializer": "variance_scaling",
    },
    "muon": {"optimizer": "muon", "opt_hparams.epsilon": 1e-5},
    "shampoo": {
        "optimizer": "distributed_shampoo",
        "opt_hparams": {
            "block_size": 16,
            "matrix_epsilon": 1e-3,
            "start_preconditioning_step": 1,
            "best_effort_shape_interpretation": False,
        },
    },
    "soap": {
        "optimizer": "soap",
        # Vectors and the embedding have singular statistics, whose eigenbases rounding decides.
        "frozen_params": ["role:scale"],
        "opt_hparams": {
            "variant": "blocked",
            "skip_preconditioning_dim_size_gt": 100,
            "block_size": 16,
            "epsilon": 3e-2,
            "precondition_frequency": 4,
            "best_effort_shape_interpretation": False,
        },
    },
}
HESSIAN = {"callback_name": "hessian", "num_lanczos_steps": 12, "num_batches": 1}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    text = tmp_path_factory.mktemp("text") / "text.txt"
    text.write_bytes(np.random.default_rng(0).binomial(90, 0.5, 3000).astype("u1") + 32)
    return {"data_dir": str(text), "num_train_steps": 6, "eval_frequency": 6}


def run_children(trials, options, num_processes=1):
    """On four devices in all."""
    options = options | {
        "callback_configs": [*options.get("callback_configs", []), {"callback_name": "shares"}]
    }
    if num_processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        options |= {"coordinator_address": address, "num_processes": num_processes}
    children = [
        Forked(
            Path(__file__).with_name("layout_runs.py"),
            json.dumps(
                {
                    "trials": {str(path): hps for path, hps in trials.items()},
                    "options": options | ({"process_id": number} if num_processes > 1 else {}),
                }
            ),
            env=virtual_devices(4 // num_processes),
        )
        for number in range(num_processes)
    ]
    for result in list(map(finish, children)):
        assert result.returncode == 0, result.stderr


def assert_agrees(trial, plain, columns=("train_cost", "grad_norm", "valid/ce_loss")):
    for column in columns:
        found, expected = (float(rows(path)[-1][column]) for path in (trial, plain))
        assert found == pytest.approx(expected, rel=2e-4), column
    found, expected = (by_path(bh.load_checkpoint(path)["params"]) for path in (trial, plain))
    for path in expected:
        np.testing.assert_allclose(found[path], expected[path], atol=1e-4, err_msg=path)


def test_each_device_holds_a_quarter_of_the_state_and_they_agree_with_one(tmp_path):
    hps = ALGORITHMS["adam"] | {"hid_sizes": [256], "batch_size": 8, "lr_hparams.base_lr": 0.01}
    options = {"num_train_steps": 6, "eval_frequency": 6, "eval_num_batches": 2}
    run(hparams(**hps), tmp_path / "plain", **options)
    run_children({tmp_path / "sharded": hps | {"param_shards": "all"}}, options)
    assert_agrees(tmp_path / "sharded", tmp_path / "plain")
    assert 0.25 <= float(rows(tmp_path / "sharded")[-1]["shares/device"]) < 0.27


@pytest.mark.parametrize("num_processes", [1, 2])
@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.exhaustive
def test_sharding_and_remat_agree_with_one_device(tmp_path, options, name, num_processes):
    hps, columns = LLAMA | ALGORITHMS[name] | {"lr_hparams.base_lr": 0.01}, ["valid/ce_loss"]
    if name == "muon":
        options = options | {"callback_configs": [HESSIAN]}
        columns.append("hessian/max_eig_hess")
    run(hparams(**hps), tmp_path / "plain", **options)
    sharded = hps | {"param_shards": "all", "remat": "layer"}
    run_children({tmp_path / "sharded": sharded}, options, num_processes)
    assert_agrees(tmp_path / "sharded", tmp_path / "plain", [*columns, "train_cost", "grad_norm"])
    assert 0.25 <= float(rows(tmp_path / "sharded")[-1]["shares/device"]) < 0.27


@pytest.mark.exhaustive
def test_soap_with_a_small_epsilon_agrees_in_its_losses(tmp_path, options):
    """Its parameters do not: rounding turns the eigenvectors of nearly equal eigenvalues."""
    hps = LLAMA | ALGORITHMS["soap"] | {"lr_hparams.base_lr": 0.01}
    hps["opt_hparams"] = hps["opt_hparams"] | {"epsilon": 1e-3}
    run(hparams(**hps), tmp_path / "plain", **options)
    run_children({tmp_path / "sharded": hps | {"param_shards": "all", "remat": "layer"}}, options)
    found, expected = (rows(tmp_path / name)[-1] for name in ("sharded", "plain"))
    for column in ("train_cost", "grad_norm", "valid/ce_loss"):
        assert float(found[column]) == pytest.approx(float(expected[column]), rel=2e-4), column


@pytest.mark.exhaustive
def test_a_program_that_an_earlier_process_compiled_does_not_deadlock(tmp_path, options):
    """Loaded from the compilation cache, it mostly did within 15 trials on a busy machine."""
    hps = LLAMA | ALGORITHMS["soap"] | {"param_shards": "all", "remat": "layer"}
    run_children({tmp_path / "first": hps}, options)
    run_children({tmp_path / str(number): hps for number in range(30)}, options)
    assert len({rows(trial)[-1]["valid/ce_loss"] for trial in tmp_path.iterdir()}) == 1


@pytest.mark.exhaustive
def test_replicas_of_shards_and_a_model_with_batch_norm(tmp_path):
    hps = {"model": "noisy_net", "dataset": "noisy_arrays", "batch_size": 20}
    hps |= ALGORITHMS["shampoo"] | {"opt_hparams.shard_optimizer_states": True}
    options = {"num_train_steps": 6}
    run(hparams(**hps), tmp_path / "plain", **options)
    run_children({tmp_path / "sharded": hps | {"param_shards": 2}}, options)
    assert_agrees(tmp_path / "sharded", tmp_path / "plain")


@pytest.mark.exhaustive
def test_every_initializer_gives_sharded_parameters_the_same_start(tmp_path):
    own = {"meta_init": {"meta_steps": 2}}
    trials = {
        name: {"initializer": name, "hid_sizes": [16, 16], "batch_size": 8, **own.get(name, {})}
        for name in built_in_names(bh.registry.initializers)
    }
    trials["orthogonal"] |= {"hyperball": True, "layer_rescale_factors": {"role:bias": 2}}
    trials["noop"] |= {"optimizer": "schedule_free_adamw"}
    options = {"num_train_steps": 1}
    sharded = {tmp_path / name: hps | {"param_shards": 4} for name, hps in trials.items()}
    run_children(sharded, options, num_processes=2)
    for name, hps in trials.items():
        run(hparams(**hps), tmp_path / f"plain_{name}", **options)
        assert_agrees(tmp_path / name, tmp_path / f"plain_{name}")


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((64, 256), (64, 64)),
        ((50257, 64), (50257, 16)),
        ((1, 8, 8), (1, 2, 8)),
        ((3, 5), (3, 5)),
        ((4096,), (4096,)),
        ((2**16,), (2**14,)),
        ((), ()),
    ],
)
def test_the_longest_axis_that_divides_is_sharded(shape, expected):
    layout = Layout(AbstractMesh((2, 4), ("batch", "param_shards")))
    assert layout.of_shape(shape).shard_shape(shape) == expected


def test_shards_that_do_not_divide_the_devices_are_refused_before_the_data_is_read(tmp_path):
    overrides = json.dumps(LLAMA | {"param_shards": 3})
    flags = f"--experiment_dir={tmp_path}", f"--hparam_overrides={overrides}"
    result = command("train", *flags, env=virtual_devices(4))
    assert result.returncode == 2
    first, error = result.stderr.splitlines()
    assert first.startswith("devices: 4 x CPU")
    assert "param_shards is 3, which does not divide the number of devices (4)" in error
    assert "Use 1, 2, 4 or all" in error
    assert not list(tmp_path.iterdir())
