import math

import pytest

from benchharness.errors import InputError
from tests import support

pytestmark = pytest.mark.slow

BOUNDS = [{"callback_name": "activation_bounds"}]


@pytest.mark.exhaustive
def test_on_fashion_mnist_8_bits_end_within_a_point_of_float_and_4_within_3(
    fashion_mnist_dir, tmp_path
):
    errors = {}
    for bits in (None, 8, 4):
        hps = support.hparams(
            dataset="fashion_mnist",
            hid_sizes=[64, 64],
            lr_hparams={"schedule": "cosine", "base_lr": 0.05},
            quantization={"weight_bits": bits, "activation_bits": bits, "unsigned": ["*"]},
        )
        options = {"num_train_steps": 1500, "eval_frequency": 1500, "eval_batch_size": 1000}
        (report,) = support.run(hps, tmp_path / str(bits), data_dir=fashion_mnist_dir, **options)
        errors[bits] = report["test/error_rate"]
    print(errors)
    assert errors[None] < 0.16
    assert errors[None] != errors[8] < errors[None] + 0.01
    assert errors[None] != errors[4] < errors[None] + 0.03


def test_a_float_trial_continues_quantized_with_logged_bounds_and_back(tmp_path):
    support.run(support.hparams(), tmp_path / "float", num_train_steps=100, eval_frequency=100)
    bits = {"activation_bits": 8, "activation_bound_start_step": 105}
    early, late = support.run(
        support.hparams(quantization=bits),
        tmp_path / "quantized",
        external_checkpoint_path=tmp_path / "float",
        num_train_steps=110,
        eval_steps=[105],
        callback_configs=BOUNDS,
    )
    assert math.isnan(early["activation_bounds/Dense_0/max"])
    assert late["activation_bounds/Dense_0/max"] == pytest.approx(1)  # The brightest pixel.
    assert late["valid/error_rate"] < 0.15
    options = {"external_checkpoint_path": tmp_path / "quantized", "num_train_steps": 0}
    (back,) = support.run(support.hparams(), tmp_path / "back", **options)
    assert back["valid/ce_loss"] == pytest.approx(late["valid/ce_loss"], abs=0.03)
    with pytest.raises(InputError, match="needs automatic bounds"):
        support.run(support.hparams(), tmp_path / "refused", callback_configs=BOUNDS)
