"""Compares 24 steps with those of the authors' own programs, which each fixture names."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from benchharness.hyperparameters.building import build_hparams
from benchharness.hyperparameters.config import read_config
from benchharness.optimizers.core.assembly import assemble
from benchharness.params.names import roles_from_names
from benchharness.training.workload.traced_hparams import floats_of

FIXTURES = {
    path.stem: json.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("authors_steps").glob("*.json"))
}
INPUTS = FIXTURES.pop("inputs")


@pytest.mark.parametrize("name", FIXTURES)
@pytest.mark.sampled(
    "kl_shampoo",
    "mars",
    "muon",
    "normuon",
    "prodigy",
    "scion",
    "soap_paper",
)
def test_the_steps_are_those_of_the_authors_program(name):
    fixture = FIXTURES[name]
    expected = fixture["params_after"]
    config = read_config(
        build_hparams(hparam_overrides={"l2_decay_factor": None, **fixture["hparams"]})
    )
    params = {key: np.float32(INPUTS["params"][key]) for key in expected["1"]}
    roles = roles_from_names(params)
    if "first" in params:
        roles["/first"] = roles["/first"].as_role("input")

    def optimizer(floats):
        choice = config.optimizer.replace(**floats)
        return assemble(choice, fixture["learning_rate"], config.training, roles)

    @jax.jit
    def step(params, state, grads, floats):
        updates, state = optimizer(floats).update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state, floats = jax.jit(optimizer({}).init)(params), floats_of(config)["optimizer"]
    for count in range(1, max(map(int, expected)) + 1):
        grads = {key: np.float32(INPUTS["gradients"][key][count - 1]) for key in params}
        params, state = step(params, state, grads, floats)
        for key, tensor in expected.get(str(count), {}).items():
            np.testing.assert_allclose(params[key], tensor, 0, 2e-5, err_msg=f"{key}, {count}")
