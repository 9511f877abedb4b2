"""A task with dicts, a loss over tokens, decoding and corpus metrics: plugins/spelling.py."""

import itertools
import json
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import benchharness as bh
from benchharness.hyperparameters.config import read_config
from benchharness.training.evaluation.evaluator import Evaluator, models_of
from benchharness.training.initial_state import state_template
from benchharness.training.options import RunOptions
from benchharness.training.packs import programs
from benchharness.training.setup import TrialSetup
from tests.engines.test_packs import assert_lanes_agree
from tests.runtime.test_many_devices import two_processes
from tests.support import PLUGINS, command, hparams, rows, run, virtual_devices

PLUGIN = PLUGINS / "spelling.py"
TASK = {"model": "speller", "dataset": "spelling"}


@pytest.fixture(scope="module")
def examples():
    """Running the file registers its components."""
    return runpy.run_path(str(PLUGIN))["examples"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, examples):
    trial = tmp_path_factory.mktemp("trained")
    return trial, run(hparams(**TASK), trial, num_train_steps=8, eval_steps=[8])[-1]


def logits_of(params, frames):
    for name in ("first", "middle", "head"):
        frames = frames @ params[name]["kernel"] + params[name]["bias"]
        frames = frames if name == "head" else jnp.tanh(frames)
    return frames


def nats_per_token(logits, inputs, targets):
    paddings = np.arange(8) >= inputs["lengths"][:, None], targets["letters"] == 0
    nats = optax.ctc_loss(logits, 1.0 * paddings[0], targets["letters"], 1.0 * paddings[1])
    return nats.sum() / targets["lengths"].sum()


@pytest.mark.parametrize(("streamed", "size"), [(False, 4), (True, 16)])
@pytest.mark.sampled("True-16")
def test_metrics_are_those_of_the_whole_split_at_any_batch_size(tmp_path, examples, streamed, size):
    hps = hparams(**TASK, streamed=streamed, ema_decay=0.5)
    report = run(hps, tmp_path, num_train_steps=8, eval_steps=[8], eval_batch_size=size)[-1]
    inputs, targets, _ = examples(21, 1)
    logits = logits_of(bh.load_checkpoint(tmp_path)["params"], inputs["frames"])
    right = [
        [i for i, _ in itertools.groupby(best[: 2 * n]) if i] == list(letters[:n])
        for best, letters, n in zip(np.argmax(logits, -1), *targets.values(), strict=True)
    ]
    assert 0 < np.mean(right) < 1
    assert report["valid/right"] == np.mean(right)
    assert report["valid/words"] == report["valid/ema_words"] == 21
    expected = float(nats_per_token(logits, inputs, targets))
    assert report["valid/loss"] == pytest.approx(expected, rel=1e-5)
    assert report["valid/longest"] == 4


def test_accumulation_averages_over_the_tokens_of_all_its_batches(tmp_path, trained):
    hps = hparams(**TASK, batch_size=4, total_accumulated_batch_size=16)
    report = run(hps, tmp_path, num_train_steps=8, eval_steps=[8])[-1]
    for column in ("train_cost", "grad_norm", "valid/loss"):
        assert report[column] == pytest.approx(trained[1][column], rel=1e-4)


@pytest.mark.parametrize("matrix", ["gauss_newton", "hessian"])
@pytest.mark.exhaustive
def test_curvature_equals_that_of_the_dense_matrix(trained, examples, matrix):
    inputs, targets, _ = examples(64, 0)
    flat, unravel = ravel_pytree(bh.load_checkpoint(trained[0])["params"])

    def forward(w):
        return logits_of(unravel(w), inputs["frames"])

    def dense(w):
        if matrix == "hessian":
            return jax.hessian(lambda w: nats_per_token(forward(w), inputs, targets))(w)
        logits, jacobian = forward(w), jnp.moveaxis(jax.jacfwd(forward)(w), -1, 0)
        gradient = jax.grad(lambda logits: nats_per_token(logits, inputs, targets))
        curved = jax.vmap(lambda column: jax.jvp(gradient, (logits,), (column,))[1])(jacobian)
        return jacobian.reshape(len(w), -1) @ curved.reshape(len(w), -1).T

    config = {"name": matrix, "matrix": matrix, "num_batches": 4, "num_lanczos_steps": 30}
    (row,) = bh.eval_checkpoints(trained[0], config).to_dict("records")
    expected = np.linalg.eigvalsh(np.asarray(jax.jit(dense)(flat), np.float64))[-1]
    assert row["max_eig_hess"] == pytest.approx(expected, rel=1e-3)


def test_training_stops_when_a_corpus_metric_rises_to_its_target(tmp_path, examples):
    watched = {"early_stopping_target_name": "valid/right", "early_stopping_mode": "above"}
    options = {"num_train_steps": 200, "eval_frequency": 2, "early_stopping_target_value": 0.7}
    *earlier, last = run(hparams(**TASK), tmp_path, **options, **watched)
    assert max(report["valid/right"] for report in earlier) < 0.7 <= last["valid/right"]


def test_only_the_sums_of_a_corpus_metric_outlive_its_batch(examples):
    setup = TrialSetup.for_training(read_config(hparams(**TASK)), RunOptions(eval_batch_size=4))
    evaluator = Evaluator(setup)
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state_template(setup))

    def measure(split, model, batch):
        measured = evaluator.executables[split](*model, state.step, *batch)
        return measured.sums, measured.rows

    launched = evaluator.launch(models_of(state), measure, lambda: None)
    kept = [rows["corpus"] for batches in launched for _, rows in batches]
    assert [leaf.shape for leaf in jax.tree.leaves(kept)] == [(2,)] * 2 * (6 + 6 + 2)


@pytest.mark.slow
@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.exhaustive
def test_each_lane_of_a_pack_has_its_own_corpus_metrics(tmp_path, monkeypatch, examples, at_once):
    monkeypatch.setattr(programs, "_runs_lanes_at_once", lambda setup: at_once)
    target = {"metric": "valid/right", "mode": "above"}
    workload = {"hparam_overrides": TASK, "num_train_steps": 10, "eval_frequency": 5}
    lanes = assert_lanes_agree(tmp_path, workloads={"w": workload | {"target": target}})
    assert len({rows(lane)[-1]["valid/right"] for lane in lanes[2:]}) > 1


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("hardware", ["four devices", "two processes"])
def test_many_devices_give_the_same_loss_and_corpus_metrics(tmp_path, trained, hardware):
    flags = ["train", f"--plugin={PLUGIN}", f"--experiment_dir={tmp_path}", "--num_train_steps=8"]
    flags += ["--eval_steps=8", f"--hparam_overrides={json.dumps(TASK | {'param_shards': 2})}"]
    if hardware == "four devices":
        result = command(*flags, env=virtual_devices(4))
    else:
        result = two_processes(flags)[0]
    assert result.returncode == 0, result.stderr
    for column in ("train_cost", "valid/loss", "valid/right", "valid/words", "test/words"):
        assert float(rows(tmp_path / "1")[-1][column]) == pytest.approx(trained[1][column], 1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": "cross_entropy"}, "the loss cross_entropy cannot take the outputs .*'lengths'"),
        ({"metrics": "classification_metrics"}, "bundle classification_metrics cannot take"),
        ({"label_smoothing": 0.1}, "label_smoothing needs one array of outputs"),
        ({"teacher_checkpoint": "anywhere"}, "teacher_checkpoint needs one array of outputs"),
        ({"initializer": "meta_init"}, "meta_init draws one random array"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_needs_plain_arrays_says_so(tmp_path, examples, change, message):
    with pytest.raises(bh.InputError, match=message):
        run(hparams(**TASK, **change), tmp_path / "trial", num_train_steps=1)
    assert not (tmp_path / "trial").exists()


FAULTY = {
    "has no to_text": lambda o, e: e.to_text,
    "method decode, which the model fully_connected lacks": lambda o, e: e.apply("decode"),
    "rows of the metric m must be a tuple": lambda o, e: bh.CorpusMetric((o.sum(),), max, max),
    "as many numbers": lambda o, e: bh.CorpusMetric((o,), lambda r: [1] * r.argmax(), max),
    "m failed with KeyError.*line": lambda o, e: bh.CorpusMetric((o,), lambda r: {}[0], max),
}


@pytest.mark.parametrize("message", FAULTY)
def test_a_faulty_bundle_is_named(tmp_path, message):
    @bh.registry.metrics.register("faulty")
    def faulty(outputs, targets, evaluation):
        return {"m": FAULTY[message](outputs, evaluation)}

    with pytest.raises(bh.InputError, match=message):
        run(hparams(metrics="faulty"), tmp_path, num_train_steps=0)


def test_a_third_parameter_with_a_default_keeps_it(tmp_path):
    @bh.registry.metrics.register("with_default")
    def with_default(outputs, targets, value=3.0):
        return {"m": jnp.full(len(targets), value)}

    assert run(hparams(metrics="with_default"), tmp_path, num_train_steps=0)[-1]["valid/m"] == 3


SPEC = bh.DataSpec(input_shape=(1,), output_shape=(2,))
ONES = np.ones((20, 1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bh.Dataset.from_arrays(({"x": ONES}, ONES)), "needs the argument spec"),
        (lambda: bh.Dataset.from_source([(1.0, {"y": 1.0})] * 9), "needs the argument spec"),
        (lambda: bh.Dataset.from_arrays(({"x": ONES * np.nan}, ONES), spec=SPEC), "finite"),
        (lambda: bh.Dataset.from_arrays((ONES, {"y": ONES[1:]}), spec=SPEC), "number of examples"),
        (lambda: bh.Dataset.from_arrays((ONES, np.arange(20)), spec=SPEC), "has the label 2,"),
        (lambda: bh.Dataset.from_source([(1.0, -1)] * 9, spec=SPEC), "has the label -1,"),
        (lambda: bh.Dataset.from_source([(1.0, 2, 1.0)] * 9, spec=SPEC), "has the label 2,"),
        (lambda: bh.Dataset.from_arrays((ONES, ONES, -ONES)), "weights of train must be"),
        (lambda: bh.Dataset.from_source([(1.0, 1.0, np.nan)] * 9), "weights of example"),
        (
            lambda: (
                bh.Dataset.from_source(
                    [(np.ones(n), 1.0) for n in range(20)], spec=SPEC
                ).fingerprint
            ),
            "differ in shape.*Pad them",
        ),
    ],
)
def test_wrong_data_is_refused(build, message):
    with pytest.raises(bh.InputError, match=message):
        build()


def test_padding_may_have_any_label():
    spec = bh.DataSpec(input_shape=(1,), output_shape=(3, 2))
    arrays = ONES, np.tile([1, 0, -100], (20, 1)), np.tile([1, 1, 0], (20, 1))
    records = list(zip(*arrays, strict=True))
    for data in (
        bh.Dataset.from_arrays(arrays, spec=spec),
        bh.Dataset.from_source(records, spec=spec),
    ):
        assert data.splits["train"].read(np.arange(1), None)["targets"].tolist() == [[1, 0, -100]]
