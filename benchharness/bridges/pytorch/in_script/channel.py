"""How a script's process and the harness talk. They share a folder, with two named pipes.

Those are the command's stdout and stderr. A message goes into both, so that the harness knows
which lines were printed before it.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, NoReturn

VARIABLE = "BENCHHARNESS_COMMAND_FOLDER"
PIPES = ("stdout", "stderr")
INSTRUCTIONS, RATES, QUESTION, ANSWER = "instructions.json", "rates", "question", "answer"
START, END = b"\x1e\x02", b"\x03"
_MAX_TEXT = 900
"""A pipe takes up to 4,096 bytes in one piece."""


THAT_WORK = (
    "adamw, muon, a class of torch.optim such as torch.optim.SGD, or a .py file with your own"
)


def only_for_jax(name: str) -> str:
    return f"{name} exists only for JAX. A PyTorch script can run {THAT_WORK}."


class Channel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.instructions: dict[str, Any] = json.loads((folder / INSTRUCTIONS).read_bytes())
        self._pipes: list[int] = []

    def send(self, **message: Any) -> None:
        self._write(json.dumps(message, ensure_ascii=False))

    def send_step(self, count: int, is_applied: bool, seconds: float) -> None:
        """As `send`, at a fraction of its cost."""
        own = f'"steps": {count}, "applied": {is_applied:d}, "seconds": {seconds:.6f}'
        self._write(f'{{"process": {os.getpid()}, {own}}}')

    def end(self, kind: str, cause: object) -> NoReturn:
        """`kind` is `refused` or `diverged`. The script could catch an exception, and go on."""
        self.send(**{kind: str(cause)[:_MAX_TEXT]})
        os._exit(1)

    def _write(self, text: str) -> None:
        self._pipes = self._pipes or [os.open(self.folder / name, os.O_WRONLY) for name in PIPES]
        for pipe in self._pipes:
            os.write(pipe, START + text.encode(errors="replace") + END)
