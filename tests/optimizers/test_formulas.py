"""Pins the formulas in docs/reference/optimizers.md against float64 NumPy."""

import jax
import numpy as np
import optax
import pytest

import benchharness as bh
from tests.optimizers.support import (
    assert_close,
    dense_preconditioner,
    flat,
    plain,
    random_gradients,
    random_tree,
    run,
)

SHAPES = {"w": (3, 2)}
RATE, DECAY, EPSILON = 0.1, 0.3, 0.01
norm = np.linalg.norm


def moving(s, name, value, beta, t=None):
    s[name] = beta * s.get(name, 0) + (1 - beta) * value
    return s[name] if t is None else s[name] / (1 - beta**t)


def summed(s, name, value, beta=1.0):
    s[name] = beta * s.get(name, 0) + value
    return s[name]


def divided(s, direction, diagonal):
    s["diagonal"] = diagonal
    return direction / diagonal


def adam_root(s, g, t):
    return np.sqrt(moving(s, "v", g**2, 0.999, t)) + EPSILON


def adam(s, w, g, t):
    return divided(s, moving(s, "m", g, 0.9, t), adam_root(s, g, t)) + DECAY * w


def nadamw(s, w, g, t):
    ahead = 0.9 * moving(s, "m", g, 0.9, t + 1) + 0.1 * g / (1 - 0.9**t)
    return divided(s, ahead, adam_root(s, g, t)) + DECAY * w


def adabelief(s, w, g, t):
    m = moving(s, "m", g, 0.9, t)
    v = moving(s, "v", (g - s["m"]) ** 2 + EPSILON / 0.001, 0.999, t)
    return divided(s, m, np.sqrt(v) + EPSILON) + DECAY * w


def ademamix(s, w, g, t):
    """Both warm-ups last for the run's five steps."""
    fast, slow = np.log([0.9, 0.9999])
    beta3 = np.exp(fast * slow / ((1 - t / 5) * slow + t / 5 * fast))
    mixed = moving(s, "m", g, 0.9, t) + 5 * t / 5 * moving(s, "slow", g, beta3)
    return divided(s, mixed, adam_root(s, g, t)) + DECAY * w


def rmsprop(s, w, g, t):
    return divided(s, g, np.sqrt(moving(s, "v", g**2, 0.9) + EPSILON)) + DECAY * w


def adagrad(s, w, g, t):
    return divided(s, g, np.sqrt(summed(s, "v", g**2) + EPSILON)) + DECAY * w


def adafactor(s, w, g, t):
    u = g / np.sqrt(moving(s, "v", g**2 + EPSILON, 1 - t**-0.8))
    return np.sqrt(np.mean(w**2)) * u / max(1, np.sqrt(np.mean(u**2))) + DECAY * w


def lion(s, w, g, t):
    direction = np.sign(0.9 * s.get("m", 0) + 0.1 * g)
    moving(s, "m", g, 0.99)
    return direction + DECAY * w


def lamb(s, w, g, t):
    u = adam(s, w, g, t)
    del s["diagonal"]
    return u * norm(w) / norm(u)


def lars(s, w, g, t):
    u = g + DECAY * w
    return summed(s, "m", 0.001 * u * norm(w) / (norm(u) + EPSILON), 0.9)


def fromage(s, w, g, t):
    moved = (w - RATE * g * norm(w) / norm(g)) / np.sqrt(1 + RATE**2)
    return (w - moved) / RATE + DECAY * w


def sgd(s, w, g, t):
    return g + DECAY * w


def momentum(s, w, g, t):
    return summed(s, "m", g + DECAY * w, 0.9)


def nesterov(s, w, g, t):
    return g + DECAY * w + 0.9 * momentum(s, w, g, t)


def schedule_free(s, w, t, direction):
    s["z"] = s.get("z", w) - RATE * (direction + DECAY * w)
    s["evaluated"] = summed(s, "total", s["z"]) / t
    return (w - 0.9 * s["evaluated"] - 0.1 * s["z"]) / RATE


def schedule_free_sgd(s, w, g, t):
    return schedule_free(s, w, t, g)


def schedule_free_adamw(s, w, g, t):
    return schedule_free(s, w, t, divided(s, g, adam_root(s, g, t)))


DIRECTIONS = [
    *(sgd, momentum, nesterov, adam, nadamw, adabelief, ademamix, lion, lamb, lars, fromage),
    *(rmsprop, adagrad, adafactor, schedule_free_sgd, schedule_free_adamw),
]


@pytest.mark.parametrize("direction", DIRECTIONS, ids=lambda function: function.__name__)
def test_steps_preconditioner_and_evaluated_parameters_follow_the_formula(direction):
    name = direction.__name__
    epsilon = {"epsilon": EPSILON} if "epsilon" in bh.registry.optimizers.hparams(name) else {}
    length = {"num_steps": 5} if name == "ademamix" else {}
    optimizer = plain(name, RATE, weight_decay=DECAY, **epsilon, **length)
    params, gradients = random_tree(0, SHAPES), random_gradients(5, SHAPES)
    final, state = run(optimizer, params, gradients)

    w, s = flat(params), {}
    for t, grads in enumerate(gradients, 1):
        w = w - RATE * direction(s, w, flat(grads), t)
    assert_close(final, w, 3e-5)
    if "diagonal" in s:
        expected = np.diag(s["diagonal"] ** -0.5)
        assert_close(dense_preconditioner(optimizer, state, final), expected, 3e-5)
    if "evaluated" in s:
        assert_close(optimizer.eval_params(state, final), s["evaluated"], 3e-5)


@pytest.mark.parametrize("name", ["fromage", "muon", "distributed_shampoo", "rmsprop"])
@pytest.mark.sampled("fromage", "muon")
def test_the_rate_may_be_a_schedule(name):
    params, gradients = random_tree(0, SHAPES), random_gradients(4, SHAPES)
    stopping = plain(name, lambda step: 0.1 * (step < 2), weight_decay=DECAY)
    expected, _ = run(plain(name, 0.1, weight_decay=DECAY), params, gradients[:2])
    assert_close(run(stopping, params, gradients)[0], expected)


def test_corrected_prodigy_takes_optaxs_steps_and_survives_a_first_rate_of_zero():
    params, gradients = random_tree(0, SHAPES), random_gradients(1, SHAPES) * 12
    expected, _ = run(optax.contrib.prodigy(1.0, weight_decay=DECAY), params, gradients)
    final, _ = run(
        plain("prodigy", 1.0, weight_decay=DECAY, bias_correction=True), params, gradients
    )
    np.testing.assert_allclose(flat(final) - flat(params), flat(expected) - flat(params), 1e-4)
    _, state = run(plain("prodigy", optax.linear_schedule(0, 1, 3)), params, gradients)
    assert state.estim_lr > 1e-5


@pytest.mark.parametrize(
    ("layer", "shape", "matrix"),
    [
        ("conv", (3, 3, 4, 8), (36, 8)),
        ("query", (6, 2, 4), (6, 8)),
        ("out", (2, 4, 6), (8, 6)),
    ],
)
@pytest.mark.sampled("out-shape2-matrix2")
def test_muon_treats_a_kernel_as_its_matrix(layer, shape, matrix):
    params, *gradients = random_gradients(3, {layer: {"kernel": shape}})
    as_matrices = jax.tree.map(lambda kernel: kernel.reshape(matrix), (params, gradients))
    expected, _ = run(optax.contrib.muon(0.1, weight_decay=DECAY), *as_matrices)
    muon = plain("muon", weight_decay=DECAY, bias_correction=True)
    assert_close(run(muon, params, gradients)[0], expected)


@pytest.mark.parametrize("head", ["head", "Dense_10"])
@pytest.mark.sampled("Dense_10")
def test_muon_leaves_embeddings_the_head_and_biases_to_adamw(head):
    rest = {"Embed_0": {"embedding": (5, 4)}, head: {"kernel": (4, 3)}, "key": {"bias": (2, 2)}}
    params, *gradients = random_gradients(3, rest | {"Dense_9": {"kernel": (4, 4)}})
    final, _ = run(plain("muon", adam_lr_ratio=0.5, weight_decay=DECAY), params, gradients)
    expected, _ = run(optax.adamw(0.05, 0.9, 0.95, 1e-10, weight_decay=DECAY), params, gradients)
    assert not np.allclose(flat(final.pop("Dense_9")), flat(expected.pop("Dense_9")), atol=0.01)
    assert_close(final, expected)
