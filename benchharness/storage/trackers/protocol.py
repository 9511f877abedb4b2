"""What the recorder needs of a tracker, and what a tracker is told about its trial."""

import dataclasses
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from benchharness.errors import InputError

TrackerName = Literal["wandb", "mlflow"]
Report = Mapping[str, float]


class Tracker(Protocol):
    def append(self, report: Report) -> None: ...

    def close(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class TrackedTrial:
    """One run in a tracker.

    Attributes:
        key: The same whenever the trial resumes, and different for every other trial.
        hparams: With dotted keys.
    """

    directory: Path
    key: str
    hparams: Mapping[str, Any]

    @property
    def group(self) -> str:
        """The name of the study's or the experiment's folder."""
        parents = self.directory.absolute().parents
        return parents[3].name if self._is_in_study else parents[0].name

    @property
    def name(self) -> str:
        return "/".join(self.directory.absolute().parts[-3 if self._is_in_study else -2 :])

    @property
    def _is_in_study(self) -> bool:
        return self.directory.absolute().parts[-4:-3] == ("trials",)


def check_installed(names: Sequence[TrackerName]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"the tracker {name} needs benchharness's extra {name}.")
