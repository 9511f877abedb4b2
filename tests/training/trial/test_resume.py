import contextlib
import json
import shutil
import signal
import time

import jax
import numpy as np
import pytest

import benchharness as bh
from benchharness.datasets.core.splits import Records
from benchharness.storage.array_folders import read_tree
from benchharness.storage.checkpoints import Checkpoint, find_checkpoint, save_checkpoint
from benchharness.training.steppers.compiled import CompiledStepper
from benchharness.training.trial import recorder
from tests.support import (
    PLUGINS,
    assert_same_trial,
    command,
    files_under,
    hparams,
    python,
    rows,
    run,
)

OPTIONS = {"num_train_steps": 40, "eval_frequency": 10, "checkpoint_frequency_secs": 0}


def noisy(dataset="noisy_arrays", **overrides):
    """200 training examples in batches of 20: an epoch is 10 steps."""
    return hparams(model="noisy_net", dataset=dataset, batch_size=20, ema_decay=0.9, **overrides)


def stop_after(step, hps, trial_dir, **options):
    reports = bh.train(hps, trial_dir, **options)
    next(report for report in reports if report["global_step"] == step)
    reports.close()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    trial = tmp_path_factory.mktemp("unbroken")
    run(noisy(), trial, **OPTIONS)
    return trial


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["noisy_arrays", "noisy_stream"])
@pytest.mark.shipped_compiler
@pytest.mark.sampled("noisy_arrays")
def test_processes_stopped_by_signals_end_bit_equal(tmp_path, dataset):
    hps = noisy(dataset)
    run(hps, tmp_path / "unbroken", **OPTIONS | {"num_train_steps": 70})
    arguments = [
        *("train", f"--experiment_dir={tmp_path}", f"--hparam_overrides={hps.to_json()}"),
        *("--num_train_steps=70", "--eval_frequency=10", "--checkpoint_frequency_secs=0"),
        *(f"--plugin={PLUGINS / name}" for name in ("noisy.py", "self_signalling.py")),
    ]
    stops = [
        ("SIGKILL training 15", -signal.SIGKILL, 10),
        ("SIGTERM training 17", 128 + signal.SIGTERM, 17),
        ("SIGKILL evaluation 30", -signal.SIGKILL, 20),
        ("SIGTERM evaluation 40", 128 + signal.SIGTERM, 40),
        ("SIGKILL save 50", -signal.SIGKILL, 40),
        ("SIGTERM save 60", 128 + signal.SIGTERM, 60),
    ]
    for stop, code, saved_step in stops:
        result = command(*arguments, env={"STOP_AT": stop})
        assert result.returncode == code, result.stderr
        assert "Traceback" not in result.stderr
        assert bh.load_checkpoint(tmp_path / "1")["global_step"] == saved_step, stop
    assert command(*arguments).returncode == 0
    assert_same_trial(tmp_path / "1", tmp_path / "unbroken")
    assert rows(tmp_path / "1")[-1]["preemption_count"] == "6"


@pytest.mark.parametrize(
    "overrides",
    [{}, {"dataset": "noisy_stream"}, {"convolve": True, "total_accumulated_batch_size": 40}],
    ids=["compiled loop", "streamed", "python loop"],
)
@pytest.mark.shipped_compiler
@pytest.mark.sampled("compiled loop")
def test_resuming_at_step_0_mid_epoch_and_at_an_edge_changes_nothing(tmp_path, overrides):
    hps, options = noisy(**overrides), {"num_train_steps": 25, "eval_steps": [0, 3, 10]}
    run(hps, tmp_path / "unbroken", **options)
    for step in (0, 3, 10):
        stop_after(step, hps, tmp_path / "broken", **options)
        assert bh.load_checkpoint(tmp_path / "broken")["global_step"] == step
    run(hps, tmp_path / "broken", **options)
    assert_same_trial(tmp_path / "broken", tmp_path / "unbroken")


def test_resuming_at_a_million_steps_reads_no_more_than_at_ten(tmp_path, monkeypatch):
    hps, options = noisy("noisy_stream"), {"eval_frequency": 10**7, "eval_num_batches": 0}
    run(hps, tmp_path / "10", num_train_steps=10, **options)
    shutil.copytree(tmp_path / "10", tmp_path / "1000000")
    early = find_checkpoint(tmp_path / "10")
    late = Checkpoint({**early.arrays, "/step": np.array(10**6, np.int32)}, early.progress)
    save_checkpoint(tmp_path / "1000000" / "latest", late)

    read, counts = Records.read, {10: [], 10**6: []}
    for step, count in counts.items():
        monkeypatch.setattr(
            Records, "read", lambda s, i, seeds, c=count: c.append(len(i)) or read(s, i, seeds)
        )
        (report,) = run(hps, tmp_path / str(step), num_train_steps=step + 5, **options)
        assert report["global_step"] == step + 5
    assert 5 * 20 <= sum(counts[10**6]) <= sum(counts[10])


@pytest.mark.parametrize("method", ["record", "save"])
@pytest.mark.parametrize("completes", [False, True])
def test_a_crash_around_a_row_or_its_checkpoint_leaves_one_row(
    tmp_path, monkeypatch, unbroken, method, completes
):
    original, calls = getattr(recorder.Recorder, method), []

    def crashing(*arguments, **keywords):
        calls.append(None)
        if len(calls) < 2 or completes:
            original(*arguments, **keywords)
        if len(calls) == 2:
            raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(recorder.Recorder, method, crashing)
        run(noisy(), tmp_path, **OPTIONS)
    run(noisy(), tmp_path, **OPTIONS)
    assert_same_trial(tmp_path, unbroken)


def flip_a_bit(checkpoint):
    """One that is read. Depending on timing, Orbax's files also hold indexes that are outdated."""

    def seen():
        with contextlib.suppress(Exception):
            return [array.tobytes() for array in jax.tree.leaves(read_tree(checkpoint))]

    largest = max((p for p in checkpoint.rglob("d/*")), key=lambda p: p.stat().st_size)
    whole, before = largest.read_bytes(), seen()
    for place in range(len(whole) // 2, 0, -100):
        largest.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        if seen() != before:
            return


def truncate(checkpoint):
    for file in checkpoint.rglob("d/*"):
        file.write_bytes(file.read_bytes()[:20])


@pytest.mark.parametrize("damage", [flip_a_bit, truncate, lambda c: (c / "_METADATA").unlink()])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, unbroken, damage):
    stop_after(30, noisy(), tmp_path, **OPTIONS)
    damage(tmp_path / "latest" / "ckpt_30")
    with pytest.warns(UserWarning, match="ckpt_30 is damaged.*ckpt_20"):
        assert len(run(noisy(), tmp_path, **OPTIONS)) == 2
    assert_same_trial(tmp_path, unbroken)


def test_with_no_whole_checkpoint_nothing_is_touched(tmp_path):
    stop_after(10, noisy(), tmp_path, **OPTIONS)
    truncate(tmp_path / "latest" / "ckpt_10")
    before = files_under(tmp_path)
    with pytest.raises(bh.InputError, match="ckpt_10 is damaged"):
        run(noisy(), tmp_path, **OPTIONS)
    assert files_under(tmp_path) == before


def test_a_half_written_save_and_a_torn_row_need_no_clean_up(tmp_path, unbroken):
    stop_after(20, noisy(), tmp_path, **OPTIONS)
    shutil.copytree(tmp_path / "latest" / "ckpt_20", tmp_path / "latest" / ".staging" / "new")
    with (tmp_path / "measurements.csv").open("ab") as file:
        file.write(b"30,3,0.\xc3\0\0")
    with pytest.warns(UserWarning, match="measurements.csv is cut short"):
        run(noisy(), tmp_path, **OPTIONS)
    assert_same_trial(tmp_path, unbroken)
    assert sorted(path.name for path in (tmp_path / "latest").iterdir()) == ["ckpt_30", "ckpt_40"]


def test_a_metric_that_first_appears_after_a_resume_leaves_earlier_cells_empty(tmp_path):
    stop_after(20, noisy(), tmp_path, **OPTIONS)
    callback = {"callback_name": "scripted", "values": [None, None, None, 7], "every": 10}
    norms = {"enable_param_norms": True}
    run(noisy(), tmp_path, callback_configs=[callback], training_metrics_config=norms, **OPTIONS)
    assert [row["scripted/value"] for row in rows(tmp_path)] == ["", "", "", "7.0"]
    assert [bool(row["param_norm/Dense_1/bias"]) for row in rows(tmp_path)] == [0, 0, 1, 1]


def test_train_time_counts_only_training(tmp_path, monkeypatch):
    clock, advance = [0.0], CompiledStepper.advance

    def a_second_a_step(self, state, step, count):
        clock[0] += count
        return advance(self, state, step, count)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(CompiledStepper, "advance", a_second_a_step)
    options = {"num_train_steps": 15, "eval_frequency": 5}
    stop_after(10, noisy(), tmp_path, **options)
    clock[0] += 100
    (report,) = run(noisy(), tmp_path, **options)
    assert (report["train_time"], report["train_steps_per_sec"]) == (15, 1)


def test_a_drawn_seed_is_recorded_and_reused(tmp_path):
    stop_after(20, noisy(rng_seed=-1), tmp_path / "drawn", **OPTIONS)
    seed = json.loads((tmp_path / "drawn" / "hparams.json").read_text())["rng_seed"]
    assert seed >= 0
    run(noisy(rng_seed=-1), tmp_path / "drawn", **OPTIONS)
    run(noisy(rng_seed=seed), tmp_path / "given", **OPTIONS)
    assert_same_trial(tmp_path / "drawn", tmp_path / "given")


def test_a_finished_trial_run_again_does_nothing(unbroken):
    before = files_under(unbroken)
    assert run(noisy(), unbroken, **OPTIONS) == []
    assert files_under(unbroken) == before


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"lr_hparams.base_lr": 0.2}, {}, "lr_hparams.base_lr is 0.1 there, 0.2 here"),
        ({"optimizer": "adam"}, {}, "optimizer is 'momentum' there, 'adam' here"),
        ({}, {"num_train_steps": 20}, "a trial of 40 steps"),
        ({}, {"external_checkpoint_path": "elsewhere"}, "started from initialization"),
    ],
)
def test_another_configuration_in_a_used_directory_is_refused(
    unbroken, overrides, options, message
):
    before = files_under(unbroken)
    with pytest.raises(bh.InputError, match=message):
        run(noisy(**overrides), unbroken, **OPTIONS | options)
    assert files_under(unbroken) == before


@pytest.mark.exhaustive
def test_moved_data_is_accepted_and_changed_data_is_refused(tmp_path):
    inputs, targets = np.random.default_rng(0).normal(size=(50, 3)), np.arange(50) % 2
    np.savez(tmp_path / "a.npz", inputs=inputs, targets=targets)
    shutil.copy(tmp_path / "a.npz", tmp_path / "moved.npz")
    inputs[17, 1] += 1
    np.savez(tmp_path / "changed.npz", inputs=inputs, targets=targets)
    hps, trial = hparams(dataset="file_arrays"), tmp_path / "trial"
    stop_after(10, hps, trial, data_dir=tmp_path / "a.npz", **OPTIONS)
    with pytest.raises(bh.InputError, match="other data"):
        run(hps, trial, data_dir=tmp_path / "changed.npz", **OPTIONS)
    assert len(run(hps, trial, data_dir=tmp_path / "moved.npz", **OPTIONS)) == 3


def test_a_changed_plugin_is_refused_unless_allowed(tmp_path):
    plugin, trial = tmp_path / "mine.py", tmp_path / "trial"
    plugin.write_text("RATE = 1\n")
    stop_after(10, noisy(), trial, plugin=plugin, **OPTIONS)
    plugin.write_text("RATE = 2\n")
    with pytest.raises(bh.InputError, match="plugin mine has changed"):
        run(noisy(), trial, plugin=plugin, **OPTIONS)
    assert len(run(noisy(), trial, plugin=plugin, allow_code_change=True, **OPTIONS)) == 3


def test_an_edited_copy_of_a_plugin_is_refused_but_a_renamed_or_added_one_is_not(tmp_path):
    for name, rate in (("mine", 1), ("renamed", 1), ("mine_v2", 2)):
        (tmp_path / f"{name}.py").write_text(f"RATE = {rate}\n")

    def run_with(*names):
        plugins = [tmp_path / f"{name}.py" for name in names]
        return run(hparams(), tmp_path / "trial", plugin=plugins, num_train_steps=1)

    run_with("mine")
    assert run_with("renamed") == run_with("mine", "mine_v2") == run_with() == []
    with pytest.raises(bh.InputError, match="plugin mine has changed"):
        run_with("mine_v2")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_train_time_includes_no_import_when_data_is_streamed(tmp_path):
    program = f"""
import sys
import benchharness as bh
from benchharness.training.steppers.compiled import CompiledStepper as Stepper

def advance(*arguments, advance=Stepper.advance):
    before = set(sys.modules)
    state = advance(*arguments)
    print(sorted(set(sys.modules) - before))
    return state

Stepper.advance = advance
exec(open({str(PLUGINS / "noisy.py")!r}).read())
list(bh.train(bh.build_hparams(dataset="noisy_stream"), {str(tmp_path)!r}, num_train_steps=1))
"""
    result = python("-c", program)
    assert result.stdout == "[]\n", result.stderr


def test_a_second_writer_is_refused(tmp_path, unbroken):
    first = bh.train(noisy(), tmp_path, **OPTIONS)
    next(first)
    before = files_under(tmp_path)
    with pytest.raises(bh.InputError, match="another run is writing"):
        run(noisy(), tmp_path, **OPTIONS)
    assert files_under(tmp_path) == before
    list(first)
    assert_same_trial(tmp_path, unbroken)


@pytest.mark.parametrize("metadata", [None, "{}", '{"format_version": 1}', '{"format_version": 4}'])
def test_a_directory_of_another_program_or_release_is_left_alone(tmp_path, metadata):
    (tmp_path / "measurements.csv").write_text("global_step\n1\n")
    if metadata:
        (tmp_path / "meta_data.json").write_text(metadata)
    before = files_under(tmp_path)
    with pytest.raises(bh.InputError, match=r"Use another directory|Upgrade"):
        run(noisy(), tmp_path, **OPTIONS)
    assert files_under(tmp_path) == before
