"""What a case is, the functions that add one, and the data that cases share."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from release_check import RELEASES

from tests.datasets import written_data as data

Writer = Callable[[Path], object]


@dataclasses.dataclass(frozen=True)
class Case:
    spec: dict[str, Any]
    write_data: Writer = lambda folder: None
    releases: tuple[str, ...] = RELEASES
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    """By release, words from the name of a fault that its trial runs under."""


CASES: dict[str, Case] = {}


def add_trial(
    name: str,
    hparams: dict[str, Any],
    write: Writer | None = None,
    *,
    has_checkpoint: bool = True,
    since: str = RELEASES[0],
    faults: dict[str, str] | None = None,
    **options: Any,
) -> None:
    """A trial that stops at step 6 of 12. `options` are the keywords of `bh.train`.

    Without a checkpoint it is as if killed before its first save, and starts again from step 0.
    """
    overrides = {"batch_size": 8, "rng_seed": 1, "lr_hparams.base_lr": 0.01} | hparams
    build = {key: overrides.pop(key) for key in COMPONENTS if key in overrides}
    defaults = {"num_train_steps": 12, "eval_frequency": 6, "eval_batch_size": 64}
    spec = {
        "build": build | {"hparam_overrides": overrides},
        "options": defaults | ({"data_dir": "data"} if write else {}) | options,
        "has_checkpoint": has_checkpoint,
        "study": None,
    }
    releases = RELEASES[RELEASES.index(since) :]
    CASES[name.replace(" ", "_")] = Case(spec, write or Case.write_data, releases, faults or {})


def add_file(name: str, hparams: dict[str, Any], file: str, content: bytes) -> None:
    add_trial(name, hparams, lambda to: data.write(to / file, content), data_dir=f"data/{file}")


COMPONENTS = ("model", "dataset", "initializer", "loss", "metrics")
MLP = {"model": "fully_connected", "hid_sizes": [8]}
DIGITS = MLP | {"dataset": "digits"}
PIXELS = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
LABELS = (np.arange(60) % 10).astype(np.uint8)
PARTS = {"train": slice(50), "test": slice(50, 60)}
