"""Programs are shared exactly when all that is compiled into them is equal."""

import dataclasses

import numpy as np
import pytest

from benchharness.hyperparameters.config import read_config
from benchharness.runtime.compiler import Program, key_of
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from tests.support import count_compilations, hparams


@dataclasses.dataclass(frozen=True)
class Settings:
    values: dict


def scale(settings, x):
    return x * settings.values["factor"]


def test_equal_static_arguments_share_a_program_and_others_do_not():
    def times(factor, size=2):
        return np.asarray(Program(scale, Settings({"factor": factor}))(np.ones(size, np.int32)))

    times(3)
    with count_compilations() as compiled:
        assert times(3).tolist() == [3, 3]
        assert compiled == []
    assert times(4).tolist() == [4, 4]
    assert times(3, size=1).tolist() == [3]
    assert times(3.0).dtype == np.float32


@pytest.mark.parametrize(
    ("change", "shares"),
    [
        ({"rng_seed": 5}, True),
        ({"lr_hparams": {"schedule": "cosine", "base_lr": 0.5}}, True),
        ({"opt_hparams.momentum": 0.5, "grad_clip": 2.0}, True),
        ({"initializer": "orthogonal", "metrics": "top5_classification_metrics"}, True),
        ({"opt_hparams.momentum": 0.0}, False),
        ({"grad_clip": None}, False),
        ({"batch_size": 64}, False),
        ({"train_size": 500}, False),
        ({"hid_sizes": [7]}, False),
        ({"loss": "mean_squared_error"}, False),
        ({"quantization.weight_bits": 8}, False),
    ],
    ids=str,
)
def test_trials_share_a_step_if_they_differ_only_in_its_arguments(change, shares):
    def key(**overrides):
        config = read_config(hparams(**{"grad_clip": 1.0} | overrides))
        return key_of(TrialSetup.for_training(config, RunOptions()).step_spec)

    assert (key(**change) == key()) is shares
