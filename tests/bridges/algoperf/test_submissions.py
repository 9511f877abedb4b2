"""AlgoPerf submissions, trained by the harness."""

import json
import math
import signal
import time

import jax
import numpy as np
import pytest

import benchharness as bh
from benchharness.params.paths import by_path
from benchharness.registry.plugins import load_plugins
from benchharness.training.saved_trial import evaluate_checkpoint
from tests.support import (
    PLUGINS,
    assert_same_trial,
    command,
    files_under,
    hparams,
    rows,
    run,
    virtual_devices,
)

ADAMW, RESTLESS = PLUGINS / "adamw_submission.py", PLUGINS / "restless_submission.py"
NOISY = {"model": "noisy_net", "dataset": "noisy_arrays", "batch_size": 20}
MOMENTS = {"beta1": 0.8, "beta2": 0.95, "epsilon": 1e-6, "weight_decay": 0.1}
IDLE = """
import jax
def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    return ()
def update_params(current_param_container, model_state, hyperparameters, global_step, **given):
    params = current_param_container
    {}
    return (), params, model_state
"""


@pytest.fixture(autouse=True, scope="module")
def submissions():
    load_plugins([ADAMW, RESTLESS])


def adamw(own=None, **overrides):
    own = {"learning_rate": 0.02, "warmup_steps": 4, "grad_clip": 0.1} | MOMENTS | (own or {})
    return hparams(optimizer="adamw_submission", opt_hparams=own, **NOISY | overrides)


def restless(**overrides):
    return hparams(optimizer="restless_submission", opt_hparams={"rate": 0.2}, **NOISY | overrides)


@pytest.fixture
def entry(tmp_path):
    """Writes a submission whose step is one line, and returns the name of its optimizer."""

    def write(line="pass", source=IDLE):
        file = tmp_path / tmp_path.name / "submission.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(source.format(line))
        load_plugins([file])
        return tmp_path.name

    return write


def test_train_state_has_the_clocks_of_algoperf_s_runner(tmp_path, entry, capsys):
    source = IDLE.replace("**given", "train_state, **given")
    name, began = entry("print(json.dumps(dict(train_state)))", "import json" + source), time.time()
    first, _ = run(hparams(optimizer=name), tmp_path / "1", num_train_steps=2, eval_frequency=1)
    before, after = map(json.loads, capsys.readouterr().err.splitlines()[-2:])
    assert before["last_eval_time"] == before["accumulated_eval_time"] == 0
    assert began < before["last_step_end_time"] < after["last_eval_time"]
    assert after["last_eval_time"] < after["last_step_end_time"] < time.time()
    assert after["accumulated_eval_time"] == first["eval_time"]
    assert after["accumulated_logging_time"] == 0


@pytest.mark.filterwarnings("ignore:.*counts as a divergence")
def test_a_failure_of_linear_algebra_is_a_divergence(tmp_path, entry):
    name = entry("global_step == 2 and numpy.linalg.inv([[0.0]])", "import numpy" + IDLE)
    with pytest.raises(bh.TrainingDivergedError, match="at step 3"):
        run(hparams(optimizer=name), tmp_path / "1", num_train_steps=5)


@pytest.mark.parametrize(
    ("own", "shared"),
    [
        ({}, {"ema_decay": 0.9}),
        ({"dropout_rate": 0.4, "label_smoothing": 0.1}, {"dataset": "noisy_stream"}),
    ],
    ids=["the model's dropout", "traced dropout and smoothing"],
)
@pytest.mark.filterwarnings("ignore:the submission's dropout_rate replaces the 0.2")
@pytest.mark.sampled("traced dropout and smoothing")
def test_adamw_agrees_with_the_built_in(tmp_path, own, shared):
    schedule = {"schedule": "cosine_warmup", "base_lr": 0.02, "warmup_steps": 4}
    built_in = hparams(
        optimizer="adam",
        opt_hparams=MOMENTS,
        lr_hparams=schedule,
        grad_clip=0.1,
        **NOISY | shared | own,
    )
    norms = {"enable_update_norms": True, "enable_param_norms": True}
    options = {"num_train_steps": 20, "eval_frequency": 10, "training_metrics_config": norms}
    expected = run(built_in, tmp_path / "adam", **options)
    actual = run(adamw(own, **shared), tmp_path / "submission", **options)
    assert all(row["grad_norm"] > 0.1 for row in expected)
    for want, got in zip(expected, actual, strict=True):
        assert math.isnan(got["grad_norm"])
        assert math.isnan(got["learning_rate"])
        for column in ("train_cost", *(key for key in want if "/" in key)):
            assert got[column] == pytest.approx(want[column], rel=1e-3, abs=1e-6), column
    want, got = (bh.load_checkpoint(tmp_path / name) for name in ("adam", "submission"))
    for part in ("params", "batch_stats"):
        for path, array in by_path(want[part]).items():
            np.testing.assert_allclose(by_path(got[part])[path], array, atol=2e-6, err_msg=path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "stop", "code"),
    [
        (adamw, "SIGKILL evaluation 20", -signal.SIGKILL),
        (restless, "SIGTERM evaluation 20", 128 + signal.SIGTERM),
    ],
)
@pytest.mark.exhaustive
def test_a_signal_after_prepare_for_eval_changes_nothing(tmp_path, make, stop, code):
    options = {"num_train_steps": 30, "eval_frequency": 10, "checkpoint_frequency_secs": 0}
    plugins = [ADAMW, RESTLESS, PLUGINS / "noisy.py", PLUGINS / "self_signalling.py"]
    result = command(
        *("train", f"--experiment_dir={tmp_path}", f"--hparam_overrides={make().to_json()}"),
        *(f"--{key}={value}" for key, value in options.items()),
        *(f"--plugin={plugin}" for plugin in plugins),
        env={"STOP_AT": stop},
    )
    assert result.returncode == code, result.stderr
    assert len(rows(tmp_path / "1")) == 1
    run(make(), tmp_path / "1", **options)
    run(make(), tmp_path / "unbroken", **options)
    assert_same_trial(tmp_path / "1", tmp_path / "unbroken")


def test_state_of_every_kind_resumes_on_a_stream_and_evaluates(tmp_path):
    hps, options = restless(dataset="noisy_stream"), {"num_train_steps": 9, "eval_steps": [0, 4]}
    last = run(hps, tmp_path / "unbroken", **options)[-1]
    for _ in range(2):
        reports = bh.train(hps, tmp_path / "broken", **options)
        next(reports)
        reports.close()
    run(hps, tmp_path / "broken", **options)
    assert_same_trial(tmp_path / "broken", tmp_path / "unbroken")
    history = bh.load_checkpoint(tmp_path / "broken")["optimizer_state"]["state"]["history"]
    assert history["preparations"] == {"0": 4, "1": 9}
    assert evaluate_checkpoint(tmp_path / "broken").items() <= last.items()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_devices_agree_with_one(tmp_path):
    [one, *_] = run(adamw(), tmp_path / "one", num_train_steps=10)
    result = command(
        *("train", f"--experiment_dir={tmp_path}", f"--hparam_overrides={adamw().to_json()}"),
        *("--num_train_steps=10", f"--plugin={ADAMW}", f"--plugin={PLUGINS / 'noisy.py'}"),
        env=virtual_devices(2),
    )
    assert result.returncode == 0, result.stderr
    assert float(rows(tmp_path / "1")[0]["train_cost"]) == pytest.approx(one["train_cost"], 1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_algoperfs_search_spaces_run_in_a_study(tmp_path):
    ranges = {
        "learning_rate": {"min": 1e-3, "max": 1e-1, "scaling": "log"},
        "label_smoothing": {"feasible_points": [0.1]},
    }
    points = [{"learning_rate": 0.01, "grad_clip": 1.0}]
    algorithms = {}
    for name, space in {"ranges": ranges, "points": points}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(space))
        overrides = {"optimizer": "adamw_submission"}
        algorithms[name] = {"hparam_overrides": overrides, "search_space": f"{name}.json"}
    target = {"metric": "valid/error_rate", "mode": "below"}
    workload = {"num_train_steps": 2, "hparam_overrides": {"hid_sizes": []}, "target": target}
    study = {"num_trials": 1, "num_studies": 1, "num_seeds": 1, "algorithms": algorithms}
    study |= {"search": "halton", "plugins": [str(ADAMW)]}
    (tmp_path / "study.json").write_text(json.dumps(study | {"workloads": {"digits": workload}}))
    bh.run_study(tmp_path / "study.json", tmp_path / "out")
    trials = [file.parent for file in (tmp_path / "out").rglob("hparams.json")]
    assert [rows(trial)[-1]["global_step"] for trial in trials] == ["2"] * 4
    given = [json.loads((trial / "hparams.json").read_text())["opt_hparams"] for trial in trials]
    assert given.count(points[0]) == 2
    drawn = [each for each in given if each.get("label_smoothing") == 0.1]
    assert [1e-3 < each["learning_rate"] < 1e-1 for each in drawn] == [True, True]


def test_suggestions_yield_to_the_submission_and_the_user_overrides_it():
    hps = hparams(optimizer="adamw_submission", model="simple_cnn", dataset="mnist")
    assert (hps.batch_size, hps.l2_decay_factor) == (64, None)
    assert hparams(optimizer="adamw_submission").batch_size == 128
    assert hparams(optimizer="adamw_submission", dataset="mnist", batch_size=8).batch_size == 8


@pytest.mark.parametrize(
    "override",
    [
        {"lr_hparams.schedule": "cosine"},
        {"grad_clip": 1.0},
        {"l2_decay_factor": 0.1},
        {"label_smoothing": 0.1},
        {"frozen_params": ["role:bias"]},
        {"total_accumulated_batch_size": 256},
        {"sam_rho": 0.1},
        {"model_dtype": "float16"},
        {"quantization": {"weight_bits": 4}},
    ],
    ids=lambda override: next(iter(override)),
)
def test_an_hparam_that_cannot_apply_is_refused(tmp_path, override):
    with pytest.raises(bh.InputError, match=f"so {next(iter(override))} cannot apply"):
        run(hparams(optimizer="adamw_submission", **override), tmp_path / "1")
    assert not (tmp_path / "1").exists()


def test_hparams_without_effect_get_warnings(tmp_path):
    own = {"learning_rate": 0.01, "beta_1": 0.5, "dropout_rate": 0.1}
    hps = hparams(optimizer="adamw_submission", opt_hparams=own, lr_hparams={"base_lr": 1.0})
    hps.deterministic = False  # On a GPU, it would add a warning of its own.
    with pytest.warns(UserWarning, match="hparams") as caught:
        run(hps, tmp_path, num_train_steps=1)
    assert {str(warning.message) for warning in caught} == {
        "the submission adamw_submission has not read opt_hparams.beta_1.",
        "opt_hparams.dropout_rate has no effect, since the model fully_connected has no dropout.",
        "lr_hparams.base_lr has no effect: the submission adamw_submission sets its own rate.",
    }


@pytest.mark.parametrize("own", [{}, {"beta1": 0.5}])
def test_a_missing_hparam_is_named_before_anything_is_written(tmp_path, own):
    with pytest.raises(bh.InputError, match=r"line 12\)\. Set opt_hparams\.learning_rate\."):
        run(hparams(optimizer="adamw_submission", opt_hparams=own), tmp_path / "1")
    assert not (tmp_path / "1").exists()


def test_an_exception_names_its_line_and_loses_nothing(tmp_path, entry):
    hps, trial = hparams(optimizer=entry("1 / (3 - global_step)")), tmp_path / "trial"
    reports = bh.train(hps, trial, num_train_steps=4, eval_frequency=2, checkpoint_frequency_secs=0)
    assert math.isnan(next(reports)["train_cost"])  # It never computes a loss.
    saved = files_under(trial)
    with pytest.raises(bh.InputError, match=r"ZeroDivisionError.*submission\.py, line 7"):
        next(reports)
    assert files_under(trial) == saved
    assert bh.load_checkpoint(trial)["global_step"] == 2


def test_other_shapes_are_refused(tmp_path, entry):
    hps = hparams(optimizer=entry("params = jax.tree.map(lambda w: w[None], params)"))
    with pytest.raises(bh.InputError, match="structure, shapes and dtypes"):
        run(hps, tmp_path / "trial")


def test_divergence_is_found_at_its_step(tmp_path, entry):
    name = entry("params = jax.tree.map(lambda w: w / (2 - global_step), params)")
    with pytest.raises(bh.TrainingDivergedError, match="at step 3"):
        run(hparams(optimizer=name), tmp_path / "trial", num_train_steps=10)


def test_global_variables_do_not_pass_between_trials(tmp_path, entry):
    source = IDLE + "steps = []"
    name = entry("steps.append(global_step); assert steps == [0]", source)
    for trial in "ab":
        assert run(hparams(optimizer=name), tmp_path / trial, num_train_steps=1)


def test_compiling_is_left_out_of_train_time(tmp_path, entry, monkeypatch):
    """The submission moves the clocks: far in a trace, and less in a step."""
    now, real = [0.0], (time.time, time.perf_counter)
    monkeypatch.setattr(time, "time", lambda: real[0]() + now[0])
    monkeypatch.setattr(time, "perf_counter", lambda: real[1]() + now[0])
    monkeypatch.setattr(jax, "skip", lambda s: now.append(now.pop() + s), raising=False)
    source = IDLE + "slow = jax.jit(lambda: jax.jit(lambda: jax.skip(1e5))())"
    name = entry("slow(); jax.skip(1e3)", source)
    report = run(hparams(optimizer=name), tmp_path / "trial", num_train_steps=3)[-1]
    assert round(report["train_time"], -3) == 3e3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import algorithmic_efficiency\nstep = jax.pmap(len)", "uses jax.pmap"),
        ("from algoperf.pytorch_utils import pytorch_setup\nimport torch", "PyTorch submission"),
    ],
)
def test_other_kinds_of_submission_are_refused(entry, line, message):
    with pytest.raises(bh.InputError, match=message):
        entry(source=IDLE.replace("import jax", "import jax" * ("pmap" in line)) + line)


def test_a_submission_cannot_take_a_built_in_name(tmp_path):
    (tmp_path / "muon.py").write_text(IDLE.format("pass"))
    with pytest.raises(bh.InputError, match="Rename its file, say to my_muon"):
        load_plugins([tmp_path / "muon.py"])
