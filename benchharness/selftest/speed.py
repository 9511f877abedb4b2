"""The speed of the trainer's step beside a bare jitted loop over the same model."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

from benchharness.hyperparameters.building import build_hparams
from benchharness.hyperparameters.config import read_config
from benchharness.params.paths import Tree
from benchharness.runtime import devices
from benchharness.selftest import problems
from benchharness.training.options import read_options
from benchharness.training.setup import TrialSetup
from benchharness.training.step.batches import read_batch
from benchharness.training.trainer import train

_STEPS_A_ROUND, _ROUNDS = 20, 5


def measure_speed(folder: Path) -> str:
    """The two take turns, and the first round of each is left out."""
    hparams = problems.language_model() | {"width": 128, "mlp_dim": 384, "max_target_length": 256}
    if devices.platform() != "cpu":
        hparams |= {"width": 768, "mlp_dim": 2048, "num_layers": 12, "max_target_length": 1024}
        hparams |= {"batch_size": 8 * devices.mesh().size, "model_dtype": "bfloat16"}
    built = build_hparams(hparam_overrides=hparams)
    options = problems.options_for(hparams, folder, _STEPS_A_ROUND * (_ROUNDS + 1))
    options |= {"eval_frequency": _STEPS_A_ROUND, "eval_num_batches": 0}
    bare_round = _bare_loop(TrialSetup.for_training(read_config(built), read_options(options)))
    _, *rounds = [
        (report["train_steps_per_sec"], bare_round())
        for report in train(built, folder / "timed", **options)
    ]
    ours, bare = (statistics.median(side) for side in zip(*rounds, strict=True))
    return f"{ours:.3g} steps a second, {ours / bare:.2f} times a bare loop's {bare:.3g}"


def _bare_loop(setup: TrialSetup) -> Callable[[], float]:
    """Adam on one batch that stays on the device. Each call gives a round's steps a second."""
    module, dtype = setup.workload.module, jnp.dtype(setup.config.training.model_dtype)
    batch = devices.from_own_rows(read_batch(setup.workload, 0, 0))
    optimizer = optax.adam(1e-4)

    def loss(params: Tree, batch: Tree) -> jax.Array:
        logits: Tree = module.apply(optax.tree.cast(params, dtype), batch["inputs"], train=True)
        logits = logits.astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    def start(inputs: jax.Array) -> Tree:
        params = module.init(jax.random.key(0), inputs, train=False)
        return params, optimizer.init(params)

    def step(state: Tree, batch: Tree) -> Tree:
        params, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(params, batch), moments)
        return optax.apply_updates(params, updates), moments

    state = jax.jit(start, out_shardings=devices.replicated())(batch["inputs"])
    compiled = jax.jit(step, donate_argnums=0, out_shardings=devices.replicated())

    def run_round() -> float:
        nonlocal state
        began = time.perf_counter()
        for _ in range(_STEPS_A_ROUND):
            state = compiled(state, batch)
        jax.block_until_ready(state)
        return _STEPS_A_ROUND / (time.perf_counter() - began)

    return run_round
