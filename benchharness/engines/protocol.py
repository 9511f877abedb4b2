"""What a study asks of whatever runs its trials."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from benchharness.engines.recording import recording, write_trial
from benchharness.errors import InputError
from benchharness.plan.entries import Algorithm, EngineSettings, Setting, Workload
from benchharness.plan.fields import at
from benchharness.plan.identity import DataSizes, TrialSpec
from benchharness.plan.manifest import Search
from benchharness.plan.spaces import Auto, Hparams
from benchharness.runtime.monitor import Monitor

Report = Mapping[str, Any]
Tensors = tuple[str, Sequence[tuple[str, str, int]]]
"""A model's name, and the name, role and size of each of its tensors."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preferences:
    """What a sweep asks for that changes no trial's identity."""

    pack: int | Literal["auto"] = 1
    trackers: tuple[str, ...] = ()
    allow_code_change: bool = False


@dataclasses.dataclass(frozen=True)
class Trial:
    spec: TrialSpec
    folder: Path
    should_stop: Callable[[Report], bool]
    """Whether to give the trial up after this report, which must already be written."""
    skip_final_checkpoint: bool = False


class Engine:
    """Runs the trials of one workload. A subclass needs only `resolve`, and `reports` or `run`.

    It lives where the trials run, so all that its methods take and return must be picklable.
    """

    keys: ClassVar[tuple[str, ...]] = ("num_train_steps",)
    """Those that it adds to a workload's. A budget arrives as `num_train_steps`."""
    runs_commands: ClassVar[bool] = False
    """Whether each trial is a process of its own, so that several can run on one machine."""

    def __init__(self, workload: Workload, preferences: Preferences) -> None:
        self.workload, self.preferences = workload, preferences

    @classmethod
    def read(cls, given: Mapping[str, Any], key: str, base: Path) -> EngineSettings:
        """Checks the values of `keys`. The workload is at `key` in a file in the folder `base`."""
        return EngineSettings(options=dict(given))

    @classmethod
    def default_metric(cls, given: Mapping[str, Any]) -> str:
        """The target of a workload that names none."""
        return "valid/ce_loss"

    @classmethod
    def references(cls, workload: Workload, algorithms: Sequence[Algorithm]) -> list[Algorithm]:
        """Untuned algorithms that the report should show beside those of the file."""
        return []

    @classmethod
    @contextlib.contextmanager
    def session(cls, monitor: Monitor, owns_process: bool) -> Iterator[None]:
        """Surrounds all of a sweep's work in one process."""
        yield

    def settings(
        self, algorithms: Sequence[Algorithm], rivals: Sequence[Algorithm]
    ) -> list[Setting]:
        """Fills in `auto`, and refuses what is unfair. `rivals` run only at other budgets."""
        found = []
        for algorithm in algorithms:
            with at(self.place_of(algorithm)):
                if isinstance(algorithm.space, Auto):
                    raise InputError("this engine has no space `auto`. Write one, or `none`.")
                self.workload.check_leaves_alone(algorithm, algorithm.space.keys)
            found.append(Setting(self.workload.hparams | algorithm.hparams, algorithm.space))
        return found

    def remarks(self, settings: Sequence[tuple[Algorithm, Setting]]) -> list[str]:
        """Sentences on what may be unfair, but only the study's author can judge."""
        return []

    def tensors(self) -> Tensors | None:
        """The model's, if `settings` had to find them out."""
        return None

    def data_sizes(self) -> DataSizes:
        """Of the workload itself. It is asked before its budgets have become steps."""
        spec = self.resolve(self.complete(self.workload.hparams, {}) | {"rng_seed": 0})
        return DataSizes(spec.examples_per_step, spec.tokens_per_example)

    def complete(self, fixed: Hparams, point: Hparams) -> Hparams:
        """All the hparams at a point of a search."""
        return fixed | point

    def ignores(self, key: str, hparams: Hparams) -> bool:
        """Whether a trial with these hparams is known to be the same for any value of `key`."""
        return False

    def resolve(self, hparams: Hparams) -> TrialSpec:
        """Checks a trial, whose `hparams` are complete and have `rng_seed`. It writes nothing."""
        raise NotImplementedError

    def check(self, algorithm: Algorithm, spec: TrialSpec, has_begun: bool) -> None:
        """Checks that are too costly for every trial of a search, and are made on its first."""

    def check_reuse(self, folder: Path, spec: TrialSpec, is_first: bool) -> None:
        """Refuses to count the trial that has started in `folder` as `spec`, if it must."""

    def former_code(self, folder: Path, spec: TrialSpec) -> str:
        """A hash of the code that the trial in `folder` ran under, unless it is that of `spec`."""
        return ""

    def holds(self, folder: Path, spec: TrialSpec) -> bool:
        """Whether `folder` has this trial, for any seed, under an id that a release gave it."""
        return False

    def migrated(self, algorithm: Algorithm, search: Search, folders: list[Path]) -> Setting | None:
        """The setting of a search in a study of format 1 or 2, if its file still asks for it."""
        return None

    def run(self, trials: Sequence[Trial], monitor: Monitor) -> None:
        """Gives each an ordinary trial directory. There are several if they have a `packing`."""
        for trial in trials:
            with recording(trial.folder, trial.spec):
                write_trial(trial.folder, trial.spec, self.reports(trial.spec), trial.should_stop)

    def rehearse(self, trials: Sequence[Trial]) -> None:
        """As `run`, for trials that are only timed, and leave no trace outside their folders."""
        self.run(trials, Monitor())

    def reports(self, spec: TrialSpec) -> Iterable[Report]:
        """Runs a trial from its start. Each report has `global_step`, and the metrics."""
        raise NotImplementedError

    def place_of(self, algorithm: Algorithm) -> str:
        return f"{algorithm.key} on {self.workload.key}"
