"""`study.json`: the plan of a study, which determines each trial's folder.

It holds no results, so that any number of processes can run parts of one plan. A search in rounds
adds its points as it goes.
"""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from benchharness.errors import InputError, suggestion
from benchharness.formats.text import read_text
from benchharness.hyperparameters.bounds import Check, NonNegative, Positive, PositiveInt
from benchharness.hyperparameters.values import build, to_plain
from benchharness.plan.dimension import Dimension
from benchharness.storage.files import to_json, write_atomically
from benchharness.storage.migrations.study import migrated

FORMAT_VERSION = 3
READABLE_VERSIONS = (1, 2, 3)
FILE_NAME = "study.json"
FIRST_RETEST_SEED = 2**30
"""Every tuning seed is lower, so a trial's folder tells its phase."""
UNDECIDED = "undecided"
"""The verdict that names no winner, so no algorithm may be called that."""
AS_IT_IS = "script as it is"
"""The algorithm that a study of a swapped optimizer gets besides its own."""
NEIGHBOURS = (1.0, 0.5, 2.0)
"""With `tune_at`, the factors on the transferred rate that the other scales try."""
GRID_FACTOR = 2**0.5
"""Between neighbouring budgets that `baseline_budgets: auto` may choose."""
MIN_LOCAL_TRIALS = 12
"""Searches this short all start afresh: a neighbour's trials would more than double their own."""
MAX_SPEEDUP = 16
"""It looks no further than this factor in either direction, which bounds its cost."""

Folder = Annotated[
    str, Check("a folder's name", lambda name: bool(re.fullmatch(r"[\w-]+", name, re.ASCII)))
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    metric: str
    mode: Literal["below", "less", "above", "greater"]
    value: float | None = None
    objective: Literal["final", "steps", "time"] = "final"
    margin: NonNegative | None = None
    """The smallest difference that matters, in the verdict's unit."""

    @property
    def sign(self) -> int:
        """1 if a lower metric is better, and -1 if a higher one is."""
        return 1 if self.mode in ("below", "less") else -1

    def check_is_among(self, columns: Collection[str]) -> None:
        if self.metric not in columns:
            raise InputError(
                f"target.metric {self.metric} is in no report.{suggestion(self.metric, columns)} "
                f"The columns are: {', '.join(columns)}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Point:
    id: Folder
    hparams: Mapping[str, Any]
    num_train_steps: int
    examples_per_step: int
    fingerprint: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Hashes of the data, the code and the initial weights that its id covers."""
    round: int = 0
    """It was chosen on the results of all earlier rounds."""
    pruning_limits: tuple[tuple[int, float], ...] = ()
    """Steps, each with the value that the tuning trial must have matched by then to go on."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Origin:
    """Marks a search as a follow-up: further trials that derive from the search of `algorithm`.

    An ablation is tuned. The other kinds only retest one point for each repeat.
    """

    kind: Literal["ablation", "sensitivity", "tuning_curve"]
    algorithm: str
    label: str = ""
    """The ablation's name, or the hparam that is scaled."""
    amount: float = 0
    """The factor on that hparam, or the number of trials."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    """The tuning of one algorithm on one workload, with a list of points for each repeat."""

    algorithm: str
    folder: Folder
    space: Mapping[str, Dimension]
    """Each range as wide as any repeat has made it."""
    repeats: tuple[tuple[Point, ...], ...]
    open_repeats: tuple[int, ...] = ()
    """The repeats that may get more points, once their present trials have finished."""
    selected: tuple[int | None, ...] = ()
    """With `selection: model`, the index of the point that each finished repeat chose."""
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Every hparam that is the same at all points, by its dotted name."""
    first_space: Mapping[str, Dimension] = dataclasses.field(default_factory=dict)
    """The ranges before any widening."""
    listed: tuple[Mapping[str, Any], ...] = ({},)
    """The points of a search without ranges."""
    starts: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """The values near which an adaptive search begins."""
    written: str = ""
    """A hash of the hparams and the space as the file gave them. Formats 1 and 2 have none."""
    code: str = ""
    """A hash of the study's plugins."""
    origin: Origin | None = None
    refusal: str = ""
    """Why a follow-up has no points."""

    @property
    def is_retest_only(self) -> bool:
        return bool(self.origin and self.origin.kind != "ablation")

    @property
    def had_rounds(self) -> bool:
        """Whether some points were planned after others had finished."""
        return any(point.round for points in self.repeats for point in points)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variation:
    """Marks a workload as one value of a `vary`."""

    workload: str
    key: str
    value: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cell:
    """Marks a workload as one of the `scales` and `budgets` of another."""

    workload: str
    scale: str = ""
    hparams: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What the scale sets."""
    budget: int | None = None
    """In steps."""
    data: str = ""
    """The budget as it was given, if that is in data, such as `2 epochs`."""
    examples_per_step: int = 0
    tokens_per_example: int = 0
    """What `data` was divided by. The second is 0 unless it is in tokens."""
    is_baseline_only: bool = False
    tuned_at: str | None = None
    """The scale that the points come from, unless they are searched here."""
    starts_from: str | None = None
    """The name of the neighbouring cell whose searches these go on from."""
    has_automatic_budgets: bool = False
    """Whether its workload has `baseline_budgets: auto`."""
    is_pilot: bool = False
    """Whether it only tries the point selected at `starts_from`, to find where the curves meet."""

    @property
    def is_automatic(self) -> bool:
        return self.has_automatic_budgets and self.is_baseline_only

    @property
    def length(self) -> str:
        """The same at every scale, though the steps of a budget in data may differ."""
        return self.data or f"{self.budget or 0:,} steps"

    @property
    def name(self) -> str:
        length = self.data or (f"{self.budget} steps" if self.budget else "")
        parts = self.scale, length, "pilot" * self.is_pilot
        return f"{self.workload} ({', '.join(filter(None, parts))})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Size:
    """Of a typical trial of a workload. What the engine does not know is 0."""

    num_steps: int = 0
    examples_per_step: int = 0
    tokens_per_example: int = 0
    num_params: int = 0

    @property
    def work_per_step(self) -> int:
        """Roughly proportional to the arithmetic."""
        return (
            (self.num_params or 1) * (self.examples_per_step or 1) * (self.tokens_per_example or 1)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkloadPlan:
    name: str
    folder: Folder
    target: Target
    max_train_secs: Positive | None = None
    variation: Variation | None = None
    cell: Cell | None = None
    size: Size = Size()
    num_trials: int | None = None
    """What each search has been given so far, if that is not the study's `num_trials`."""
    searches: tuple[Search, ...]
    follow_ups: tuple[Search, ...] = ()
    """No verdict and no speed-up depends on them."""

    @property
    def all_searches(self) -> tuple[Search, ...]:
        return (*self.searches, *self.follow_ups)

    @property
    def with_tuning(self) -> list[Search]:
        """The searches that have tuning trials of their own."""
        return [search for search in self.all_searches if not search.is_retest_only]

    @property
    def is_baseline_only(self) -> bool:
        return bool(self.cell and self.cell.is_baseline_only)

    @property
    def is_automatic(self) -> bool:
        return bool(self.cell and self.cell.is_automatic)

    @property
    def is_pilot(self) -> bool:
        return bool(self.cell and self.cell.is_pilot)

    @property
    def starts_from(self) -> str | None:
        return self.cell.starts_from if self.cell else None

    @property
    def tuned_at(self) -> str | None:
        return self.cell.tuned_at if self.cell else None

    def trial_folder(self, search: Search, point: Point, seed: int) -> Path:
        return Path("trials", self.folder, search.folder, f"{point.id}-{seed}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    name: str
    tuning_seeds: tuple[tuple[int, ...], ...]
    retest_seeds: tuple[tuple[int, ...], ...]
    candidates: tuple[str, ...] = ()
    baseline: str | None = None
    search: Literal["halton", "adaptive"] = "halton"
    selection: Literal["best", "model"] = "best"
    prune: bool = False
    precision: Positive | None = None
    first_repeats: PositiveInt | None = None
    """With `precision`, the repeats whose variance decided how many more there are."""
    num_trials: int | None = None
    """Read `budget`."""
    max_trials: int | None = None
    """Up to here, searches go on past `num_trials` while they gain. None if the user fixed it."""
    earlier_num_trials: tuple[int, ...] = ()
    """Each `num_trials` that was reported on, and then raised."""
    setup_warnings: tuple[str, ...] = ()
    """What the study's file asks for that may be unfair, each as a sentence."""
    exploratory: bool = False
    """Whether the study was edited after a report, and not confirmed since."""
    edits: tuple[str, ...] = ()
    """Each such edit as a clause, such as `the search for muon on w changed`."""
    confirmations: int = 0
    redraws: int = 0
    """How many of the confirmations drew the searches anew."""
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The study's keys, resolved. One that a later version of its file leaves out is taken here."""
    workloads: tuple[WorkloadPlan, ...]

    @property
    def budget(self) -> int:
        """The trials of one search. With `prune`, the steps of so many full trials."""
        return self.num_trials or len(self.tuning_seeds[0])

    @property
    def title(self) -> str:
        """The name of `compare`'s study says nothing."""
        return " vs ".join(self.algorithms[:6]) if self.name == "study" else self.name

    @property
    def algorithms(self) -> list[str]:
        fullest = max(self.workloads, key=lambda workload: len(workload.searches))
        return [search.algorithm for search in fullest.searches]

    def trials_of(self, workload: WorkloadPlan) -> int:
        """The budget of one search on this workload."""
        return len(NEIGHBOURS) if workload.tuned_at else workload.num_trials or self.budget


def folder_name(name: str) -> str:
    """A portable folder name. Different names stay different on case-insensitive file systems."""
    plain = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:40]
    return name if plain == name else f"{plain or 'x'}-{digest(name)[:8]}"


def digest(value: Any) -> str:
    return hashlib.sha256(to_json(value, indent=None).encode()).hexdigest()


def is_study(directory: Path) -> bool:
    """A user's own study file may have the same name, but has no format_version."""
    file = directory / FILE_NAME
    return file.is_file() and b'"format_version"' in file.read_bytes()


def read_manifest(directory: Path) -> Manifest:
    file = directory / FILE_NAME
    try:
        content = json.loads(read_text(file, max_bytes=None))
        version = content["format_version"]
        if version in READABLE_VERSIONS:
            manifest = build(Manifest, migrated(content), FILE_NAME)
            _check_is_consistent(manifest)
            return manifest
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise InputError(
            f"{file} is damaged: {error}. Delete it and run the sweep again: no trial is lost."
        ) from None
    raise InputError(
        f"{directory} has format {version}, and this release reads up to format "
        f"{FORMAT_VERSION}. Upgrade benchharness."
    )


def _check_is_consistent(manifest: Manifest) -> None:
    """Raises for what the fields' types allow, but a report cannot compute with."""
    if not manifest.algorithms:
        raise ValueError("it has no algorithms")
    for workload in manifest.workloads:
        for search in workload.all_searches:
            if search.origin and search.origin.algorithm not in manifest.algorithms:
                raise ValueError(f"{search.algorithm} follows an algorithm that it does not have")
            if not len(search.repeats) == len(manifest.tuning_seeds) == len(manifest.retest_seeds):
                raise ValueError(f"the repeats of {search.algorithm} do not match the seeds")
            for index, points in zip(search.selected, search.repeats, strict=False):
                if index not in (None, *range(len(points))):
                    raise ValueError(f"{search.algorithm} selects a point that it does not have")
            f"{workload.name}{search.algorithm}".encode()  # JSON allows half a surrogate pair.
            for key, dimension in search.space.items():
                _check_range(key, dimension, itertools.chain(*search.repeats))


def _check_range(key: str, dimension: Dimension, points: Iterable[Point]) -> None:
    if dimension.feasible_points:
        return
    if dimension.min is None or dimension.max is None or dimension.min >= dimension.max:
        raise ValueError(f"{key} has no range")
    for point in points:
        dimension.position(point.hparams.get(key, dimension.min))  # Raises outside its scale.


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Leaves the file alone if it has this plan."""
    file, content = directory / FILE_NAME, (to_json(to_plain(manifest)) + "\n").encode()
    if not (file.is_file() and file.read_bytes() == content):
        write_atomically(file, content)
