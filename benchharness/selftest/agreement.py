"""Whether the faster and the leaner ways to run a trial give the result of the plain one."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import jax

from benchharness.hyperparameters.building import build_hparams
from benchharness.hyperparameters.config import read_config
from benchharness.runtime import devices
from benchharness.runtime.monitor import Monitor
from benchharness.selftest import problems
from benchharness.training.optimizer_check.findings import Finding
from benchharness.training.options import read_options
from benchharness.training.packs.pack import Pack
from benchharness.training.setup import TrialSetup
from benchharness.training.trainer import run_in_turns

_STEPS = 10
_ROUNDING, _ROUNDING_IN_16_BITS = 1e-4, 2e-2
_EXACT = {"matmul_precision": "highest"}


def check_sharding(folder: Path) -> Finding:
    hparams, count = problems.language_model() | _EXACT, devices.mesh().size
    with devices.using(jax.devices()[:1]):
        problems.run(hparams, folder, "plain", _STEPS)
    problems.run(hparams | {"param_shards": "all", "remat": "layer"}, folder, "sharded", _STEPS)
    distance = problems.distance(folder / "sharded", folder / "plain")
    if count == 1:
        return _close("remat agrees with a plain run (one device, so nothing is sharded)", distance)
    return _close(f"{count} shards with remat agree with one device", distance)


def check_attention(folder: Path) -> Iterator[Finding]:
    if devices.platform() != "gpu":
        return
    hparams = problems.language_model() | {"model_dtype": "bfloat16", "deterministic": False}
    for form in ("auto", "dense"):
        problems.run(hparams | {"attention": form}, folder, form, _STEPS)
    distance = problems.distance(folder / "auto", folder / "dense")
    claim = "without deterministic, the GPU's attention agrees with the dense form"
    yield _close(claim, distance, _ROUNDING_IN_16_BITS)


def check_packing(folder: Path) -> Finding:
    lanes = [problems.dense_network() | _EXACT | {"rng_seed": seed} for seed in range(3)]
    built = [build_hparams(hparam_overrides=lane) for lane in lanes]
    options = read_options(problems.options_for(lanes[0], folder, _STEPS))
    with devices.using(jax.devices()[:1]):
        pack = Pack(TrialSetup.for_training(read_config(built[0]), options), len(lanes))
        turns = [
            run_in_turns(hparams, folder / f"lane_{n}", options, Monitor(), pack)
            for n, hparams in enumerate(built)
        ]
        list(itertools.zip_longest(*turns))
        for n, lane in enumerate(lanes):
            problems.run(lane, folder, f"alone_{n}", _STEPS)
    pairs = [(folder / f"lane_{n}", folder / f"alone_{n}") for n in range(len(lanes))]
    return _close("packed trials agree with single ones", max(problems.distance(*p) for p in pairs))


def _close(claim: str, distance: float, limit: float = _ROUNDING) -> Finding:
    return Finding(claim, distance <= limit, f"the parameters differ by {distance:.1e}")
