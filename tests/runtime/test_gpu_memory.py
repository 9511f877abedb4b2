"""What JAX makes of the variables that the harness sets, by the function that reads them."""

import os
from unittest import mock

import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options_of_jax

from benchharness.errors import InputError
from benchharness.runtime import gpu_memory
from benchharness.studies.executors.side_by_side import shares
from tests.support import python


@pytest.mark.parametrize(
    ("own", "whole"),
    [
        ({}, 0.75),
        ({"XLA_CLIENT_MEM_FRACTION": ".9"}, 0.9),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.6"}, 0.6),
    ],
)
def test_trials_that_share_a_gpu_divide_what_one_would_get(own, whole):
    with mock.patch.dict(os.environ, own | {"CUDA_VISIBLE_DEVICES": "0"}, clear=True):
        assert gpu_memory.environment_for(1) == gpu_memory.environment_for(0) == {}
        fractions = []
        for environment in shares(None, 0.25, is_timed=False):
            with mock.patch.dict(os.environ, environment):
                fractions.append(options_of_jax()["memory_fraction"])
    assert fractions == pytest.approx([whole / 4] * 4)


def test_a_fraction_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "90%")
    with pytest.raises(InputError, match="XLA_CLIENT_MEM_FRACTION must be a number"):
        gpu_memory.fraction()


@pytest.mark.slow
def test_a_command_leaves_unused_memory_to_pytorch():
    pytest.importorskip("torch")
    program = """
import os
from jaxlib import xla_client
from benchharness.runtime import process_settings
os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
process_settings.tune()
print(xla_client.generate_pjrt_gpu_plugin_options()["preallocate"])
"""
    assert python("-c", program).stdout == "False\n"
