"""A PyTorch optimizer's step through the harness, against JAX's gradient plus its own `step()`.

    python benchmarks/torch_bridge.py [CLASS ...]

The sides alternate in one process. The baseline converts nothing: it times a jitted gradient of the
same model on a fixed batch, and then `step()` on tensors of the same shapes, each in its own loop.
"""

import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import torch
from measuring import show

import benchharness as bh
from benchharness.bridges.pytorch.layout import to_torch_layout
from benchharness.hyperparameters.config import read_config
from benchharness.runtime import process_settings
from benchharness.training.initial_state import initialize
from benchharness.training.options import RunOptions
from benchharness.training.setup import TrialSetup
from benchharness.training.step.batches import read_batch
from benchharness.training.step.objective import Objective

MODEL = {"model": "transformer", "dataset": "text", "num_layers": 5, "max_target_length": 64}
BATCH_SIZES, STEPS, PAIRS = (8, 32), 5, 11


def seconds_a_call(function) -> float:
    began = time.perf_counter()
    for _ in range(STEPS):
        function()
    return (time.perf_counter() - began) / STEPS


def compare(name: str, batch_size: int, folder: Path) -> None:
    overrides = MODEL | {"optimizer": f"torch.optim.{name}", "batch_size": batch_size}
    hparams = bh.build_hparams(hparam_overrides=overrides)
    setup = TrialSetup.for_training(read_config(hparams), RunOptions(data_dir=folder / "text.txt"))
    workload, (params, state, _) = setup.workload, initialize(setup)
    batch = workload.prepare(jax.device_put(read_batch(workload, 0, 0)))
    objective = Objective(workload, setup.config.training)
    gradient = jax.jit(jax.grad(lambda p, b: objective(p, state, b, 0, jax.random.key(0))[0]))

    matrices, others = [], []
    for path, layers in to_torch_layout(workload.roles, False, gradient(params, batch)).items():
        tensor = torch.nn.Parameter(torch.randn(layers[0].shape))
        tensor.grad = torch.tensor(np.asarray(layers[0]))
        is_own = name != "Muon" or workload.roles[path].role == "hidden"
        (matrices if is_own else others).append(tensor)
    optimizers = [getattr(torch.optim, name)(matrices, lr=1e-3)]
    optimizers += [torch.optim.AdamW(others)] if others else []

    reports = bh.train(
        hparams,
        folder / f"{name}-{batch_size}",
        data_dir=folder / "text.txt",
        num_train_steps=STEPS * (PAIRS + 1),
        eval_frequency=STEPS,
        eval_num_batches=0,
        eval_train_num_batches=0,
    )
    pairs = []
    for report in reports:
        baseline = seconds_a_call(lambda: jax.block_until_ready(gradient(params, batch)))
        baseline += seconds_a_call(lambda: [optimizer.step() for optimizer in optimizers])
        pairs.append((1000 / report["train_steps_per_sec"], 1000 * baseline))
    size = sum(tensor.size for tensor in jax.tree.leaves(params))
    label = f"{name}, {size:,} parameters, batches of {batch_size}, ms a step"
    show(label, pairs[1:])  # The first pair warms up.


if __name__ == "__main__":
    process_settings.tune()
    with tempfile.TemporaryDirectory() as temporary:
        letters = np.random.default_rng(0).integers(97, 123, 200_000, np.uint8)
        Path(temporary, "text.txt").write_bytes(letters.tobytes())
        for name in sys.argv[1:] or ["AdamW", "SGD", "Muon"]:
            for batch_size in BATCH_SIZES:
                compare(name, batch_size, Path(temporary))
