import json
import math

import jax
import numpy as np
import pytest

import benchharness as bh
from benchharness.datasets.core.dataset import Location
from benchharness.hyperparameters.config import read_config
from benchharness.runtime import compiler
from benchharness.training.options import RunOptions
from benchharness.training.setup import num_train_steps
from benchharness.training.step.batches import augmented
from benchharness.training.step.objective import Objective
from benchharness.training.step.rates import BLOCK, Rates
from benchharness.training.workload.dataset_loading import load_dataset
from benchharness.training.workload.description import Workload
from tests import support
from tests.datasets import written_data

TRAIN_SIZE = 1_281_167

SMALL_RESNET = {"stage_depths": [1], "num_filters": 4}
SMALL_QUANTIZED = SMALL_RESNET | {"quantization.activation_bound_start_step": 3}
SMALL_DENSENET = {"growth_rate": 2, "stage_depths": [1, 1]}
SMALL_MODELS = {
    "resnet50_tpu": SMALL_RESNET,
    "resnet50_jaxline": SMALL_RESNET,
    "resnet50_w8a8": SMALL_QUANTIZED,
    "resnet50_w4a4": SMALL_QUANTIZED,
    "nfnet_f0": {"group_width": 8, "stage_depths": [1], "eval_image_size": 40},
    # The depth is only a name for the two sizes, so these share one compiled step.
    **{f"densenet{n}": SMALL_DENSENET | {"num_layers": 121} for n in (121, 161, 169)},
}


def steps_down(peak):
    factors = {0: 0, 2.5: 0.5, 5: 1, 29.99: 1, 30: 0.1, 59.99: 0.1, 60.01: 0.01, 80.01: 0.001}
    return {epoch: peak * factor for epoch, factor in factors.items()}


def cosine(peak, last_epoch, end=0.0):
    quarter = end + (1 - end) * (1 + math.cos(math.pi / 4)) / 2
    span = last_epoch - 5
    factors = {0: 0, 2.5: 0.5, 5: 1, 5 + span / 4: quarter, last_epoch: end}
    return {epoch: peak * factor for epoch, factor in factors.items()}


@pytest.mark.parametrize(
    ("recipe", "steps", "rate_by_epoch"),
    [
        ("resnet50_tpu", 112_602, steps_down(0.4)),
        ("resnet50_jaxline", 112_602, cosine(0.4, 90)),
        ("nfnet_f0", 112_602, cosine(1.6, 360)),
        *((f"densenet{n}", 450_410, steps_down(0.1)) for n in (121, 161, 169)),
        *(
            (f"resnet50_{bits}", 39_098, cosine(3.2, 200, 0.001) | {225: 0.0016, 250: 0})
            for bits in ("w8a8", "w4a4")
        ),
    ],
)
def test_each_recipe_has_its_length_and_its_rates_at_key_epochs(recipe, steps, rate_by_epoch):
    config = read_config(bh.build_hparams(hparam_file=recipe))
    assert num_train_steps(RunOptions(), config.training, TRAIN_SIZE) == steps
    assert (config.optimizer.name, config.optimizer.hparams["momentum"]) == ("nesterov", 0.9)
    rates = Rates(config, steps, TRAIN_SIZE)
    for epoch, expected in rate_by_epoch.items():
        block, offset = divmod(round(epoch * TRAIN_SIZE / config.training.examples_per_step), BLOCK)
        assert rates.block(block)[offset] == pytest.approx(expected, rel=2e-3, abs=1e-6), epoch


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    root = tmp_path_factory.mktemp("imagenet")
    for number, split in enumerate(["train"] * 16 + ["val"] * 4):
        synset, image = ("n01440764", "n15075141")[number % 2], written_data.photograph(number)
        written_data.write(root / split / synset / f"{number}.JPEG", written_data.encode(image))
    return root


@pytest.fixture(scope="module")
def sample(real_data, tmp_path_factory):
    return written_data.as_train_and_val(real_data, tmp_path_factory.mktemp("sample"))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SMALL_MODELS)
@pytest.mark.exhaustive
def test_each_recipe_traces_at_full_size(recipe, photographs):
    config = read_config(bh.build_hparams(hparam_file=recipe))
    workload = Workload.of(config, load_dataset(config, Location(photographs)))
    rows = config.training.batch_size
    stored = {
        "inputs": jax.ShapeDtypeStruct((rows, *workload.dataset.spec.input_shape), np.uint8),
        "targets": jax.ShapeDtypeStruct((rows,), np.int32),
    }

    def objective(params, model_state, stored):
        batch = augmented(workload, stored, 0, 0)
        return Objective(workload, config.training)(
            params, model_state, batch, 0, jax.random.key(0)
        )

    outline = workload.abstract_model
    cost, model_state = jax.eval_shape(objective, outline.params, outline.model_state, stored)
    assert (cost.shape, cost.dtype) == ((), np.float32)
    assert compiler.shapes(model_state) == compiler.shapes(outline.model_state)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SMALL_MODELS)
@pytest.mark.exhaustive
def test_each_recipe_trains_when_small_and_resumes_bit_for_bit(recipe, sample, tmp_path):
    sizes = SMALL_MODELS[recipe] | {"image_size": 32, "batch_size": 8, "valid_size": 8}
    if bh.build_hparams(hparam_file=recipe).total_accumulated_batch_size:
        sizes["total_accumulated_batch_size"] = 16
    hps = bh.build_hparams(hparam_file=recipe, hparam_overrides=sizes)
    options = {"data_dir": sample, "num_train_steps": 6, "eval_frequency": 2}
    reports = support.run(hps, tmp_path / "unbroken", checkpoint_steps=[2], **options)
    for _ in range(2):  # Before the bounds of quantization are set, and after.
        trial = bh.train(hps, tmp_path / "resumed", **options)
        next(trial)
        trial.close()
    assert support.run(hps, tmp_path / "resumed", **options)[-1]["preemption_count"] == 2
    support.assert_same_trial(tmp_path / "unbroken", tmp_path / "resumed")
    assert all(math.isfinite(report["valid/ce_loss"]) for report in reports)
    early, late = (bh.load_checkpoint(tmp_path / "unbroken", step)["params"] for step in (2, 6))
    assert (early["head"]["kernel"] != late["head"]["kernel"]).any()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_main_command_lowers_a_resnets_cost_on_real_photographs(sample, tmp_path):
    sizes = {
        "stage_depths": [1],
        "num_filters": 8,
        "image_size": 32,
        "batch_size": 20,
        "train_size": 20,
    }
    flags = ["--model=resnet", "--dataset=imagenet", f"--hparam_overrides={json.dumps(sizes)}"]
    flags += [f"--data_dir={sample}", f"--experiment_dir={tmp_path}", "--num_train_steps=40"]
    result = support.python("-m", "benchharness.main", *flags, "--eval_num_batches=0")
    assert result.returncode == 0, result.stderr
    costs = [float(row["train_cost"]) for row in support.rows(tmp_path / "1")]
    assert costs[0] > 6.5
    assert costs[-1] < 3.5
