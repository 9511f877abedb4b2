"""A lane of a pack is the trial that it would be alone, whatever happens to its neighbours."""

import collections
import gc
import random
import signal
import weakref

import numpy as np
import pandas as pd
import pytest

import benchharness as bh
from benchharness.runtime import compiler, devices, memory
from benchharness.runtime.monitor import Preempted
from benchharness.storage.checkpoints import find_checkpoint
from benchharness.storage.trial import TrialDirectory
from benchharness.studies.sweep import StudyMonitor, SweepOptions, sweep
from benchharness.training.packs import programs
from benchharness.training.packs.pack import Pack
from tests.studies.support import ON_RAY, RATE, STUDY, planned, study_file, with_mishaps
from tests.support import PLUGINS, assert_same_trial, command, python, repeatable, rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_plots")]

RATES = [0.3, 1e30, 0.001, 0.1, 0.03]
LISTED = {"a": {"search_space": [{RATE: rate} for rate in RATES]}}
PACKED = {"algorithms": LISTED, "num_trials": len(RATES), "pack": 3}


def tuned(path, monitor=None):
    """The directories of the tuning trials, after they have run."""
    outcome = sweep(
        path, path.parent / "out", SweepOptions(phase="tune"), monitor or StudyMonitor()
    )
    assert not outcome.crashed, outcome.crash_message
    return [job.path for job in planned(path).jobs("tune")]


def in_new(folder, name):
    (folder / name).mkdir()
    return folder / name


def about(trial):
    return TrialDirectory(trial).read_metadata()


def assert_lanes_agree(folder, **changes):
    """With the same trials run alone. Returns the lanes."""
    alone, packed = (
        tuned(study_file(in_new(folder, f"pack{width}"), **PACKED | changes | {"pack": width}))
        for width in (1, 3)
    )
    for one, lane in zip(alone, packed, strict=True):
        assert about(lane).pop("pack") == 3 and "pack" not in about(one)
        for key in ("status", "stop_reason", "global_step", "passes_per_step"):
            assert about(lane).get(key) == about(one).get(key)
        if about(one)["status"] == "done":
            tables = [pd.DataFrame(repeatable(rows(trial))) for trial in (one, lane)]
            numbers = [table.replace("", np.nan).astype(float) for table in tables]
            pd.testing.assert_frame_equal(*numbers, rtol=1e-3, atol=1e-5)
            ours, theirs = (find_checkpoint(trial).arrays for trial in (lane, one))
            assert ours.keys() == theirs.keys() and ours["/tally/num_costs"] == 0
    return packed


def assert_same_lanes(expected, found):
    for one, other in zip(expected, found, strict=True):
        assert about(one)["status"] == about(other)["status"]
        if about(one)["status"] == "done":
            assert_same_trial(one, other)


@pytest.fixture(params=["in turn, in two groups", "vmap"])
def device(request, monkeypatch):
    monkeypatch.setattr(programs, "has_accelerator", lambda: request.param == "vmap")
    monkeypatch.setattr(devices, "loops_wait_for_host", lambda: request.param == "vmap")
    monkeypatch.setattr(compiler, "_cache", collections.OrderedDict())
    monkeypatch.setattr(programs, "LANES_IN_A_GROUP", 2)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return tuned(with_mishaps(tmp_path_factory.mktemp("reference"), **PACKED))


def test_lanes_diverge_and_stop_early_one_by_one(tmp_path, device):
    stopping = {"early_stopping_target_name": "valid/ce_loss", "early_stopping_mode": "below"}
    workload = stopping | {"early_stopping_target_value": 2.1, "eval_steps": [0]}
    lanes = assert_lanes_agree(tmp_path, w=workload)
    assert {about(lane)["stop_reason"] for lane in lanes} == {
        "diverged",
        "target",
        "num_train_steps",
    }


NOISY = {"model": "noisy_net", "dataset": "noisy_arrays", "batch_size": 16}
KINDS = {
    "batch norm, dropout and an average": NOISY | {"ema_decay": 0.9},
    "schedule-free": NOISY | {"optimizer": "schedule_free_adamw"},
    "shampoo": {"optimizer": "distributed_shampoo", "hid_sizes": [8]},
    "a key in the state": {"optimizer": "kron", "hid_sizes": [8]},
    "another library": {"optimizer": "optax.adamw", "hid_sizes": [8]},
    "a whole-split metric": {"loss": "sigmoid_binary_cross_entropy", "hid_sizes": [8]}
    | {"metrics": "binary_classification_metrics"},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_state_and_evaluation_can_be_packed(tmp_path, device, kind):
    workload = STUDY["workloads"]["w"] | {"hparam_overrides": KINDS[kind], "eval_batch_size": 20}
    workload["training_metrics_config"] = {"enable_param_norms": True}
    listed = {"a": {"search_space": [{RATE: 0.003}, {RATE: 0.001}]}}
    plugins = [str(PLUGINS / "noisy.py")]
    assert_lanes_agree(tmp_path, workloads={"w": workload}, algorithms=listed, plugins=plugins)


def test_packs_of_other_lengths_run_apart_and_pass_a_block_of_rates(tmp_path):
    listed = [{"num_epochs": n, RATE: 0.01, "lr_hparams.schedule": "cosine"} for n in (1.0, 115.0)]
    workload = {"num_train_steps": None, "eval_frequency": 400}
    lanes = assert_lanes_agree(tmp_path, w=workload, algorithms={"a": {"search_space": listed}})
    assert about(lanes[0])["global_step"] < 400 and about(lanes[1])["global_step"] > 1024


def test_the_same_lanes_are_pruned(tmp_path):
    listed = [{RATE: rate} for rate in (0.3, 0.25, 0.2, 0.15, 1e-4, 1.0, 1e-5)]
    lanes = assert_lanes_agree(
        tmp_path, algorithms={"a": {"search_space": listed}}, num_trials=7, prune=True
    )
    assert [len(rows(lane)) < 3 for lane in lanes] == [False] * 4 + [True, False, True]


def test_signals_at_random_moments_change_no_bit(tmp_path, device):
    class Interrupter(StudyMonitor):
        def advanced(self, step):
            self.signal_number |= signal.SIGTERM if rng.random() < 0.45 else 0

    rng, path, stops = random.Random(0), study_file(in_new(tmp_path, "stopped"), **PACKED), 0
    while True:
        try:
            lanes = tuned(path, Interrupter())
            break
        except Preempted:
            stops += 1
    assert stops >= 2
    assert_same_lanes(tuned(study_file(tmp_path, **PACKED)), lanes)


@pytest.mark.exhaustive
def test_kills_between_the_lanes_of_a_report_change_no_bit(reference, tmp_path):
    path = with_mishaps(tmp_path, "SIGKILL-4", "SIGKILL-9", "SIGKILL-13", **PACKED)
    flags = "sweep", path, f"--experiment_dir={tmp_path / 'out'}", "--phase=tune"
    assert [command(*flags).returncode for _ in range(4)] == [-signal.SIGKILL] * 3 + [0]
    assert_same_lanes(reference, tuned(path))


@pytest.mark.exhaustive
def test_ray_gives_the_same_lanes_though_a_worker_dies(reference, tmp_path):
    pytest.importorskip("ray")
    path = with_mishaps(tmp_path, "SIGKILL-5", **PACKED)
    flags = "sweep", path, f"--experiment_dir={tmp_path / 'out'}", "--executor=ray", "--phase=tune"
    result = python("-c", ON_RAY, *flags, env={"HOME": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "SIGKILL-5").exists()
    assert_same_lanes(reference, [job.path for job in planned(path).jobs("tune")])


def test_a_lane_that_crashes_leaves_the_others_alone(reference, tmp_path):
    class Failing(StudyMonitor):
        def advanced(self, step):
            if not failed:
                failed.append(step)
                raise MemoryError("in the first lane's turn")

    path, failed = with_mishaps(tmp_path, **PACKED), []
    outcome = sweep(path, tmp_path / "out", SweepOptions(phase="tune"), Failing())
    first, *others = (job.path for job in planned(path).jobs("tune"))
    assert [job.path for job in outcome.crashed] == [first]
    assert_same_lanes(reference[1:], others)
    assert_same_lanes(reference, tuned(path))


@pytest.mark.exhaustive
@pytest.mark.parametrize("work", ["advance", "measure"])
def test_a_lane_that_fails_the_whole_program_is_the_only_one_to_crash(
    reference, tmp_path, monkeypatch, work
):
    def failing(pack, *arguments):
        original(pack, *arguments)
        if any(lane.recorder.directory.path == guilty and lane.step > 5 for lane in pack.lanes):
            pack.states = None
            raise ValueError("from a callback inside the program")

    path, original = with_mishaps(tmp_path, **PACKED), getattr(Pack, work)
    first, second, guilty, *others = (job.path for job in planned(path).jobs("tune"))
    monkeypatch.setattr(Pack, work, failing)
    outcome = sweep(path, tmp_path / "out", SweepOptions(phase="tune"), StudyMonitor())
    assert [job.path for job in outcome.crashed] == [guilty]
    assert outcome.crash_message.endswith("from a callback inside the program")
    assert_same_lanes(reference[:2] + reference[3:], [first, second, *others])


def test_a_keyboard_interrupt_during_the_steps_crashes_no_lane(reference, tmp_path, monkeypatch):
    def interrupted(pack):
        states = pack.states
        advance(pack)
        if pack.lanes[0].step > 5:  # As when it comes before the result is assigned.
            pack.states = states
            raise KeyboardInterrupt

    path, advance = with_mishaps(tmp_path, **PACKED), Pack.advance
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Pack, "advance", interrupted)
        tuned(path)
    assert not list(tmp_path.rglob("crash.txt"))
    assert_same_lanes(reference, tuned(path))


def test_the_retest_runs_alone_and_keeps_its_checkpoints_and_packed_times_are_marked(tmp_path):
    changes = {"pack": "auto", "keep_checkpoints": "selected", "w": {"target": {"value": 2.2}}}
    outcome = sweep(
        study_file(tmp_path, **PACKED | changes), tmp_path / "out", SweepOptions(), StudyMonitor()
    )
    trials = outcome.report.tables["trials"]
    saved = [bool(TrialDirectory(tmp_path / path).checkpoints()) for path in trials.trial_dir]
    assert saved == list(trials.phase == "retest")
    with pytest.raises(bh.InputError, match=r"no checkpoints.*use a retest trial"):
        bh.load_checkpoint(tmp_path / trials.trial_dir[0])
    width = 64 if programs.has_accelerator() else 16
    assert list(trials.pack) == [width] * len(RATES) + [1, 1]
    assert "ran in packs" in outcome.report.text and "side by side" not in outcome.report.text


def test_a_tuning_trial_that_has_saved_once_also_saves_at_its_end(tmp_path):
    changes = {"keep_checkpoints": "selected", "w": {"checkpoint_steps": [5]}}
    assert (
        bh.load_checkpoint(tuned(study_file(tmp_path, **PACKED | changes))[0])["global_step"] == 15
    )


@pytest.mark.exhaustive
def test_a_pack_that_would_not_fit_is_made_narrower(tmp_path, monkeypatch):
    monkeypatch.setenv(memory.LIMIT_VARIABLE, "0.0012")
    lanes = tuned(study_file(tmp_path, **PACKED | {"pack": 64}))
    [width] = {about(lane)["pack"] for lane in lanes}
    assert 1 < width < 64


@pytest.mark.skipif(programs.has_accelerator(), reason="the limit suits a CPU's scratch memory")
def test_the_data_that_groups_share_counts_once(tmp_path, monkeypatch):
    # The training split has 0.3 MB, and a pack may take half of the 3 MB.
    monkeypatch.setenv(memory.LIMIT_VARIABLE, "0.003")
    monkeypatch.setattr(programs, "LANES_IN_A_GROUP", 2)
    lanes = tuned(study_file(tmp_path, **PACKED | {"pack": 12}))
    assert {about(lane)["pack"] for lane in lanes} == {12}


def test_a_finished_pack_is_freed_without_the_garbage_collector(tmp_path, monkeypatch):
    def watched(pack, *arguments):
        packs.append(weakref.ref(pack))
        build(pack, *arguments)

    packs, build = [], Pack.__init__
    monkeypatch.setattr(Pack, "__init__", watched)
    gc.disable()
    try:
        tuned(study_file(tmp_path, **PACKED))
        assert [pack() for pack in packs] == [None, None]
    finally:
        gc.enable()


UNPACKED = {
    "max_train_secs": {"max_train_secs": 60},
    "early stopping": {"early_stopping_target_name": "train_time", "early_stopping_mode": "above"}
    | {"early_stopping_target_value": 60},
    "its target": {"target": {"metric": "train_time"}},
}


@pytest.mark.parametrize("reason", UNPACKED)
def test_trials_that_cannot_be_packed_run_alone_with_a_warning(tmp_path, reason):
    path = study_file(tmp_path, w=UNPACKED[reason], **PACKED)
    with pytest.warns(UserWarning, match=f"a on w is not packed: {reason}"):
        assert {job.spec.packing for job in planned(path).jobs("tune")} == {None}


@pytest.mark.exhaustive
def test_the_times_of_stored_lanes_are_not_tuned_on(tmp_path):
    tuned(study_file(tmp_path, **PACKED))
    timed = {"pack": None, "w": {"target": {"objective": "time", "value": 2.2}}}
    with pytest.raises(bh.InputError, match="ran in a pack, so it has no times of its own"):
        planned(study_file(tmp_path, **PACKED | timed))


@pytest.mark.exhaustive
def test_a_lane_that_starts_again_alone_is_not_marked_as_packed(tmp_path):
    class Interrupter(StudyMonitor):
        def advanced(self, step):
            raise MemoryError("before any checkpoint")

    sweep(
        study_file(tmp_path, **PACKED), tmp_path / "out", SweepOptions(phase="tune"), Interrupter()
    )
    trials = tuned(study_file(tmp_path, **PACKED | {"pack": None}))
    assert not any("pack" in about(trial) for trial in trials if about(trial)["status"] == "done")


def test_packs_do_not_change_which_trials_a_study_has(tmp_path):
    def paths(**changes):
        return [job.path for job in planned(study_file(tmp_path, **changes)).jobs("tune")]

    assert paths(pack="auto", keep_checkpoints="selected") == paths()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pack": "atuo"}, "pack must be `auto`, or how many"),
        ({"pack": True}, "pack must be `auto`, or how many"),
        ({"pack": 0}, "pack must be `auto`, or how many"),
        ({"pack": 10**6}, "the limit is 256"),
        ({"keep_checkpoints": "best"}, "keep_checkpoints must be one of all, selected"),
        ({"pack": 2, "w": {"target": {"objective": "time", "value": 1}}}, "no time of its own"),
    ],
)
def test_a_mistake_is_named(tmp_path, changes, message):
    with pytest.raises(bh.InputError, match=message):
        planned(study_file(tmp_path, **changes))
