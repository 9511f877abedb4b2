"""Users' functions that are written as optax's own are."""

import functools
import json

import optax
import pytest

import benchharness as bh
from benchharness.cli import app
from benchharness.hyperparameters.config import read_config
from benchharness.training.workload.traced_hparams import floats_of
from tests.optimizers import support
from tests.optimizers.support import assembled, assert_close, random_gradients, random_tree
from tests.support import hparams, run

PARAMS, GRADIENTS = random_tree(0), random_gradients(3)


@pytest.fixture
def register(monkeypatch):
    table = bh.registry.optimizers
    table.names()
    monkeypatch.setattr(table, "_components", dict(table._components))
    return lambda function, **options: table.register("mine", **options)(function)


def final(optimizer):
    return support.run(optimizer, PARAMS, GRADIENTS)[0]


class Factory:
    def __call__(self, step_size, b1, weight_decay=0):
        return optax.adamw(step_size, b1, weight_decay=weight_decay)


@pytest.mark.parametrize(
    "function",
    [
        optax.adamw,
        functools.partial(optax.adamw, b1=0.1),
        Factory(),
        lambda rate, **more: optax.adamw(rate, **more),
        lambda *, learning_rate, b1, weight_decay: Factory()(learning_rate, b1, weight_decay),
        lambda rate, key, b1=0.9, *, weight_decay=0.0, f=abs: Factory()(rate, b1, weight_decay),
    ],
)
def test_its_parameters_are_its_hparams(register, function):
    register(function)
    own = {"b1": 0.5, "weight_decay": 0.25}
    mine = assembled(PARAMS, optimizer="mine", opt_hparams=own, weight_decay_exclude=["*/bias"])
    mask = {layer: {"kernel": True, "bias": False} for layer in PARAMS}
    assert_close(final(mine), final(optax.adamw(0.1, **own, mask=mask)))


def test_parameters_that_were_no_hparams_act_as_before_at_their_defaults(register, tmp_path):
    def mine(rate, weight_decay=0.01, beta=0.9, key=None):
        assert key is None
        return optax.adamw(rate, beta, weight_decay=weight_decay)

    register(mine, traceable=True)
    hps = hparams(optimizer="mine", hid_sizes=[], rng_seed=0)
    assert hps.l2_decay_factor == hparams().l2_decay_factor > 0
    assert floats_of(read_config(hps))["optimizer"] == {}

    run(hps, tmp_path, num_train_steps=1)
    stored = json.loads((tmp_path / "hparams.json").read_text())
    (tmp_path / "hparams.json").write_text(json.dumps(stored | {"opt_hparams": {}}))
    assert run(hps, tmp_path, num_train_steps=2)[-1]["preemption_count"] == 1


FAILING = """import optax, benchharness as bh
@bh.registry.optimizers.register("failing")
def failing(rate, at=""):
    1 / (at != "factory")
    def init(params):
        return 1 / (at != "init")
    def update(grads, state, params=None):
        1 / (at != "update")
        return grads, float(rate)
    return optax.GradientTransformation(init, update)
"""


@pytest.mark.parametrize(
    ("at", "line", "cause"),
    [
        ("factory", 4, "ZeroDivisionError"),
        ("init", 6, "ZeroDivisionError"),
        ("update", 8, "ZeroDivisionError"),
        ("", 9, "uses a traced value, such as the learning rate, as a Python number"),
    ],
)
def test_an_exception_names_its_line_and_nothing_is_written(
    register, tmp_path, capsys, at, line, cause
):
    (plugin := tmp_path / "failing.py").write_text(FAILING)
    overrides = {"optimizer": "failing", "opt_hparams.at": at, "hid_sizes": []}
    flags = [f"--hparam_overrides={json.dumps(overrides)}", f"--experiment_dir={tmp_path / 'out'}"]
    assert app.run(["train", f"--plugin={plugin}", "--num_train_steps=2", *flags]) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert f"{plugin}, line {line}" in message
    assert not (tmp_path / "out").exists()
