"""Compiles training steps for H100s that are not here, and prints what the compiler says of them.

    pip install '.[cuda]'
    python benchmarks/h100.py llama|optimizers|recipes|study

Nothing is run. `recipes` fails unless each fits on the H100s that its description names, or on one.
It writes small files for the datasets whose shapes come from their data.
`study` checks `scaling_large` on random tokens, and compiles each algorithm at each scale.
"""

import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import benchharness as bh
from benchharness.datasets.core.dataset import Location
from benchharness.formats.documents import shipped_folder
from benchharness.hyperparameters.building import recipe_names
from benchharness.hyperparameters.config import read_config
from benchharness.runtime import devices, gpu_memory, process_settings
from benchharness.runtime.absent_devices import GPUS, absent_devices
from benchharness.runtime.memory import LIMIT_VARIABLE
from benchharness.studies.sweep import SweepOptions, check_study
from benchharness.training.initial_state import state_template
from benchharness.training.inspection import setup_for_compiling
from benchharness.training.steppers.compiled import compile_step
from benchharness.training.trial.memory import bytes_of, needed_by

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.datasets.written_workloads import as_text, click_rows, molecule_rows

MUON = {"optimizer": "muon", "opt_hparams.bias_correction": True}
BLOCKED = {
    "variant": "blocked",
    "merge_small_dims_block_size": 4096,
    "skip_preconditioning_dim_size_gt": 16384,
}
SOAP = {"optimizer": "soap", "opt_hparams": BLOCKED}
TABLE = [["a", "b", "label", "target"], *([i % 7, i % 5, i % 3, i / 9] for i in range(200))]
FILES = {
    "criteo1tb": as_text(click_rows(400), "\t"),
    "molecules": as_text(molecule_rows(400)),
    "table": as_text(TABLE),
    "text": "The quick brown fox jumps over the lazy dog.\n" * 400,
}
# These molecules have the shapes of molpcba's, and need no TFDS folder.
WITHOUT_DATA = {name: {"dataset": "molecules"} for name in ("gnn_ogbg_molpcba", "algoperf_ogbg")}
WITHOUT_DATA["speech_small"] = {"tokenizer": "unigram:29"}


def show(recipe: str, count: int, overrides: dict | None = None) -> bool:
    hparams = bh.build_hparams(hparam_file=recipe, hparam_overrides=overrides or {})
    return show_hparams(recipe, count, hparams)


def show_hparams(label: str, count: int, hparams: Mapping) -> bool:
    """Returns whether it fits."""
    config = read_config(hparams)
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as name, devices.using(absent_devices(GPUS["h100"], count)):
        file = Path(name, "data.csv")
        file.write_text(FILES.get(config.dataset.name, ""))
        setup = setup_for_compiling(config, Location(file))
        executable, state = compile_step(setup), bytes_of(state_template(setup))
    text = executable.as_text()
    scatters = len(re.findall(r"[ -]scatter\(", text)) - text.count("reduce-scatter(")
    loops = [line for line in text.splitlines() if " while(" in line]
    print(
        f"{label}, {config.optimizer.name}, {count} H100, batch {config.training.batch_size}: "
        f"{needed_by(executable) / 1e9:.2f} GB a device, {state / 1e9:.3f} of it state; "
        f"{scatters} scatters, {sum('known_trip_count' not in line for line in loops)} loops of "
        f"unknown length; compiled in {time.perf_counter() - began:.0f} s",
        flush=True,
    )
    return needed_by(executable) <= GPUS["h100"].memory_bytes * gpu_memory.fraction()


def llama() -> None:
    for recipe in ("llama_1b", "llama_7b"):
        show(recipe, 8)
        show(recipe, 64, {"batch_size": 256})


def optimizers() -> None:
    for recipe in ("llama_1b", "llama_7b"):
        show(recipe, 8, MUON)
        show(recipe, 8, SOAP)


def recipes() -> None:
    too_large = []
    for recipe in sys.argv[2:] or sorted(recipe_names()):
        named = re.search(
            r"(\d+) H100s", (shipped_folder("hparams") / f"{recipe}.json").read_text()
        )
        if not show(recipe, int(named[1]) if named else 1, WITHOUT_DATA.get(recipe)):
            too_large.append(recipe)
    if too_large:
        sys.exit(f"These do not fit: {', '.join(too_large)}")


def study() -> None:
    os.environ[LIMIT_VARIABLE] = str(GPUS["h100"].memory_bytes / 1e9)  # Not this machine's.
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        (tokens := Path(folder, "data/tokens")).mkdir(parents=True)
        for split in ("train", "val", "test"):
            np.save(
                tokens / split, np.random.default_rng(0).integers(32000, size=2**23, dtype="u2")
            )
        file = shutil.copy(shipped_folder("experiments") / "scaling_large.yaml", folder)
        plan = check_study(file, Path(folder, "out"), SweepOptions())
    print(f"It passed its checks in {time.perf_counter() - began:.0f} s.", flush=True)
    algorithms = {job.algorithm: job.hparams for job in plan.jobs("tune")}
    scales = {workload.cell.scale: workload.cell.hparams for workload in plan.manifest.workloads}
    for scale, sizes in scales.items():
        for hparams in algorithms.values():
            show_hparams(scale, 8, {**hparams, **sizes})


if __name__ == "__main__":
    parts = {part.__name__: part for part in (llama, optimizers, recipes, study)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    process_settings.use_only_cpu()
    parts[sys.argv[1]]()
