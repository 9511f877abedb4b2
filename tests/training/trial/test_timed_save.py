"""How often a trial saves, by a clock that only its steps and its saves move."""

import types

import pytest

from benchharness.training.trial import recorder, running
from tests.support import hparams, run


@pytest.mark.parametrize(("save_secs", "expected"), [(0.1, 9), (20, 2), (10, 3)])
def test_the_timed_save_takes_at_most_a_twentieth_of_the_run(
    tmp_path, monkeypatch, save_secs, expected
):
    clock, saves = [0.0], []

    def now():
        clock[0] += 1e-6
        return clock[0]

    def save(*arguments, **options):
        saves.append(clock[0])
        clock[0] += save_secs

    def advanced(trial, has_diverged):
        clock[0] += 10

    monkeypatch.setattr(running, "time", types.SimpleNamespace(perf_counter=now))
    monkeypatch.setattr(recorder, "save_checkpoint", save)
    monkeypatch.setattr(running.Trial, "after_chunk", advanced)
    run(hparams(), tmp_path, num_train_steps=60, eval_frequency=1)
    *timed, _ = saves
    assert len(timed) == pytest.approx(expected, abs=1)
    assert save_secs / (timed[1] - timed[0]) <= 0.05
