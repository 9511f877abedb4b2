import functools
import json

import numpy as np
import pytest

from tests.support import ROOT, forked, virtual_devices

pytestmark = pytest.mark.slow


@functools.cache
def measured(setting, num_devices):
    module = "tests.optimizers.shampoo.on_four_devices"
    child = forked("-m", module, setting, num_devices, cwd=ROOT, env=virtual_devices(4))
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.mark.parametrize(
    ("four", "one"), [("eigh", "eigh"), ("sharded", "eigh"), ("newton", "eigh"), ("soap", "soap")]
)
@pytest.mark.exhaustive
def test_four_devices_give_what_one_gives(four, one):
    updates = measured(four, 4)["updates"], measured(one, 1)["updates"]
    np.testing.assert_allclose(*updates, atol=1e-4)


@pytest.mark.parametrize("setting", ["eigh", "sharded", "soap"])
@pytest.mark.sampled("sharded")
def test_each_device_decomposes_a_quarter_of_the_matrices(setting):
    assert measured("eigh", 1)["roots"] == 22
    assert measured(setting, 4)["roots"] == 6


def test_sharding_leaves_each_device_a_quarter_of_the_statistics_and_roots():
    assert measured("eigh", 4)["matrices_held"] == 2 * 22
    assert measured("sharded", 4)["matrices_held"] == 2 * 6


def test_sharded_state_is_stored_without_padding_and_restores_exactly():
    assert measured("sharded", 4)["matrices_stored"] == 2 * 22
    assert measured("sharded", 4)["restores_exactly"]
