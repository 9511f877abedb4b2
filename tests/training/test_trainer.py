import collections
import json
import math

import numpy as np
import pytest

import benchharness as bh
from benchharness.params.paths import by_path
from benchharness.runtime import compiler
from tests.support import (
    assert_same_trial,
    count_compilations,
    files_under,
    hparams,
    repeatable,
    rows,
    run,
)


def metadata(trial):
    return json.loads((trial / "meta_data.json").read_text())


def steps(reports):
    return [int(report["global_step"]) for report in reports]


def test_a_trial_reports_keeps_checkpoints_and_continues_as_in_init2winit(tmp_path):
    hps = hparams(lr_hparams={"schedule": "cosine", "base_lr": 0.1})
    options = {"eval_frequency": 10, "eval_batch_size": 16, "eval_num_batches": 5}
    first = run(hps, tmp_path, num_train_steps=40, checkpoint_steps=[1, 3, 15], **options)
    assert steps(first) == [10, 20, 30, 40]
    assert {p.name for p in (tmp_path / "checkpoints").iterdir()} == {"ckpt_1", "ckpt_3", "ckpt_15"}
    assert first[-1]["valid/num_examples"] == first[-1]["train/num_examples"] == 5 * 16
    assert first[-1]["epoch"] == 40 * 128 // 1197
    assert first[-1]["preemption_count"] == 0

    with pytest.warns(UserWarning, match="followed the schedule for 40 steps"):
        more = run(hps, tmp_path, num_train_steps=100, **options)
    assert steps(more) == [50, 60, 70, 80, 90, 100]
    assert more[-1]["preemption_count"] == 1
    expected = 0.1 * (1 + math.cos(0.99 * math.pi)) / 2
    assert more[-1]["learning_rate"] == pytest.approx(expected, rel=1e-5)
    assert [{k: float(v) for k, v in row.items()} for row in rows(tmp_path)] == first + more
    assert metadata(tmp_path)["schedule_changes"] == [
        {"global_step": 40, "from_num_train_steps": 40, "to_num_train_steps": 100}
    ]


@pytest.mark.parametrize(
    ("overrides", "options", "expected"),
    [
        ({}, {"num_train_steps": 25, "eval_frequency": 10}, [10, 20, 25]),
        ({}, {"num_train_steps": 25, "eval_steps": "0, 7"}, [0, 7, 25]),
        ({}, {"num_train_steps": 25, "eval_steps": [7], "eval_frequency": 20}, [7, 20, 25]),
        ({}, {"num_train_steps": 0}, [0]),
        ({}, {}, list(range(100, 1001, 100))),
        ({"num_epochs": 2.5}, {"eval_frequency": 100}, [int(2.5 * 1197 / 128)]),
    ],
)
def test_reports_come_at_the_steps_asked_for_and_at_the_last(
    tmp_path, overrides, options, expected
):
    assert steps(run(hparams(**overrides), tmp_path, **options)) == expected


def test_the_cost_is_the_mean_since_the_last_report(tmp_path):
    each = run(hparams(), tmp_path / "a", num_train_steps=8, eval_frequency=1)
    pooled = run(hparams(), tmp_path / "b", num_train_steps=8, eval_frequency=4)
    expected = np.reshape([report["train_cost"] for report in each], (2, 4)).mean(1)
    np.testing.assert_allclose([report["train_cost"] for report in pooled], expected, rtol=1e-6)


def test_early_stopping_ends_at_the_first_report_that_meets_the_target(tmp_path):
    options = {"num_train_steps": 200, "eval_frequency": 10}
    whole = run(hparams(), tmp_path / "whole", **options)
    target = whole[4]["valid/error_rate"]
    first = next(i for i, report in enumerate(whole) if report["valid/error_rate"] <= target)
    options |= {
        "early_stopping_target_name": "valid/error_rate",
        "early_stopping_target_value": target,
        "early_stopping_mode": "less",
    }
    assert repeatable(run(hparams(), tmp_path / "a", **options)) == repeatable(whole[: first + 1])
    assert metadata(tmp_path / "a")["stop_reason"] == "target"
    assert run(hparams(), tmp_path / "a", **options | {"num_train_steps": 500}) == []


@pytest.mark.parametrize("stop_after", [None, 3])
def test_patience_survives_a_stop_in_its_middle(tmp_path, stop_after):
    options = {
        "num_train_steps": 8,
        "eval_frequency": 1,
        "callback_configs": [{"callback_name": "scripted", "values": [1, 3, 2, 3, 0, 9, 9, 9]}],
        "early_stopping_target_name": "scripted/value",
        "early_stopping_mode": "above",
        "early_stopping_patience": 3,
    }
    for report in bh.train(hparams(), tmp_path, **options):
        if report["global_step"] == stop_after:
            break
    run(hparams(), tmp_path, **options)
    assert steps(rows(tmp_path)) == [1, 2, 3, 4, 5]
    assert metadata(tmp_path)["stop_reason"] == "patience"


def test_a_time_budget_ends_the_trial_with_a_report(tmp_path):
    (report,) = run(hparams(), tmp_path, num_train_steps=10**9, max_train_secs=0.05)
    assert report["train_time"] >= 0.05
    assert bh.load_checkpoint(tmp_path)["global_step"] == report["global_step"]
    assert metadata(tmp_path)["stop_reason"] == "max_train_secs"


def test_rescaling_a_layer_changes_only_that_tensor(tmp_path):
    run(hparams(), tmp_path / "a", num_train_steps=0)
    run(hparams(layer_rescale_factors={"/Dense_1/kernel": 100}), tmp_path / "b", num_train_steps=0)
    plain, rescaled = (by_path(bh.load_checkpoint(tmp_path / name)["params"]) for name in "ab")
    for path in plain:
        factor = np.float32(100 if path == "/Dense_1/kernel" else 1)
        np.testing.assert_array_equal(rescaled[path], plain[path] * factor)
    assert "/Dense_1/kernel" in (tmp_path / "b" / "init_measurements.csv").read_text()


def test_divergence_stops_at_its_step_and_keeps_the_earlier_rows(tmp_path):
    jump = {"schedule": "piecewise_constant", "decay_events": [24], "decay_factors": [1e35]}
    hps, options = hparams(lr_hparams=jump), {"num_train_steps": 1000, "eval_frequency": 10}
    # Update 26 is the first at the huge rate, so the cost of step 27 overflows.
    with pytest.raises(bh.TrainingDivergedError, match="at step 27"):
        run(hps, tmp_path, **options)
    assert steps(rows(tmp_path)) == [10, 20]
    assert metadata(tmp_path)["status"] == "diverged"
    before = files_under(tmp_path)
    with pytest.raises(bh.TrainingDivergedError, match="at step 27"):
        run(hps, tmp_path, **options)
    assert files_under(tmp_path) == before


def test_layer_norms_match_the_checkpoints(tmp_path):
    norms = {f"enable_{name}_norms": True for name in ("gradient", "update", "param")}
    options = {"checkpoint_steps": [0], "training_metrics_config": norms}
    (report,) = run(hparams(optimizer="sgd"), tmp_path, num_train_steps=1, **options)
    before, after = (by_path(bh.load_checkpoint(tmp_path, step)["params"]) for step in (0, 1))
    for path in after:
        moved = np.linalg.norm(after[path] - before[path])
        assert report[f"param_norm{path}"] == pytest.approx(np.linalg.norm(after[path]), rel=1e-5)
        assert report[f"update_norm{path}"] == pytest.approx(moved, rel=1e-4)
        assert report[f"grad_norm{path}"] == pytest.approx(moved / 0.1, rel=1e-4)


def test_an_external_checkpoint_continues_from_its_step(tmp_path):
    options = {"num_train_steps": 30, "eval_frequency": 10}
    whole = run(hparams(), tmp_path / "a", checkpoint_steps=[10], **options)
    origin = tmp_path / "a" / "checkpoints" / "ckpt_10"
    branch = run(hparams(), tmp_path / "b", external_checkpoint_path=origin, **options)
    assert repeatable(branch) == repeatable(whole[1:])
    (only,) = run(hparams(), tmp_path / "c", external_checkpoint_path=origin, num_train_steps=0)
    assert (only["global_step"], only["test/ce_loss"]) == (10, whole[0]["test/ce_loss"])
    with pytest.warns(UserWarning, match="optimizer_state .* is not used"):
        run(hparams(optimizer="sgd"), tmp_path / "d", external_checkpoint_path=origin, **options)
    with pytest.raises(bh.InputError, match=r"/Dense_0/bias has the shape \(20,\), not \(7,\)"):
        run(hparams(hid_sizes=[7, 10]), tmp_path / "e", external_checkpoint_path=origin)


def test_trials_that_differ_in_floats_seed_or_schedule_compile_nothing(tmp_path, monkeypatch):
    def trial(name, momentum, seed, warmup):
        schedule = {"schedule": "cosine_warmup", "warmup_steps": warmup, "base_lr": momentum / 9}
        floats = {"l2_decay_factor": momentum / 100, "opt_hparams": {"momentum": momentum}}
        hps = hparams(hid_sizes=[9], rng_seed=seed, lr_hparams=schedule, **floats)
        run(hps, tmp_path / name, num_train_steps=10 * warmup)

    trial("first", 0.9, 0, 2)
    with count_compilations() as compiled:
        trial("shared", 0.5, 1, 3)
        assert compiled == []
        monkeypatch.setattr(compiler, "_cache", collections.OrderedDict())
        trial("alone", 0.5, 1, 3)
        assert compiled
    assert_same_trial(tmp_path / "shared", tmp_path / "alone")


@pytest.mark.slow
def test_tensorboard_and_the_profiler_write_their_files(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    options = {"num_train_steps": 4, "eval_frequency": 2, "profile_steps": "1,3"}
    reports = run(hparams(), tmp_path, tensorboard=True, **options)
    (file,) = (tmp_path / "tensorboard").iterdir()
    content, costs = file.read_bytes(), {}
    while content:  # TFRecord framing: length, CRC, record, CRC.
        length = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        costs.update((event.step, v.simple_value) for v in event.summary.value if "cost" in v.tag)
    assert costs == pytest.approx({r["global_step"]: r["train_cost"] for r in reports})
    assert list((tmp_path / "profile").rglob("*.xplane.pb"))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_dense_network_learns_fashion_mnist(tmp_path, fashion_mnist_dir):
    hps = hparams(dataset="fashion_mnist", hid_sizes=[256, 256], lr_hparams={"base_lr": 0.05})
    options = {"num_train_steps": 2000, "eval_frequency": 2000, "data_dir": fashion_mnist_dir}
    (report,) = run(hps, tmp_path, **options)
    assert report["test/num_examples"] == 10_000
    assert report["test/error_rate"] < 0.155


def test_an_evaluated_external_checkpoint_cannot_be_trained_to_an_earlier_step(tmp_path):
    run(hparams(), tmp_path / "a", num_train_steps=30)
    origin = {"external_checkpoint_path": tmp_path / "a"}
    with pytest.raises(bh.InputError, match=r"is at step 30, which is past num_train_steps \(20"):
        run(hparams(), tmp_path / "b", num_train_steps=20, **origin)
    run(hparams(), tmp_path / "b", num_train_steps=0, **origin)
    before = files_under(tmp_path)
    with pytest.raises(bh.InputError, match="is at step 30"):
        run(hparams(), tmp_path / "b", num_train_steps=20)
    assert files_under(tmp_path) == before


@pytest.mark.parametrize("num_steps", [20, 30])
def test_checkpoint_steps_that_have_passed_get_a_warning(tmp_path, num_steps):
    run(hparams(), tmp_path, num_train_steps=20, checkpoint_steps=[5])
    with pytest.warns(UserWarning, match=r"past the checkpoint_steps \[10\]"):
        run(hparams(), tmp_path, num_train_steps=num_steps, checkpoint_steps=[5, 10])
