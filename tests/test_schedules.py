import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import benchharness as bh
from benchharness.hyperparameters.config import read_config
from benchharness.training.step.rates import BLOCK, Rates
from tests.support import hparams

T, B = 100, 0.3
EVENTS = {"decay_events": [10, 50], "decay_factors": [0.5, 0.1]}
MLPERF = {"warmup_steps": 10, "warmup_power": 2, "start_lr": 0.01, "end_lr": 0.02, "power": 2}


def mlperf(t):
    if t <= 10:
        return 0.01 + (B - 0.01) * (t / 10) ** 2
    return 0.02 + (B - 0.02) * (1 - (t - 10) / 91) ** 2


FORMULAS = [
    ("constant", {}, lambda t: B),
    ("cosine", {"end_factor": 0.1}, lambda t: 0.03 + 0.27 * (1 + math.cos(math.pi * t / T)) / 2),
    (
        "cosine",
        {"end_factor": 0.5, "cooldown_steps": 20},
        lambda t: (
            0.15 + 0.075 * (1 + math.cos(math.pi * t / 80)) if t < 80 else 0.15 * (T - t) / 20
        ),
    ),
    ("polynomial", {"power": 2, "decay_steps": 60}, lambda t: B * (1 - min(t, 60) / 60) ** 2),
    (
        "polynomial",
        {"end_factor": 0.5, "decay_steps_factor": 0.29},
        lambda t: 0.15 + 0.15 * (1 - min(t, 29) / 29),
    ),
    ("piecewise_constant", EVENTS, lambda t: B * (1 if t <= 10 else 0.5 if t <= 50 else 0.1)),
    ("piecewise_linear", EVENTS, lambda t: B * np.interp(t, [0, 10, 50], [1, 0.5, 0.1])),
    ("rsqrt_normalized_decay", {"squash_steps": 7}, lambda t: B * math.sqrt(7 / (t + 7))),
    ("t2t_rsqrt_normalized_decay", {"defer_steps": 10}, lambda t: B * math.sqrt(10 / max(t, 10))),
    ("mlperf_polynomial", MLPERF, mlperf),
    ("mlperf_polynomial", MLPERF | {"decay_end": 70}, lambda t: mlperf(min(t, 70))),
    (
        "compound",
        {"factors": "constant * linear_warmup*rsqrt_decay", "warmup_steps": 9},
        lambda t: B * min(1, t / 9) / math.sqrt(max(t, 9)),
    ),
    ("warmup_stable_decay", {"cooldown_fraction": 0.25}, lambda t: B * min(1, (T - t) / 25)),
    (
        "cosine_warmup",
        {"warmup_steps": 20, "warmup_power": 2},
        lambda t: B * (t / 20) ** 2 if t < 20 else B * (1 + math.cos(math.pi * (t - 20) / 80)) / 2,
    ),
    ("halved_midway", {}, lambda t: B if t < 50 else B / 2),
    ("constant", {"scale_by_batch_size": 256}, lambda t: B / 2),
]


@bh.registry.schedules.register("halved_midway")
def halved_midway(num_steps, *, base_lr: float):
    return lambda step: base_lr if step < num_steps // 2 else base_lr / 2


def rates(schedule, **lr_hparams):
    config = read_config(hparams(lr_hparams={"schedule": schedule, "base_lr": B} | lr_hparams))
    return Rates(config, T, train_size=1000).block(0)[:T]


@pytest.mark.parametrize(("name", "lr_hparams", "formula"), FORMULAS)
def test_every_step_follows_the_formula(name, lr_hparams, formula):
    np.testing.assert_allclose(rates(name, **lr_hparams), list(map(formula, range(T))), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "lr_hparams", "formula"), FORMULAS[:14]
)  # The unscaled built-ins.
def test_a_built_in_schedule_gives_an_array_the_bits_of_single_steps(name, lr_hparams, formula):
    config = read_config(hparams(lr_hparams={"schedule": name, "base_lr": B} | lr_hparams))
    schedule = config.schedule(T, **config.schedule.hparams)
    mapped = jax.vmap(schedule)(np.minimum(np.arange(BLOCK, dtype=np.int32), T - 1))
    np.testing.assert_array_equal(rates(name, **lr_hparams), np.asarray(mapped, np.float32)[:T])


def test_a_schedule_that_reads_a_file_is_read_again_by_the_next_trial(tmp_path):
    @bh.registry.schedules.register("rate_in_a_file")
    def rate_in_a_file(num_steps, *, base_lr: float, file: str):
        rate = np.loadtxt(file)
        return lambda step: rate + 0 * step

    for rate in (0.5, 0.25):
        np.savetxt(tmp_path / "rate", [rate])
        assert set(rates("rate_in_a_file", file=str(tmp_path / "rate"))) == {rate}


def test_the_t2t_schedule_gives_its_published_value():
    schedule = bh.registry.schedules.get("t2t_rsqrt_normalized_decay")
    assert schedule(T, base_lr=0.01, defer_steps=10)(11) == pytest.approx(0.009534625)


def test_lengths_can_be_epochs_or_shares_of_the_run():
    def with_lengths(warmup, events):
        lengths = {"warmup_steps": warmup, "decay_events": events}
        return rates("piecewise_constant_warmup", **EVENTS | lengths)

    np.testing.assert_array_equal(with_lengths("1.5ep", ["29%", "5ep"]), with_lengths(11, [29, 39]))


def test_a_users_schedule_gets_a_warm_up():
    expected = [B * t / 10 if t < 10 else B if t < 55 else B / 2 for t in range(T)]
    np.testing.assert_allclose(rates("halved_midway_warmup", warmup_steps=10), expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["cosine", "polynomial", "warmup_stable_decay"])
def test_a_warmed_up_decay_rises_to_the_base_rate_and_then_falls(name, seed):
    warmup = int(np.random.default_rng(seed).integers(0, T))
    values = rates(f"{name}_warmup", warmup_steps=warmup)
    assert values[warmup] == pytest.approx(B)
    assert (np.diff(values[: warmup + 1]) > 0).all()
    assert (np.diff(values[warmup:]) <= 0).all()


@pytest.mark.parametrize(
    "name", ["constant", "cosine", "polynomial", "rsqrt_normalized_decay", "warmup_stable_decay"]
)
@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(st.integers(1, 10**6), st.integers(0, 10**6), st.floats(1e-6, 100))
def test_a_warm_up_only_delays_a_decay_of_any_length_and_size(name, length, warmup, base_lr):
    steps = np.linspace(0, length - 1, T).astype(np.int32)
    shape = np.asarray(bh.registry.schedules.get(name)(length, base_lr=1.0)(steps))
    assert shape[0] == pytest.approx(1)
    assert (np.diff(shape) <= 1e-6).all() and shape[-1] > 0
    make = bh.registry.schedules.get(f"{name}_warmup")
    schedule = make(warmup + length, base_lr=base_lr, warmup_steps=warmup)
    np.testing.assert_allclose(schedule(steps + warmup), base_lr * shape, rtol=1e-5)
    if warmup:
        early = steps % warmup
        np.testing.assert_allclose(schedule(early), base_lr * early / warmup, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "lr_hparams", "message"),
    [
        ("piecewise_linear", EVENTS | {"decay_factors": [1]}, "2 decay_events but 1"),
        ("piecewise_linear", EVENTS | {"decay_events": [9, 3]}, "in order"),
        ("polynomial", {"decay_steps": 3, "decay_steps_factor": 0.5}, "not both"),
        ("polynomial", {"decay_steps": "0.1%"}, "lr_hparams.decay_steps must be above 0"),
        ("cosine_warmup", {"warmup_steps": -5}, "warmup_steps must be at least 0"),
        ("cosine_warmup", {"warmup_steps": 0.1}, "warmup_steps must be a whole number"),
        (
            "halved_midway_warmup",
            {"warmup_steps": "5 epochs"},
            "warmup_steps must be a whole number",
        ),
        ("cosine_warmup", {"warmup_steps": 5, "warmup_power": 0}, "warmup_power must be above 0"),
        ("cosine", {"cooldown_steps": 2**31}, r"cooldown_steps must be below 2\^31"),
        ("polynomial", {"decay_steps_factor": 1e308}, "decay_steps_factor makes"),
        ("compound", {"factors": "constnt"}, "Did you mean constant"),
        ("halved_midway", {"base_lr": -1}, "rate -1.0 at step 0"),
    ],
)
def test_an_impossible_schedule_is_named(name, lr_hparams, message):
    with pytest.raises(bh.InputError, match=message):
        rates(name, **lr_hparams)
