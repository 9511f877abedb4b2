"""Kills, outages and second writers."""

import json
import os
import random
import threading
import time
import warnings
from pathlib import Path

import pytest

import benchharness as bh
from benchharness.storage.buckets import folders, lease, mirror
from benchharness.storage.files import WriteError, write_atomically
from benchharness.storage.lock import DirectoryInUseError
from tests.studies.support import formula_study
from tests.support import assert_same_trial, hparams, run

STEPS = {"num_train_steps": 5, "eval_frequency": 1, "checkpoint_frequency_secs": 0}


def states(history):
    """The bucket after each request, as a kill would have left it."""
    objects = {}
    for key, content in history:
        if ".lease/" not in key:
            objects = {k: v for k, v in (objects | {key: content}).items() if v is not None}
            yield objects


def wait_for(condition):
    end = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def test_every_prefix_of_a_trials_requests_is_consistent_and_resumes(server, tmp_path):
    hps = hparams(rng_seed=1)
    run(hps, "plain", **STEPS)
    run(hps, "gs://bucket/1", **STEPS | {"num_train_steps": 2})
    run(hps, "gs://bucket/1", **STEPS)
    every, newest = list(states(server.history)), 0
    for objects in every:
        marks = [key.removesuffix("progress.json") for key in objects if "progress.json" in key]
        steps = [int(mark.rstrip("/").rpartition("_")[2]) for mark in marks]
        assert max(steps, default=0) >= newest
        newest = max(steps, default=0)
        for mark in marks:
            written = {key for key, _ in server.history if key.startswith(mark)}
            assert written <= objects.keys()
        rows = len(objects.get("1/measurements.csv", b"\n").splitlines()) - 1
        assert rows >= newest and (not rows or "1/meta_data.json" in objects)
        if (metadata := json.loads(objects.get("1/meta_data.json", "{}"))).get("status") == "done":
            assert rows == newest == metadata["global_step"]
    for number, objects in enumerate(random.Random(0).sample(every, 2)):
        server.objects = dict(objects)
        run(hps, "gs://bucket/1", **STEPS)
        copy = server.save("1", tmp_path / str(number))
        assert_same_trial("plain", copy)
        assert all((path / "progress.json").exists() for path in copy.glob("latest/*"))


@pytest.mark.usefixtures("blank_plots")
@pytest.mark.exhaustive
def test_an_adaptive_study_resumes_from_a_prefix_of_its_requests(server):
    study = formula_study(num_trials=9, num_studies=1, num_seeds=1)
    bh.run_study(study, "gs://bucket/a")
    names = "a/study.json", "a/comparisons.csv", "a/trials.csv"
    whole = server.objects
    for objects in random.Random(0).sample(list(states(server.history)), 12):
        server.objects = dict(objects)
        bh.run_study(study, "gs://bucket/a")
        assert [server.objects[name] for name in names] == [whole[name] for name in names]


def test_a_trial_that_is_set_aside_can_be_read_at_every_moment(server, tmp_path):
    run(hparams(), "gs://bucket/a/old", **STEPS)
    before = len(list(states(server.history)))
    with folders.writing(Path("gs://bucket/a")) as local:
        folders.fetch(local / "old")
        (local / "old").rename(local / "new")
    assert server.below("a/old")[0] == ["a/old/.lease/1"]
    assert bh.load_checkpoint("gs://bucket/a/new")["global_step"] == 5
    for number, objects in enumerate(list(states(server.history))[before:]):
        server.objects = objects
        table = bh.load_measurements(server.save("a", tmp_path / str(number)))
        assert table["global_step"].max() == 5


def test_a_large_file_and_a_commands_own_checkpoints_arrive_whole(server, bucket):
    content, name = random.Random(0).randbytes(6 * 2**20), "output/checkpoints/ckpt_1/weights"
    with folders.writing(Path(bucket, "a")) as local:
        write_atomically(local / "meta_data.json", '{"status": "done"}')
        write_atomically(local / name, content)
        (local / "link").symlink_to("meta_data.json")
        os.mkfifo(local / "pipe")
    assert server.objects["a/link"] == b'{"status": "done"}' and "a/pipe" not in server.objects
    assert server.objects[f"a/{name}"] == content
    with folders.reading(Path(bucket, "a")) as local:
        assert not (local / name).exists()
        folders.fetch(local)
        assert (local / name).read_bytes() == content


@pytest.mark.sampled("gs")
def test_training_goes_on_in_an_outage_and_ends_only_after_it(server, bucket, tmp_path):
    hps = hparams(rng_seed=1)
    run(hps, "plain", **STEPS)
    reports = bh.train(hps, f"{bucket}/1", **STEPS)
    next(reports)
    server.failure = 400  # The libraries would retry a 503 for a while themselves.

    def mend():
        wait_for(lambda: any(b'"done"' in f.read_bytes() for f in tmp_path.glob(pattern)))
        time.sleep(0.2)
        server.failure = None

    pattern = "cache/*/buckets/*/copy/*/bucket/1/meta_data.json"
    threading.Thread(target=mend).start()
    with pytest.warns(UserWarning, match=f"cannot write to {bucket}/1 for now"):
        assert [next(reports)["global_step"] for _ in range(4)] == [2, 3, 4, 5]
    assert server.failure is None
    assert_same_trial("plain", server.save("1", tmp_path / "copy"))


@pytest.mark.filterwarnings("ignore:cannot write")
@pytest.mark.sampled("nothing")
@pytest.mark.parametrize("meanwhile", ["nothing", "deleted", "another machine"])
def test_a_run_that_outwaits_an_outage_fails_and_the_next_sends_the_rest(
    server, monkeypatch, tmp_path, meanwhile
):
    monkeypatch.setattr(mirror, "PATIENCE_SECS", 0.1)
    monkeypatch.setattr(lease, "EXPIRY_SECS", 0.5)
    reports = bh.train(hparams(), "gs://bucket/1", **STEPS)
    next(reports)
    wait_for(lambda: "1/latest/ckpt_1/progress.json" in server.objects)
    time.sleep(0.1)
    server.failure = 400
    with pytest.raises(WriteError, match="run the same command again on this machine"):
        list(reports)
    server.failure = None
    if meanwhile == "deleted":
        server.objects.clear()
    if meanwhile == "another machine":
        with monkeypatch.context() as other:
            other.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
            assert next(bh.train(hparams(), "gs://bucket/1", **STEPS))["global_step"] == 2
    num_left = {"nothing": 0, "deleted": 5, "another machine": 3}[meanwhile]
    assert len(run(hparams(), "gs://bucket/1", **STEPS)) == num_left
    assert bh.load_checkpoint("gs://bucket/1")["global_step"] == 5


def test_a_second_writer_is_refused_on_any_machine(bucket, monkeypatch, tmp_path):
    with folders.writing(url := Path(bucket, "a")):
        for disk in ("cache", "other"):
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / disk))
            with pytest.raises(DirectoryInUseError, match=f"writing to {bucket}/a. Wait"):
                run(hparams(), url)
    assert run(hparams(), url, num_train_steps=1)


def test_of_writers_that_start_together_one_gets_in(server, bucket):
    server.latency, taken = 0.05, []
    stores = [folders.Mirror(Path(bucket, "a"), Path()).store for _ in range(3)]

    def take(store):
        try:
            taken.append(lease.Lease(store, Path("a"), "copy", lambda: None, lambda: None))
        except lease.LeaseHeldError:
            taken.append(None)

    for store in stores:
        threading.Thread(target=take, args=(store,)).start()
    wait_for(lambda: len(taken) == 3)
    (winner,) = filter(None, taken)
    winner.end(is_whole=True)


def test_a_silent_writer_is_succeeded_and_a_dead_one_at_once(server, monkeypatch):
    holder = {"copy": "x", "machine": ["elsewhere"], "process": [os.getpid(), 0.0]}
    for number, machine, expiry in ((7, ["elsewhere"], 0.5), (9, lease._machine(), 1e6)):
        monkeypatch.setattr(lease, "EXPIRY_SECS", expiry)
        server.objects = {f"a/.lease/{number}": json.dumps(holder | {"machine": machine}).encode()}
        with folders.writing(Path("gs://bucket/a")):
            assert [*server.objects] == [f"a/.lease/{number + 1}"]


def test_a_writer_that_was_succeeded_stops_and_sends_nothing(server):
    reports = bh.train(hparams(), "gs://bucket/1", **STEPS)
    next(reports)
    with warnings.catch_warnings(action="ignore"):
        server.objects["1/.lease/2"] = b"{}"
        wait_for(lambda: folders.files.forbidden)
        time.sleep(0.3)
        server.history.clear()
        with pytest.raises(WriteError, match="another run has taken over gs://bucket/1"):
            next(reports)
    assert not server.history


def test_the_lease_is_renewed_while_slow_uploads_take_every_connection(server):
    held, is_free = [], threading.Event()

    def hold(method, path):
        if "/slow" in path:
            held.append(path)
            is_free.wait(20)

    server.before_answer = hold
    with folders.writing(Path("s3://bucket/a")) as local:
        for number in range(12):
            write_atomically(local / ".staging" / str(number), "")
        (local / ".staging").rename(local / "slow")
        try:
            wait_for(lambda: len(held) >= 10)  # botocore's limit.
            server.history.clear()
            wait_for(lambda: len(server.history) >= 3 or len(held) > 12)
            assert {key for key, _ in server.history} == {"a/.lease/1"} and len(held) <= 12
        finally:
            is_free.set()
    assert len(server.below("a/slow")[0]) == 12


def test_a_writer_that_wakes_from_suspension_asks_before_it_sends(server, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECS", 60)  # Its monotonic clock stands still meanwhile.
    monkeypatch.setattr(mirror, "PAUSE_SECS", 60)
    with pytest.raises(WriteError, match="taken over"):  # noqa: SIM117
        with folders.writing(Path("gs://bucket/a")) as local:
            server.objects = {"a/.lease/2": b"{}", "a/result": b"the successor's"}
            monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3600)
            write_atomically(local / "result", "stale")
    assert server.objects["a/result"] == b"the successor's"


def test_a_power_failure_cannot_empty_what_a_writer_has_downloaded(server, monkeypatch):
    """The next run on that disk would take the empty files for changes, and upload them."""
    server.objects, synced = {"a/study.json": b"{}", "a/b/rows": b"1"}, set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    with folders.writing(Path("gs://bucket/a")) as local:
        assert {(local / name).stat().st_ino for name in ("study.json", "b/rows")} <= synced


def test_a_reader_gets_the_last_checkpoint_of_a_trial_that_ends_meanwhile(server):
    ended = {"1/meta_data.json": b'{"status": "done"}', "1/latest/ckpt_2/progress.json": b"{}"}
    server.objects = {"1/meta_data.json": b"{}", "1/latest/ckpt_1/progress.json": b"{}"}
    listings = []

    def end_after_the_listing(method, path):
        if listings:
            server.objects |= ended
        listings.extend(["prefix=1/"] * ("prefix=1/" in path))

    server.before_answer = end_after_the_listing
    with folders.reading(Path("s3://bucket/1")) as local:
        assert b"done" in (local / "meta_data.json").read_bytes()
        assert (local / "latest/ckpt_2/progress.json").exists()
