import json

import numpy as np
import pytest

import benchharness as bh
from benchharness.hyperparameters.config import read_config
from benchharness.optimizers.kitchen_sink import TRANSFORMS
from tests.optimizers.support import (
    assembled,
    assert_close,
    flat,
    plain,
    random_gradients,
    random_tree,
    run,
)

PARAMS, GRADIENTS = random_tree(0), random_gradients(3)


def final(optimizer):
    return run(optimizer, PARAMS, GRADIENTS)[0]


@pytest.mark.parametrize(
    ("name", "hparams", "transforms"),
    [
        ("adam", {"beta2": 0.5}, [{"name": "scale_by_adam", "hparams": {"beta2": 0.5}}]),
        ("lion", {}, [{"name": "scale_by_lion"}]),
        ("rmsprop", {"epsilon": 1e-8}, [{"name": "scale_by_rms"}]),
        (
            "adagrad",
            {"initial_accumulator_value": 0.1, "epsilon": 1e-7},
            [{"name": "scale_by_rss"}],
        ),
        (
            "nesterov",
            {},
            [{"name": "add_decayed_weights"}, {"name": "trace", "hparams": {"nesterov": True}}],
        ),
    ],
)
@pytest.mark.sampled("adam-hparams0-transforms0", "nesterov-hparams4-transforms4")
def test_a_chain_equals_the_optimizer_that_it_spells_out(name, hparams, transforms):
    chain = plain("kitchen_sink", transforms=transforms, weight_decay=0.1)
    assert_close(final(chain), final(plain(name, weight_decay=0.1, **hparams)))


def test_every_transformation_runs():
    transforms = [
        {"name": name, "hparams": {"factor": 2} if name == "scale" else {}} for name in TRANSFORMS
    ]
    moved = flat(final(plain("kitchen_sink", transforms=transforms))) - flat(PARAMS)
    assert np.isfinite(moved).all()
    assert moved.any()


def test_a_link_changes_only_its_tensors_also_when_others_are_frozen():
    link = {"name": "scale_by_sign", "include": ["*/kernel"], "exclude": ["/Dense_0/*"]}
    optimizer = assembled(
        PARAMS,
        optimizer="kitchen_sink",
        opt_hparams={"transforms": [link]},
        frozen_params=["/Dense_0/*"],
    )
    moved, start = final(optimizer)["Dense_1"], PARAMS["Dense_1"]
    own = [grads["Dense_1"] for grads in GRADIENTS]
    assert_close(moved["kernel"], start["kernel"] - 0.1 * sum(np.sign(g["kernel"]) for g in own))
    assert_close(moved["bias"], start["bias"] - 0.1 * sum(g["bias"] for g in own))


def with_link(link):
    overrides = {"optimizer": "kitchen_sink", "opt_hparams.transforms": [link]}
    return bh.build_hparams(hparam_overrides=overrides)


def test_a_chain_comes_back_from_json_with_its_defaults_filled_in():
    stored = json.dumps(with_link({"name": "trace", "hparams": {"momentum": "5e-1"}}).to_dict())
    (link,) = read_config(json.loads(stored)).optimizer.hparams["transforms"]
    assert link.hparams == {"momentum": 0.5, "nesterov": False}


@pytest.mark.parametrize(
    ("link", "message"),
    [
        ({"name": "scale_by_adm"}, "Did you mean scale_by_adam"),
        ({"name": "scale_by_adam", "hparams": {"beta_1": 0.9}}, "Did you mean beta1"),
        ({"name": "trace", "hparams": {"momentum": 1.5}}, "below 1"),
        ({"name": "scale"}, "needs a value for factor"),
    ],
)
def test_a_wrong_link_is_refused_with_the_hparams(link, message):
    with pytest.raises(bh.InputError, match=message):
        with_link(link)
