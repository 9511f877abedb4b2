"""Every built-in optimizer and initializer, in the real trainer."""

import csv

import jax
import numpy as np
import pytest

import benchharness as bh
from tests.support import built_in_names

pytestmark = pytest.mark.slow

RATES = {
    "adagrad": 0.1,
    "distributed_shampoo": 0.03,
    "lars": 1.0,
    "lion": 0.003,
    "momentum": 0.1,
    "muon": 0.03,
    "nesterov": 0.1,
    "prodigy": 1.0,
    "schedule_free_sgd": 0.5,
    "sgd": 0.3,
    "adafactor": 0.03,
    "lamb": 0.03,
    "normuon": 0.03,
    "scion": 3e-4,
    "kron": 0.003,
}
SMALL_BLOCKS = {"opt_hparams.block_size": 32, "opt_hparams.merge_small_dims_block_size": 1}


def hparams(name, rate, model=None, **overrides):
    chosen = {"optimizer": name, "lr_hparams.base_lr": rate}
    return bh.build_hparams(model=model, hparam_overrides=chosen | overrides)


def stored_bytes(trial):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(bh.load_checkpoint(trial))]


@pytest.mark.parametrize("name", built_in_names(bh.registry.optimizers))
@pytest.mark.sampled("muon")
def test_trains_digits_and_resumes_bit_for_bit(name, tmp_path):
    blocks = SMALL_BLOCKS if name == "distributed_shampoo" else {}
    chosen = hparams(name, RATES.get(name, 0.01), **blocks)
    options = {"num_train_steps": 300, "eval_frequency": 155}
    *_, last = bh.train(chosen, tmp_path / "unbroken", **options)
    assert last["valid/error_rate"] < 0.15

    first_half = bh.train(chosen, tmp_path / "resumed", **options)
    next(first_half)
    first_half.close()
    (resumed,) = bh.train(chosen, tmp_path / "resumed", **options)
    assert resumed["preemption_count"] == 1
    assert stored_bytes(tmp_path / "resumed") == stored_bytes(tmp_path / "unbroken")


@pytest.mark.exhaustive
def test_shampoo_trains_a_cnn_long_after_preconditioning_starts(tmp_path):
    period = {"opt_hparams.preconditioning_compute_steps": 10}
    chosen = hparams("distributed_shampoo", 0.01, "simple_cnn", **period)
    *_, last = bh.train(chosen, tmp_path, num_train_steps=100, eval_frequency=100)
    assert last["valid/error_rate"] < 0.06
    assert bh.load_checkpoint(tmp_path)["optimizer_state"]["matrices"]["failed_roots"] == 0


def test_all_wrappers_together_train_and_leave_frozen_tensors_alone(tmp_path):
    wrappers = {
        "opt_hparams.weight_decay": 0.01,
        "weight_decay_exclude": ["*/bias"],
        "frozen_params": ["/Dense_1/*"],
        "lr_multipliers": [["/Dense_2/*", 2]],
        "adaptive_grad_clip": 0.1,
        "grad_clip": 1.0,
        "sam_rho": 0.01,
    }
    chosen = hparams("schedule_free_adamw", 0.01, **wrappers)
    *_, last = bh.train(chosen, tmp_path / "trained", num_train_steps=300, eval_frequency=300)
    assert last["valid/error_rate"] < 0.15
    list(bh.train(chosen, tmp_path / "start", num_train_steps=0))
    before, after = (bh.load_checkpoint(tmp_path / run)["params"] for run in ("start", "trained"))
    np.testing.assert_array_equal(before["Dense_1"]["kernel"], after["Dense_1"]["kernel"])


@pytest.mark.parametrize("name", sorted(set(built_in_names(bh.registry.initializers)) - {"noop"}))
@pytest.mark.sampled("lsuv")
def test_an_initializer_writes_what_it_did_and_its_model_trains(name, tmp_path):
    chosen = bh.build_hparams(initializer=name)
    *_, last = bh.train(chosen, tmp_path, num_train_steps=300, eval_frequency=300)
    assert last["valid/error_rate"] < 0.15
    rows = list(csv.DictReader((tmp_path / "init_measurements.csv").read_text().splitlines()))
    (norms,) = (row for row in rows if row["path"] == "/Dense_0/kernel" and row["norm_after"])
    assert float(norms["norm_after"]) != float(norms["norm_before"])


@pytest.mark.exhaustive
def test_meta_init_makes_a_network_trainable_that_starts_100_times_too_large(tmp_path):
    too_large = {"layer_rescale_factors": {"/Dense_1/kernel": 100}}
    repair = {"initializer": "meta_init", "meta_steps": 4000, "meta_learning_rate": 0.3}
    errors = {}
    for name, overrides in (("broken", too_large), ("repaired", too_large | repair)):
        chosen = bh.build_hparams(hparam_overrides=overrides)
        *_, last = bh.train(chosen, tmp_path / name, num_train_steps=2000, eval_frequency=2000)
        errors[name] = last["valid/error_rate"]
    assert errors["repaired"] < 0.15 < 0.5 < errors["broken"]
