import json
import os
import subprocess
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def measured(pytestconfig):
    four = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    child = subprocess.run(
        [sys.executable, "-m", "tests.optimizers.shampoo.on_four_devices"],
        cwd=pytestconfig.rootpath,
        env=os.environ | four,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.mark.parametrize(
    ("four", "one"), [("eigh", "eigh"), ("sharded", "eigh"), ("newton", "eigh"), ("soap", "soap")]
)
@pytest.mark.exhaustive
def test_four_devices_give_what_one_gives(measured, four, one):
    updates = measured[f"{four} on 4"]["updates"], measured[f"{one} on 1"]["updates"]
    np.testing.assert_allclose(*updates, atol=1e-4)


@pytest.mark.parametrize("setting", ["eigh", "sharded", "soap"])
def test_each_device_decomposes_a_quarter_of_the_matrices(measured, setting):
    assert measured["eigh on 1"]["roots"] == 22
    assert measured[f"{setting} on 4"]["roots"] == 6


def test_sharding_leaves_each_device_a_quarter_of_the_statistics_and_roots(measured):
    assert measured["eigh on 4"]["matrices_held"] == 2 * 22
    assert measured["sharded on 4"]["matrices_held"] == 2 * 6


def test_sharded_state_is_stored_without_padding_and_restores_exactly(measured):
    assert measured["sharded on 4"]["matrices_stored"] == 2 * 22
    assert measured["sharded on 4"]["restores_exactly"]
