"""What users' optimizers and callbacks may do, and the slips that they make."""

import warnings

import jax
import jax.numpy as jnp
import optax
import pytest

import benchharness as bh
from tests.support import hparams, run

COSINE = {"schedule": "cosine"}


def register_sgd_with_state(name, first, following):
    def optimizer(learning_rate):
        def update(grads, state, params=None):
            return optax.tree.scale(-learning_rate, grads), following(state)

        return optax.GradientTransformation(lambda params: first(), update)

    bh.registry.optimizers.register(name)(optimizer)


register_sgd_with_state("bare_state", lambda: 0, lambda count: count + 1)
register_sgd_with_state("loses_fractions", lambda: {"m": 0}, lambda state: {"m": state["m"] + 0.5})
register_sgd_with_state(
    "odd_state",
    lambda: {
        "key": jax.random.key(0),
        "low": jnp.ones(3, jnp.bfloat16),
        "empty": jnp.zeros((0, 3)),
        "by_number": {1: True, 2: None},
        "/by/path": 1j,
    },
    lambda state: state | {"key": jax.random.split(state["key"])[0], "low": 1.5 * state["low"]},
)
bh.registry.optimizers.register("injected")(lambda rate: optax.inject_hyperparams(optax.sgd)(rate))
bh.registry.optimizers.register("returns_nothing")(lambda learning_rate: None)
bh.registry.optimizers.register("takes_no_rate")(lambda *, learning_rate=0.1: optax.sgd(0.1))
bh.registry.schedules.register("has_no_star")(lambda steps, rate=0.1, *, base_lr: lambda step: rate)
bh.registry.callbacks.register("measures_at_once")(lambda trial: {"value": 1})
bh.registry.callbacks.register("gives_a_number")(lambda trial: lambda snapshot: 1.0)


@pytest.mark.parametrize("name", ["bare_state", "odd_state"])
@pytest.mark.sampled("odd_state")
def test_any_tree_of_arrays_continues_as_optimizer_state(tmp_path, name):
    hps = hparams(hid_sizes=[], optimizer=name, lr_hparams=COSINE)
    options = {"num_train_steps": 4, "eval_steps": [4]}
    run(hps, tmp_path / "a", checkpoint_steps=[2], **options)
    origin = tmp_path / "a" / "checkpoints" / "ckpt_2"
    with warnings.catch_warnings(action="error", category=UserWarning):
        run(hps, tmp_path / "b", external_checkpoint_path=origin, **options)
    first, second = (bh.load_checkpoint(tmp_path / trial)["optimizer_state"] for trial in "ab")
    assert jax.tree.leaves(first)
    assert jax.tree.all(jax.tree.map(jnp.array_equal, first, second))


def test_an_optimizer_that_keeps_its_first_rate_runs_at_a_constant_one(tmp_path):
    (kept,), (plain,) = (
        run(hparams(hid_sizes=[], optimizer=name), tmp_path / name, num_train_steps=1)
        for name in ("injected", "sgd")
    )
    assert kept["valid/ce_loss"] == pytest.approx(plain["valid/ce_loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer": "injected", "lr_hparams": COSINE}, "cosine would have no effect"),
        (
            {"optimizer": "injected", "lr_hparams": COSINE, "lr_multipliers": [["*/bias", 2]]},
            "cosine would have no effect",
        ),
        ({"optimizer": "loses_fractions"}, "starts /m of its state as int32"),
        ({"optimizer": "returns_nothing"}, "returned a NoneType"),
        ({"optimizer": "takes_no_rate"}, "must take 1 positional argument"),
        ({"lr_hparams": {"schedule": "has_no_star", "rate": 0.5}}, "not keyword-only"),
    ],
)
def test_a_slip_in_an_optimizer_is_named_before_anything_is_written(tmp_path, overrides, message):
    with pytest.raises(bh.InputError, match=message):
        run(hparams(hid_sizes=[], **overrides), tmp_path, num_train_steps=4)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "message"),
    [("measures_at_once", "must return the function"), ("gives_a_number", "dict of numbers")],
)
def test_a_slip_in_a_callback_is_named(tmp_path, name, message):
    callbacks = [{"callback_name": name}]
    with pytest.raises(bh.InputError, match=message):
        run(hparams(hid_sizes=[]), tmp_path, num_train_steps=0, callback_configs=callbacks)
