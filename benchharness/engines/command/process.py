"""A running command, as a stream of its lines and of the messages from inside it."""

import contextlib
import dataclasses
import json
import math
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchharness.bridges.pytorch.in_script import channel
from benchharness.engines.command.keys import Options
from benchharness.engines.command.log import Log
from benchharness.engines.slots import SLOT
from benchharness.hyperparameters.values import to_plain
from benchharness.runtime.monitor import Monitor, Preempted
from benchharness.storage.files import write_json

LOG_FILE, OUTPUT_FOLDER = "command.log", "output"
_GUARD, _STARTUP = Path(__file__).with_name("guard.py"), Path(channel.__file__).with_name("startup")
_MESSAGE = re.compile(re.escape(channel.START) + rb"(\{.*?\})" + re.escape(channel.END))
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CHUNK_BYTES, _MAX_LINE_BYTES = 2**20, 2**16
_PAUSE_SECS = 0.05
"""Between reads, so that a fast step does not wake the harness each time."""


class Line(NamedTuple):
    text: str
    steps: int
    """Those that the script's optimizer had taken when it was printed, if they are counted."""
    seconds: float
    """What those steps took."""


Message = dict[str, Any]


@dataclasses.dataclass
class _Stream:
    descriptor: int
    unfinished: bytes = b""
    steps: int = 0
    seconds: float = 0.0


class Process:
    """Leaving it as a context ends the command, and all that it has started.

    Args:
        hparams: Those of the trial in `trial`, whose `hparams.json` must be written.
        instructions: For `in_script`.
        rates: The learning rate of each step, as doubles.
    """

    def __init__(
        self,
        options: Options,
        trial: Path,
        hparams: Mapping[str, Any],
        instructions: Mapping[str, Any],
        rates: bytes = b"",
    ) -> None:
        self.log = Log(trial / LOG_FILE)
        self.exit_code: int | None = None
        self.folder = Path(tempfile.mkdtemp(prefix="benchharness-"))
        write_json(self.folder / channel.INSTRUCTIONS, to_plain(instructions))
        (self.folder / channel.RATES).write_bytes(rates)
        self._streams, writers = [], []
        for name in channel.PIPES:
            os.mkfifo(pipe := self.folder / name)
            self._streams.append(_Stream(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)))
            writers.append(os.open(pipe, os.O_WRONLY))
        self._writers = writers  # Kept open, or a pipe that the command closes is always ready.
        self.began = time.monotonic()
        self.deadline = math.inf
        steps = instructions["num_steps"]
        own = {
            "num_train_steps": steps,
            "num_epochs": math.ceil(steps / (options.steps_per_epoch or 1)),
            "seed": hparams["rng_seed"],
            "trial_dir": (trial / OUTPUT_FOLDER).absolute(),
            "hparams_file": (trial / "hparams.json").absolute(),
        }
        self._order = {
            "arguments": options.template.filled({**hparams, **own}),
            "workdir": str(options.workdir),
            "environment": self._environment(),
            "folder": str(self.folder),
        }

    def __enter__(self) -> "Process":
        self._guard = subprocess.Popen(
            [sys.executable, "-P", _GUARD],
            stdin=subprocess.PIPE,
            stdout=self._writers[0],
            stderr=self._writers[1],
            bufsize=0,
            start_new_session=True,
        )
        assert self._guard.stdin
        self._guard.stdin.write(json.dumps(self._order).encode() + b"\n")
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._guard.stdin
        self._guard.stdin.close()
        self._guard.wait()
        for descriptor in (*self._writers, *(stream.descriptor for stream in self._streams)):
            os.close(descriptor)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.log.close()

    def events(self, monitor: Monitor) -> Iterator[Line | Message]:
        """Until `deadline`, or until the command has exited, which sets `exit_code`."""
        descriptors = [stream.descriptor for stream in self._streams]
        while time.monotonic() < self.deadline:
            if monitor.signal_number or SLOT.get().is_cancelled.is_set():
                raise Preempted(monitor.signal_number or signal.SIGTERM)
            code, size = self._guard.poll(), 0
            ready = select.select(descriptors, [], [], 0)[0]
            for stream in (each for each in self._streams if each.descriptor in ready):
                content = os.read(stream.descriptor, _CHUNK_BYTES)
                size += len(content)
                yield from self._split(stream, content)
            if code is not None:
                for stream in self._streams:
                    yield from self._lines(stream, b"\n")
                self.exit_code = code
                return
            if size < _MAX_LINE_BYTES // 4:
                time.sleep(_PAUSE_SECS)

    def _split(self, stream: _Stream, content: bytes) -> Iterator[Line | Message]:
        parts = _MESSAGE.split(content)
        self.log.write(b"".join(parts[::2]))
        for index, part in enumerate(parts):
            if index % 2 == 0:
                yield from self._lines(stream, part)
                continue
            with contextlib.suppress(ValueError):  # Binary output may look like a message.
                message = json.loads(part)
                if message.get("steps", 0) > stream.steps:
                    stream.steps, stream.seconds = message["steps"], message["seconds"]
                if stream is self._streams[0]:
                    yield message

    def _lines(self, stream: _Stream, content: bytes) -> Iterator[Line]:
        *lines, rest = (stream.unfinished + content).replace(b"\r", b"\n").split(b"\n")
        stream.unfinished = rest[-_MAX_LINE_BYTES:]
        for line in filter(None, lines):
            text = _COLOUR.sub("", line[-_MAX_LINE_BYTES:].decode(errors="replace"))
            yield Line(text, stream.steps, stream.seconds)

    def _environment(self) -> dict[str, str]:
        paths = [str(_STARTUP), os.environ.get("PYTHONPATH")]
        return {
            # Two trials of `torchrun` on one machine must not meet.
            "PET_MASTER_PORT": os.environ.get("PET_MASTER_PORT") or str(_free_port()),
            **SLOT.get().environment,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            channel.VARIABLE: str(self.folder),
        }


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def about_exit(process: Process) -> str:
    code = process.exit_code or 0
    if (number := -code if code < 0 else code - 128) in list(signal.Signals):
        return f"the command was ended by {signal.Signals(number).name}. {process.log.end}"
    return f"the command exited with code {code}. {process.log.end}"
