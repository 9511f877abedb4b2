"""The folder through which the driver and the jobs talk, so that neither needs the other alive.

    waiting/TASK      any job may take it, by moving it to
    taken/JOB/TASK    where it stays until it has an answer in
    answers/TASK
    stopped/JOB       Slurm has asked that job to end

Files are found by listing their folder, which makes an NFS client ask its server.
"""

import contextlib
import dataclasses
import pickle
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from benchharness.storage.files import write_atomically

Stop = Literal["interrupted", "too slow"]
"""`too slow`: the task had the job's whole time limit."""


class Task(NamedTuple):
    driver: str
    """A token of the run that sent it."""
    trials: Sequence[str]
    can_resume: bool
    call: bytes
    """A pickled method of `Host` and its arguments."""


@dataclasses.dataclass(frozen=True)
class Mailbox:
    folder: Path

    def post(self, name: str, task: Task) -> None:
        write_atomically(self.folder / "waiting" / name, pickle.dumps(tuple(task)))

    def withdraw_all(self) -> None:
        for file in _listed(self.folder / "waiting"):
            file.unlink(missing_ok=True)

    def collect(self) -> dict[str, bytes]:
        answers = {}
        for file in _listed(self.folder / "answers"):
            answers[file.name] = file.read_bytes()
            file.unlink()
        return answers

    def members(self) -> set[str]:
        """The jobs that have started, and have not been dismissed."""
        return {folder.name for folder in _listed(self.folder / "taken")}

    def held_by(self, job: str) -> dict[str, Task]:
        tasks = {}
        for file in _listed(self.folder / "taken" / job):
            with contextlib.suppress(FileNotFoundError):  # It has just been answered.
                tasks[file.name] = Task(*pickle.loads(file.read_bytes()))
        return tasks

    def why_stopped(self, job: str) -> str | None:
        file = self.folder / "stopped" / job
        return file.read_text() if file in _listed(file.parent) else None

    def dismiss(self, job: str) -> None:
        """If the job still runs, on a node that Slurm has given up, it sees this and ends."""
        shutil.rmtree(self.folder / "taken" / job, ignore_errors=True)
        (self.folder / "stopped" / job).unlink(missing_ok=True)

    def join(self, job: str) -> None:
        (self.folder / "taken" / job).mkdir(parents=True, exist_ok=True)

    def take(self, job: str) -> tuple[str, Task] | None:
        """The first by name that no other job is quicker to take."""
        for file in _listed(self.folder / "waiting"):
            with contextlib.suppress(FileNotFoundError):
                file.rename(self.folder / "taken" / job / file.name)
            if held := self.held_by(job):  # On NFS, a rename that worked may report an error.
                return held.popitem()
        return None

    def reply(self, job: str, name: str, answer: bytes) -> None:
        write_atomically(self.folder / "answers" / name, answer)
        (self.folder / "taken" / job / name).unlink(missing_ok=True)

    def note_stop(self, job: str, why: Stop) -> None:
        write_atomically(self.folder / "stopped" / job, why)


def _listed(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except FileNotFoundError:
        return []
