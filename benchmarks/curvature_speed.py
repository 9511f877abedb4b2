"""What a Lanczos step costs in gradients, and the top eigenvalue against PyHessian.

    pip install torch pyhessian
    python benchmarks/curvature_speed.py [--only=steps] [--only=pyhessian]

Needs Fashion-MNIST's IDX files. The sides alternate, and figures are medians.
"""

import argparse
import dataclasses
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from measuring import FASHION_MNIST

import benchharness as bh
from benchharness.curvature.batches import FixedBatches
from benchharness.curvature.iteration import iterate
from benchharness.curvature.landscape import Landscape
from benchharness.storage.checkpoints import find_checkpoint
from benchharness.training.initial_state import restored_state
from benchharness.training.saved_trial import load_setup
from benchharness.training.setup import TrialSetup
from benchharness.training.step.objective import Objective

DENSE = {"hid_sizes": [256, 256], "lr_hparams.base_lr": 0.05, "l2_decay_factor": 0}
CONVOLUTIONAL = {"model": "simple_cnn", "batch_size": 32}
ACCURACY = 1e-3


def trained(overrides: dict, steps: int, data_dir: Path) -> tuple[TrialSetup, object]:
    hps = bh.build_hparams(dataset="fashion_mnist", hparam_overrides=overrides)
    with tempfile.TemporaryDirectory() as folder:
        list(bh.train(hps, folder, num_train_steps=steps, eval_num_batches=0, data_dir=data_dir))
        trial = load_setup(Path(folder))
        return trial, restored_state(trial, find_checkpoint(Path(folder)))


def timed(work: Callable[[], object]) -> tuple[float, object]:
    began = time.perf_counter()
    result = jax.block_until_ready(work())
    return time.perf_counter() - began, result


def cost_of_a_step(name: str, trial: TrialSetup, state, num_batches: int, steps: int) -> None:
    """The baseline is a plain jitted gradient of batches that already lie on the device."""
    workload, objective = trial.workload, Objective(trial.workload, trial.config.training)
    fixed = FixedBatches(workload, trial.options, num_batches, 0)
    landscape, batches = Landscape(trial, fixed, state), [workload.prepare(b[0]) for b in fixed]
    key = jax.random.key(0)
    gradient = jax.jit(jax.grad(lambda p, b: objective(p, state.model_state, b, 0, key)[0]))
    start = jax.random.normal(key, [landscape.size])
    lanczos = functools.partial(iterate, functools.partial(landscape.product, "hessian"), start)

    def gradients() -> None:
        for batch in batches * steps:
            result = gradient(state.params, batch)
        jax.block_until_ready(result)

    lanczos(2, None), gradient(state.params, batches[0])
    pairs = [(timed(lambda: lanczos(steps, None))[0], timed(gradients)[0]) for _ in range(3)]
    ours, plain = (1000 * statistics.median(side) / steps for side in zip(*pairs, strict=True))
    print(f"{name}: a step {ours:.1f} ms, a gradient {plain:.1f} ms, ratio {ours / plain:.2f}")


def against_pyhessian(trial: TrialSetup, state) -> None:
    import torch
    from pyhessian import hessian

    layers = [torch.nn.Flatten()]
    for dense in jax.device_get(state.params).values():
        linear = torch.nn.Linear(*dense["kernel"].shape)
        linear.weight.data = torch.tensor(dense["kernel"].T.copy())
        linear.bias.data = torch.tensor(dense["bias"])
        layers += [linear, torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers[:-1])
    fixed = FixedBatches(trial.workload, trial.options, 10, 0)
    batches = [jax.device_get(trial.workload.prepare(batch[0])) for batch in fixed]
    pairs = [(torch.tensor(b["inputs"]), torch.tensor(b["targets"]).long()) for b in batches]
    whole = tuple(map(torch.cat, zip(*pairs, strict=True)))
    config = trial.config
    training = dataclasses.replace(config.training, batch_size=len(whole[0]))
    at_once = dataclasses.replace(trial, config=dataclasses.replace(config, training=training))
    in_batches = Landscape(trial, fixed, state)
    in_one = Landscape(at_once, FixedBatches(at_once.workload, trial.options, 1, 0), state)

    def ours(landscape: Landscape, tolerance: float | None, seed: int) -> float:
        start = np.random.default_rng(seed).standard_normal(landscape.size, np.float32)
        product = functools.partial(landscape.product, "hessian")
        return iterate(product, jax.device_put(start), 60, tolerance)[0].eigenvalues[-1]

    def theirs(data: dict, tolerance: float, seed: int) -> float:
        torch.manual_seed(seed)
        operator = hessian(model, torch.nn.CrossEntropyLoss(), cuda=False, **data)
        return operator.eigenvalues(maxIter=1000, tol=tolerance)[0][0]

    truth = ours(in_batches, None, 99)
    for title, landscape, data in (
        ("10 batches of 128", in_batches, {"dataloader": pairs}),
        ("1 batch of 1,280", in_one, {"data": whole}),
    ):
        race(title, truth, functools.partial(ours, landscape), functools.partial(theirs, data))


def race(title: str, truth: float, ours: Callable, theirs: Callable) -> None:
    """Each side gets the loosest tolerance at which all five of its runs reach the accuracy."""
    sides = {"benchharness": ours, "PyHessian": theirs}
    tolerances = {
        name: next(
            tolerance
            for tolerance in np.geomspace(1, 1e-7, 29)
            if all(abs(side(tolerance, seed) / truth - 1) < ACCURACY for seed in range(5))
        )
        for name, side in sides.items()
    }
    seconds = {name: [] for name in sides}
    for seed in [*range(5)] * 2:
        for name, side in sides.items():
            seconds[name].append(timed(functools.partial(side, tolerances[name], seed))[0])
    for name, times in seconds.items():
        ratio = statistics.median(times) / statistics.median(seconds["benchharness"])
        print(
            f"{title}, {name}: {truth:.4f} to {ACCURACY} in {statistics.median(times):.3f} s "
            f"(tolerance {tolerances[name]:.0e}), {ratio:.2f} times ours"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, default=FASHION_MNIST)
    parser.add_argument("--only", action="append", choices=["steps", "pyhessian"])
    options = parser.parse_args()
    dense = trained(DENSE, 500, options.data_dir)
    if "steps" in (options.only or ["steps"]):
        cost_of_a_step("dense", *dense, num_batches=10, steps=60)
        cost_of_a_step("simple_cnn", *trained(CONVOLUTIONAL, 10, options.data_dir), 2, 15)
    if "pyhessian" in (options.only or ["pyhessian"]):
        against_pyhessian(*dense)
