import collections
import csv
import io
import json

import jax
import jiwer
import numpy as np
import pytest

import benchharness as bh
from benchharness import losses
from benchharness.cli import app
from benchharness.hyperparameters.config import read_config
from benchharness.training.evaluation.evaluator import Evaluator
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from tests.datasets.written_data import read_all
from tests.datasets.written_recordings import TEXTS, TINY, write_fastmri, write_librispeech
from tests.support import hparams, run


@pytest.mark.parametrize(
    ("name", "count"),
    [("conformer", 32_321_792), ("deepspeech", 18_381_312), ("fastmri", 7_756_097)],
)
@pytest.mark.sampled("fastmri-7756097")
def test_a_recipe_has_algoperfs_size_without_data(capsys, name, count):
    assert app.run(["cost", f"--hparam_file=algoperf_{name}"]) == 0
    assert json.loads(capsys.readouterr().out)["num_params"] == count


@pytest.mark.parametrize(
    ("name", "first", "hidden", "scales"),
    [
        ("conformer", "/Subsample_0/Conv_0/kernel", 2 + 4 * 12, 4 * 7 + 1),
        ("deepspeech", "/Subsample_0/Conv_0/kernel", 2 + 6 * 16 + 3, 9 + 1),
        ("fastmri", "/ConvBlock_0/Conv_0/kernel", 17 + 4, 0),
    ],
    ids=["conformer", "deepspeech", "fastmri"],
)
@pytest.mark.sampled("fastmri")
def test_a_recipe_has_the_right_roles(capsys, name, first, hidden, scales):
    muon = '--hparam_overrides={"optimizer": "muon"}'
    assert app.run(["params", f"--hparam_file=algoperf_{name}", muon]) == 0
    paths = collections.defaultdict(list)
    for row in csv.DictReader(io.StringIO(capsys.readouterr().out)):
        paths[row["role"]].append(row["path"])
        assert row["group"] == ("muon" if row["role"] in ("input", "hidden") else "adam")
    assert (paths.pop("input"), paths.pop("head")) == ([first], ["/head/kernel"])
    assert (len(paths["hidden"]), len(paths["scale"])) == (hidden, scales)
    for role, own in paths.items():
        assert all(path.endswith("kernel" if role == "hidden" else role) for path in own)


def random_variables(module, inputs):
    """Biases and running means that are not 0, so that padding would show."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda x: module.init(jax.random.key(0), x, train=False), inputs)
    variables = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)
    return variables | {"batch_stats": jax.tree.map(abs, variables["batch_stats"])}


def setup_of(model, folder, **more):
    write = write_fastmri if model == "unet" else write_librispeech
    config = read_config(hparams(model=model, **TINY[model] | more))
    return TrialSetup.for_training(config, RunOptions(data_dir=write(folder)))


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("model", ["conformer", "deepspeech"])
@pytest.mark.sampled("conformer-True", "deepspeech-True")
def test_padding_changes_no_clips_loss_and_no_statistic(tmp_path, model, train):
    """The first padding ends with the longest clip, on an odd frame. The second holds noise."""
    results = []
    for seconds, noise in ((0.55, 0), (0.8, 5)):
        workload = setup_of(model, tmp_path, max_clip_seconds=seconds, dropout_rate=0).workload
        stored = read_all(workload.train_split)
        stored["inputs"]["lengths"] += [160, 170, 1, 330, 0, 0]

        def measure(variables, stored, workload=workload, noise=noise):
            batch = workload.prepare(stored)
            features = batch["inputs"]["features"]
            inputs = batch["inputs"] | {"features": features + noise * (features == 0)}
            outputs, state = workload.module.apply(variables, inputs, train, mutable="batch_stats")
            return losses.ctc(outputs, batch["targets"]), state

        variables = random_variables(workload.module, workload.abstract_inputs)
        results.append(jax.tree.leaves(jax.jit(measure)(variables, stored)))
    assert np.isfinite(results[0][0]).all()
    for short, long in zip(*results, strict=True):
        np.testing.assert_allclose(short, long, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("model", ["deepspeech", "unet"])
@pytest.mark.sampled("unet")
def test_no_outputs_leave_the_device_in_evaluation(tmp_path, model):
    setup = setup_of(model, tmp_path, batch_size=4)
    fetched = jax.tree.leaves(Evaluator(setup).executables["valid"].out_info)
    assert [x.shape for x in fetched if x.dtype == np.float32] == [
        (3,) if model == "unet" else (2,)
    ]
    assert all(x.ndim <= 2 for x in fetched)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "optimizer"), [*((model, "muon") for model in TINY), ("deepspeech", "adam")]
)
@pytest.mark.sampled("deepspeech-adam")
def test_a_model_learns(tmp_path, model, optimizer):
    setup = setup_of(model, tmp_path / "data")
    algorithm = {"optimizer": optimizer, "lr_hparams": {"base_lr": 0.02}, "batch_size": 4}
    hps = hparams(model=model, **TINY[model], **algorithm)
    options = {"num_train_steps": 30, "eval_steps": [0], "data_dir": tmp_path / "data"}
    first, last = run(hps, tmp_path / "trial", **options)
    column = "valid/pixel_absolute_error" if model == "unet" else "valid/ctc_loss"
    assert last[column] < 0.8 * first[column]
    if model == "unet":
        return

    stored, workload = bh.load_checkpoint(tmp_path / "trial"), setup.workload
    variables = {name: stored[name] for name in ("params", "batch_stats")}

    def forward(batch):
        batch = workload.prepare(batch)
        outputs = workload.module.apply(variables, batch["inputs"], False)
        return outputs, losses.ctc(outputs, batch["targets"])

    outputs, per_token = jax.device_get(jax.jit(forward)(read_all(setup.dataset.splits["valid"])))
    paths = (p[:n] for p, n in zip(outputs["logits"].argmax(-1), outputs["lengths"], strict=True))
    heard = [setup.dataset.to_text(path[np.diff(path, prepend=0) != 0]) for path in paths]
    assert last["valid/wer"] == jiwer.wer(TEXTS[:3], heard)
    weights = [len(text) for text in TEXTS[:3]]
    assert last[column] == pytest.approx(np.average(per_token, weights=weights), rel=1e-4)


def test_a_unet_keeps_an_odd_size_and_refuses_other_tasks():
    unet, shape = bh.registry.models.get("unet"), (11, 14, 2)
    spec, images = bh.DataSpec(input_shape=shape, output_shape=(11, 14, 3)), np.ones((1, *shape))
    module = unet(spec, num_levels=2)
    outputs, _ = jax.eval_shape(lambda: module.init_with_output(jax.random.key(0), images, False))
    assert outputs.shape == (1, 11, 14, 3)
    with pytest.raises(bh.InputError, match="num_levels is 3, which leaves under 2 by 2"):
        unet(spec, num_levels=3)
    with pytest.raises(bh.InputError, match=r"needs an output for each of the \(11, 14\) pixels"):
        unet(bh.DataSpec(input_shape=shape, output_shape=(10,)))
