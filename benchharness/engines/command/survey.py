"""Runs a script up to its first step, and puts questions to it there. See `in_script/answering`."""

import contextlib
import functools
import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchharness.bridges.pytorch.in_script import channel
from benchharness.engines.command.process import OUTPUT_FOLDER, Line, Process, about_exit
from benchharness.engines.command.trial import never_stepped
from benchharness.errors import InputError
from benchharness.plan.entries import Workload
from benchharness.plan.manifest import digest
from benchharness.runtime.monitor import Monitor
from benchharness.storage.files import write_json
from benchharness.training.optimizer_check.step_sizes import layer_and_gradients

ANSWERS: dict[str, Any] = {}
"""Those of one sweep. They hold for all the budgets of a workload."""


class Survey:
    """The script is started by the first new question, and ended with `resources`.

    Args:
        hparams: Those of a trial, as far as the command and the roles need them.
        subject: All that the answers depend on.
    """

    def __init__(
        self,
        workload: Workload,
        hparams: Mapping[str, Any],
        subject: Any,
        resources: contextlib.ExitStack,
    ) -> None:
        self._workload, self._hparams = workload, {**hparams, "rng_seed": 0}
        self._subject, self._resources = subject, resources

    def ask(self, method: str, **arguments: Any) -> Any:
        if (key := digest([self._subject, method, arguments])) not in ANSWERS:
            ANSWERS[key] = self._answer(method, arguments)
        return ANSWERS[key]

    def path(self, **arguments: Any) -> tuple[np.ndarray, bool]:
        """A kernel after each step on noise, and whether the optimizer is schedule-free."""
        if (key := digest([self._subject, arguments])) not in ANSWERS:
            start, noise = layer_and_gradients()
            kernels = np.concatenate([start["kernel"][None], noise["kernel"]]).swapaxes(1, 2)
            biases = np.concatenate([start["bias"][None], noise["bias"]])[:, None]
            layers, file = np.concatenate([kernels, biases], 1), self._process.folder / "layers"
            file.write_bytes(layers.tobytes())
            more = {"file": file.name, "width": layers.shape[-1]}
            is_free = self._answer("path", arguments | more)
            ANSWERS[key] = np.fromfile(file, np.float32).reshape(layers.shape)[1:, :-1], is_free
        return ANSWERS[key]

    def _answer(self, method: str, arguments: Mapping[str, Any]) -> Any:
        process, was_built = self._process, False
        with contextlib.suppress(FileNotFoundError):  # The command has ended.
            (process.folder / "staged").write_text(json.dumps([method, arguments]), "utf-8")
            (process.folder / "staged").rename(process.folder / channel.QUESTION)
        for event in self._events:
            if isinstance(event, Line):
                continue
            if "refused" in event:
                raise InputError(event["refused"])
            was_built |= "built" in event
            if "answered" in event:
                answer = json.loads((process.folder / channel.ANSWER).read_bytes())
                if "error" in answer:
                    raise InputError(answer["error"])
                return answer["value"]
        if process.exit_code is None:
            raise InputError(f"the command took no step within its time limit. {process.log.end}")
        if process.exit_code:
            raise InputError(about_exit(process))
        raise InputError(f"{never_stepped(was_built)} {process.log.end}")

    @functools.cached_property
    def _process(self) -> Process:
        options = self._workload.options
        folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        (folder / OUTPUT_FOLDER).mkdir()
        write_json(folder / "hparams.json", self._hparams)
        instructions = {"mode": "survey", "hparams": self._hparams, "shifts_seeds": False}
        instructions["num_steps"] = options.num_train_steps
        process = Process(options, folder, self._hparams, instructions)
        process.deadline = process.began + (
            options.timeout_secs or self._workload.max_train_secs or math.inf
        )
        return self._resources.enter_context(process)

    @functools.cached_property
    def _events(self) -> Iterator[Any]:
        return self._process.events(Monitor())
