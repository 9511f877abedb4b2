"""What a trial must handle on other machines and other versions of JAX."""

import json
import tomllib
import warnings

import jax
import optax
import pytest
from packaging.requirements import Requirement

import benchharness as bh
from benchharness.runtime import devices
from tests.support import ROOT, assert_same_trial, hparams, run


def test_resuming_on_another_number_of_cores_warns_if_the_first_was_recorded(tmp_path, monkeypatch):
    hps, file = hparams(rng_seed=1), tmp_path / "meta_data.json"
    run(hps, tmp_path, num_train_steps=1)
    cores = devices.available_cores()
    monkeypatch.setattr(devices, "available_cores", lambda: cores + 1)
    with pytest.warns(UserWarning, match=rf"other cores \({cores + 1}, not {cores}\)"):
        run(hps, tmp_path, num_train_steps=2)
    stored = json.loads(file.read_text())
    assert stored.pop("cores") == cores + 1
    file.write_text(json.dumps(stored))
    with warnings.catch_warnings(action="error", category=UserWarning):
        run(hps, tmp_path, num_train_steps=3)


@bh.registry.optimizers.register("keyed_noise")
def keyed_noise(learning_rate, *, impl: str):
    noise = optax.add_noise(0.01, 0.5, key=jax.random.key(0, impl=impl))
    return optax.chain(noise, optax.sgd(learning_rate))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.sampled("rbg")
def test_a_random_key_in_the_state_is_restored(tmp_path, impl):
    hps = hparams(hid_sizes=[], rng_seed=1, optimizer="keyed_noise", opt_hparams={"impl": impl})
    for trial, steps in (("unbroken", 2), ("resumed", 1), ("resumed", 2)):
        run(hps, tmp_path / trial, num_train_steps=steps, eval_frequency=1)
    assert_same_trial(tmp_path / "unbroken", tmp_path / "resumed")


def test_make_lowest_pins_the_declared_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    declared["jaxlib"] = declared["jax"]
    _, *pins = (ROOT / "constraints-lowest.txt").read_text().splitlines()
    assert pins
    for pin in pins:
        bound = Requirement(pin.replace("==", ">="))
        assert {own for own in declared[bound.name] if own.operator != "<"} == {*bound.specifier}
