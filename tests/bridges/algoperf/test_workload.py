"""The workload that a submission sees, and the commands on a submission."""

import jax
import numpy as np
import pytest

from benchharness.bridges.algoperf.dropout import DropoutOverride
from benchharness.hyperparameters.config import read_config
from benchharness.models.vision.unet import ConvBlock
from benchharness.params.paths import by_path
from benchharness.registry.plugins import load_plugins
from benchharness.training.options import read_options
from benchharness.training.setup import TrialSetup
from benchharness.training.steppers.algoperf_workload import SubmissionWorkload
from tests.datasets.written_pairs import TINY_TRANSLATION, write_aligned
from tests.datasets.written_recordings import TINY, write_fastmri, write_librispeech
from tests.support import PLUGINS, hparams, python, run

ADAMW = PLUGINS / "adamw_submission.py"


@pytest.fixture(autouse=True, scope="module")
def submission():
    load_plugins([ADAMW])


def setup_of(**overrides):
    config = read_config(hparams(optimizer="adamw_submission", **overrides))
    return TrialSetup.for_training(config, read_options({}))


def types_of(**overrides):
    workload = SubmissionWorkload(setup_of(**overrides), [])
    return {path: kind.name for path, kind in by_path(workload.model_params_types).items()}


def test_parameter_types():
    assert types_of(model="noisy_net", dataset="noisy_arrays", convolve=True) == {
        "/BatchNorm_0/bias": "BATCH_NORM_BIAS",
        "/BatchNorm_0/scale": "BATCH_NORM_SCALE",
        "/Conv_0/kernel": "CONV_WEIGHT",
        "/Dense_0/kernel": "WEIGHT",
        "/Dense_1/bias": "BIAS",
        "/Dense_1/kernel": "WEIGHT",
    }
    types = types_of(model="vit", variant="Ti/4", num_layers=1)
    for ending, name in {
        "query/kernel": "ATTENTION_Q",
        "out/kernel": "ATTENTION_OUT",
        "value/bias": "ATTENTION_BIAS",
        "LayerNorm_0/scale": "LAYER_NORM_SCALE",
        "LayerNorm_0/bias": "LAYER_NORM_BIAS",
    }.items():
        assert {kind for path, kind in types.items() if path.endswith(ending)} == {name}


def test_dropout_follows_the_mode_and_batch_norm_its_own_flag():
    from algoperf.spec import ForwardPassMode

    setup = setup_of(model="noisy_net", dataset="noisy_arrays")
    workload, key = SubmissionWorkload(setup, []), jax.random.PRNGKey(0)
    inputs = np.random.default_rng(0).normal(size=(8, 6, 6, 1)).astype(np.float32)
    params, state = setup.workload.network.init(key, inputs)

    def forward(mode, update, rate=None):
        return workload.model_fn(params, {"inputs": inputs}, state, mode, key, update, rate)

    def by_hand(with_batch_statistics):
        x = inputs.reshape(8, -1) @ params["Dense_0"]["kernel"]
        mean, variance = (x.mean(0), x.var(0)) if with_batch_statistics else (0, 1)
        return np.maximum((x - mean) / np.sqrt(variance + 1e-5), 0) @ params["Dense_1"]["kernel"]

    for update in (False, True):
        outputs, new_state = forward(ForwardPassMode.EVAL, update)
        np.testing.assert_allclose(outputs, by_hand(update), atol=1e-5)
        assert (new_state is not state) == update
        assert not np.allclose(forward(ForwardPassMode.TRAIN, update)[0], outputs, atol=1e-2)
        with pytest.warns(UserWarning, match="replaces the 0.2 of the model noisy_net"):
            undropped, _ = forward(ForwardPassMode.TRAIN, update, 0.0)
        np.testing.assert_allclose(undropped, outputs, atol=1e-5)


def test_a_submissions_rate_drops_the_channels_of_a_unet():
    key, images = jax.random.key(0), np.random.default_rng(0).normal(size=(4, 3, 3, 1))
    variables = ConvBlock(4, 0.0).init(key, images, False)
    expected = ConvBlock(4, 0.5).apply(variables, images, True, rngs={"dropout": key})
    with DropoutOverride(0.5, key, model_trains=True).intercepting():
        found = ConvBlock(4, 0.0).apply(variables, images, True, rngs={"dropout": key})
    np.testing.assert_array_equal(found, expected)
    assert (found == 0).all((1, 2)).any()


@pytest.mark.parametrize(
    ("model", "write_data", "loss_type"),
    [
        ("encoder_decoder", write_aligned, "SOFTMAX_CROSS_ENTROPY"),
        ("deepspeech", write_librispeech, "CTC_LOSS"),
        ("unet", write_fastmri, "MEAN_ABSOLUTE_ERROR"),
    ],
)
def test_translation_speech_and_mri_have_their_loss_types(tmp_path, model, write_data, loss_type):
    sizes = TINY.get(model, TINY_TRANSLATION)
    config = read_config(hparams(optimizer="adamw_submission", model=model, batch_size=2, **sizes))
    setup = TrialSetup.for_training(config, read_options({"data_dir": write_data(tmp_path)}))
    assert SubmissionWorkload(setup, []).loss_type.name == loss_type


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_commands_work_and_import_no_torch(tmp_path):
    hps = hparams(optimizer="adamw_submission", opt_hparams={"learning_rate": 0.01})
    run(hps, tmp_path / "1", num_train_steps=2)
    curvature = '{"num_lanczos_steps": 2, "num_batches": 1}'
    commands = [
        ["list", "optimizers", "adamw_submission"],
        ["params", f"--hparam_overrides={hps.to_json()}"],
        ["eval", str(tmp_path / "1")],
        ["hessian", f"--checkpoint_dir={tmp_path / '1'}", f"--hessian_eval_config={curvature}"],
        ["check", "--optimizer=adamw_submission"],
    ]
    script = f"""
import sys
from benchharness.cli.app import run
codes = [run([*words, "--plugin={ADAMW}"]) for words in {commands}]
print(codes, "torch" in sys.modules)
"""
    result = python("-c", script)
    assert result.stdout.endswith("[0, 0, 0, 0, 2] False\n"), result.stderr
    for text in ("The AlgoPerf submission", "input,64,20,1,adamw_submission", "valid/error_rate"):
        assert text in result.stdout
    assert "benchharness train --num_train_steps=100" in result.stderr
    [measured] = tmp_path.rglob("hessian/measurements.csv")
    assert "max_eig_hess" in measured.read_text()
