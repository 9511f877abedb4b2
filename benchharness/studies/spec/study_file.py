"""Reads a study file, and checks what can be checked without loading a component."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from benchharness.analysis.statistics.inference import MIN_REPEATS
from benchharness.engines.protocol import Preferences
from benchharness.engines.table import ENGINES, engine_named
from benchharness.errors import InputError, suggestion
from benchharness.formats.documents import PathLike, load_document, shipped_folder
from benchharness.formats.locations import PathOrBucket, beside
from benchharness.hyperparameters.bounds import Count, Positive, PositiveInt
from benchharness.hyperparameters.values import convert
from benchharness.plan.entries import Algorithm, Workload
from benchharness.plan.fields import (
    ALL_WORKLOADS,
    Reference,
    at,
    check_count,
    noting_references,
    read_fields,
    read_names,
    refuse_repeated,
    relative_to,
)
from benchharness.plan.spaces import RATE, Space
from benchharness.registry.plugins import is_file, load_plugins
from benchharness.studies.spec import scaling
from benchharness.studies.spec.algorithms import STORED_KEYS, Entrants, usual_baseline, variant_name
from benchharness.studies.spec.entries import UNDER_A_WORKLOAD, UNDER_AN_ALGORITHM
from benchharness.studies.spec.workloads import Measure, engine_of, read_workloads

_FIRST_TRIALS, _MOST_TRIALS = 25, 72
"""Of a search whose length the user leaves open. Both are where a round ends."""
_MAX_TRIALS = 1_000_000
_MAX_ADAPTIVE_TRIALS = 1000
_MAX_LANES = 256
"""Each holds a lock open, and a process may often have only 1,024 open files."""
_KEPT = (
    *("seed", "num_studies", "num_seeds", "search", "prune", "pack", "keep_checkpoints"),
    *("sensitivity", "tuning_curve"),
)
_MIN_PRECISION = 0.005


@dataclasses.dataclass(frozen=True, kw_only=True)
class _File:
    description: str = ""
    seed: Count = 0
    num_trials: PositiveInt | None = None
    max_trials: PositiveInt | None = None
    num_studies: PositiveInt = 5
    num_seeds: PositiveInt = 3
    search: Literal["halton", "adaptive"] = "adaptive"
    selection: Literal["best", "model"] | None = None
    prune: bool = False
    precision: Positive | None = None
    sensitivity: Any = False
    tuning_curve: bool = False
    reuse: tuple[str, ...] | str = ()
    pack: Any = None
    keep_checkpoints: Literal["all", "selected"] = "all"
    candidate: str | None = None
    baseline: str | None = None
    plugins: tuple[str, ...] | str = ()
    initializers: tuple[Any, ...] = ()
    workloads: Any
    algorithms: Any


@dataclasses.dataclass(frozen=True)
class Study:
    path: Path
    seed: int
    num_trials: int
    max_trials: int | None
    """How far the searches may go on while they gain. None if they have just `num_trials`."""
    num_studies: int
    num_seeds: int
    plugins: tuple[str, ...]
    workloads: list[Workload]
    reserve: list[Workload]
    """The pilots and budgets that `baseline_budgets: auto` may add."""
    algorithms: list[Algorithm]
    candidates: tuple[str, ...]
    search: Literal["halton", "adaptive"]
    selection: Literal["best", "model"]
    prune: bool
    precision: float | None
    sensitivity: tuple[str, ...]
    tuning_curve: bool
    reuse: tuple[Path, ...]
    preferences: Preferences
    keeps_all_checkpoints: bool
    baseline: str | None
    settings: Mapping[str, Any]
    """The keys that a later version of the file may leave out, with their values here."""
    confirmations: int = 0
    redraws: int = 0
    """How many of the confirmations have drawn the searches anew."""
    document: Any = None
    is_file: bool = True
    references: Sequence[Reference] = ()


StudySource = PathLike | Mapping[str, Any]


def read_study(
    given: StudySource,
    stored: Mapping[str, Any] | None = None,
    measure: Measure | None = None,
    **overrides: Any,
) -> Study:
    """The paths in a mapping are relative to the working directory.

    Args:
        stored: The `settings` of an earlier version, which stand for the keys that it leaves out.
        measure: Asks a workload's engine. Without it, a budget in data gets a stand-in for its
            steps.
        **overrides: Keys at the top of the file, from flags.
    """
    if isinstance(given, Mapping):
        path, document = Path("study.yaml").absolute(), given
    else:
        path = _locate(convert(given, Path, "the study")).absolute()
        document = load_document(path)
    if overrides and isinstance(document, Mapping):
        document = {**document, **overrides}
    with noting_references() as references:
        study = _read(path, document, stored or {}, measure)
    is_file = not (isinstance(given, Mapping) or overrides)
    references = list(dict.fromkeys(references))
    return dataclasses.replace(study, document=document, is_file=is_file, references=references)


def _read(path: Path, document: Any, stored: Mapping[str, Any], measure: Measure | None) -> Study:
    base = path.parent
    with at(path.name):
        for key in (*scaling.KEYS, "ablations"):
            if isinstance(document, Mapping) and key in document:
                hint = UNDER_A_WORKLOAD if key in scaling.KEYS else UNDER_AN_ALGORITHM
                raise InputError(f"{key} is not a known key.{hint}")
        file = read_fields(_File, _over_stored(document, stored), "")
        workloads: list[Workload] = []
        reserve: list[Workload] = []
        named = _listed(file.plugins)
        sources = tuple(_plugin(source, base) for source in named)
        for name, entry in read_names(file.workloads, "workloads").items():
            if engine_of(entry) not in list(ENGINES):  # Otherwise plugins load where trials run.
                with at("plugins"):
                    load_plugins(sources)
            for workload in read_workloads(name, entry, base, measure):
                (reserve if workload.is_automatic else workloads).append(workload)
                check_count(len(workloads), ALL_WORKLOADS)
        entrants = Entrants.read(file.algorithms, file.initializers, stored, base)
        algorithms = entrants.algorithms
        algorithms += _references(workloads, algorithms)
        refuse_repeated([workload.name for workload in workloads], "workloads")
        variants = [variant_name(each.name, name) for each in algorithms for name in each.ablations]
        refuse_repeated([*(each.name for each in algorithms), *variants], "algorithms")
        num_trials, max_trials = _search_lengths(file, algorithms)
        most = max_trials or num_trials
        runs = file.num_studies * (most + file.num_seeds)
        if (count := runs * len(workloads) * (len(algorithms) + len(variants))) > _MAX_TRIALS:
            raise InputError(
                f"num_trials, num_seeds and num_studies make {count:,} trials, and the limit is "
                f"{_MAX_TRIALS:,}."
            )
        if file.search == "adaptive" and most > _MAX_ADAPTIVE_TRIALS:
            raise InputError(
                f"{'max' if max_trials else 'num'}_trials is {most:,}, and the limit of `search: "
                f"adaptive` is {_MAX_ADAPTIVE_TRIALS:,}. Use `search: halton` for more."
            )
        names = {*entrants.crossed, *(algorithm.name for algorithm in algorithms)}
        candidate, baseline = (
            getattr(file, key) if key in document or stored.get(key) in names else None
            for key in ("candidate", "baseline")
        )
        candidates = entrants.named(candidate, "candidate")
        baseline, pack = entrants.baseline(baseline), _read_pack(file.pack, workloads)
        sensitivity = _read_sensitivity(file.sensitivity)
        selection = _selection(file, workloads, is_written="selection" in document)
        if scaling.has_curve([each.cell for each in (*workloads, *reserve) if each.cell]):
            baseline = baseline or usual_baseline(algorithms)
            _check_precision(file)
        elif file.precision:
            raise InputError("precision is that of a speed-up, so it needs `baseline_budgets`.")
        elif baseline:
            warnings.warn(
                f"no workload gives {baseline} two or more `budgets`, so there is no speed-up over "
                "it.",
            )
    settings = {key: getattr(file, key) for key in _KEPT} | {
        "selection": selection,
        "precision": file.precision,
        "num_trials": num_trials,
        "max_trials": max_trials,
        "candidate": candidate,
        "baseline": baseline,
        **entrants.settings,
    }
    of_workloads = (_plugin(source, base) for each in workloads for source in each.plugins)
    plugins = tuple(dict.fromkeys([*sources, *of_workloads]))
    return Study(
        path=path,
        seed=file.seed,
        num_trials=num_trials,
        max_trials=max_trials,
        num_studies=file.num_studies,
        num_seeds=file.num_seeds,
        plugins=plugins,
        workloads=workloads,
        reserve=reserve,
        algorithms=algorithms,
        candidates=candidates,
        search=file.search,
        selection=selection,
        prune=file.prune,
        precision=file.precision,
        sensitivity=sensitivity,
        tuning_curve=file.tuning_curve,
        reuse=tuple(beside(base, convert(f, PathOrBucket, "reuse")) for f in _listed(file.reuse)),
        preferences=Preferences(pack=pack),
        keeps_all_checkpoints=file.keep_checkpoints == "all",
        baseline=baseline,
        settings=settings,
    )


def _references(workloads: list[Workload], algorithms: list[Algorithm]) -> list[Algorithm]:
    """Those that every workload's engine asks for."""
    first, *others = (engine_named(w.engine).references(w, algorithms) for w in workloads)
    return [algorithm for algorithm in first if all(algorithm in each for each in others)]


def _over_stored(document: Any, stored: Mapping[str, Any]) -> Any:
    if not isinstance(document, Mapping):
        return document
    kept = {key: value for key, value in stored.items() if key not in STORED_KEYS.values()}
    if "num_trials" in document:  # Alone, it fixes the searches' length.
        kept.pop("max_trials", None)
    return kept | dict(document)


def _listed(value: tuple[str, ...] | str) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def _selection(
    file: _File, workloads: list[Workload], is_written: bool
) -> Literal["best", "model"]:
    has_model = file.search == "adaptive" and all(w.target.objective == "final" for w in workloads)
    if file.selection == "model" and is_written and not has_model:
        raise InputError("`selection: model` needs `search: adaptive` and the objective `final`.")
    return (file.selection or "model") if has_model else "best"


def _read_sensitivity(given: Any) -> tuple[str, ...]:
    if isinstance(given, bool):
        return (RATE,) * given
    with at("sensitivity must be true, or a list of hparams"):
        keys = _listed(convert(given, tuple[str, ...] | str, "it"))
    refuse_repeated(keys, "sensitivity")
    return keys


def _check_precision(file: _File) -> None:
    if file.precision and not _MIN_PRECISION <= file.precision <= 1:
        raise InputError(
            f"precision is a share of the speed-up, from {_MIN_PRECISION} to 1: 0.1 means 10%."
        )
    if file.precision and file.num_studies < MIN_REPEATS:
        raise InputError(f"precision needs num_studies of {MIN_REPEATS} or more, to begin with.")


def _search_lengths(file: _File, algorithms: list[Algorithm]) -> tuple[int, int | None]:
    """The trials that every search gets, and those up to which it may go on."""
    if file.num_trials and not file.max_trials:
        return file.num_trials, None
    listed = (len(each.space.listed) for each in algorithms if isinstance(each.space, Space))
    first = file.num_trials or min(max([_FIRST_TRIALS, *listed]), file.max_trials or _MAX_TRIALS)
    most = file.max_trials or max(_MOST_TRIALS, first)
    if most < first:
        raise InputError(f"max_trials ({most}) must be at least num_trials ({first}).")
    return first, most


def _read_pack(pack: Any, workloads: list[Workload]) -> int | Literal["auto"]:
    if pack is None or pack is False or pack == "off":
        return 1
    if pack != "auto":
        with at("pack must be `auto`, or how many trials run together"):
            pack = convert(pack, PositiveInt, "it")
        if pack > _MAX_LANES:
            raise InputError(f"pack is {pack:,}, and the limit is {_MAX_LANES}.")
    timed = [workload.key for workload in workloads if workload.target.objective == "time"]
    if timed and pack != 1:
        raise InputError(
            f"{timed[0]} has the objective `time`, but a trial in a pack has no time of its own. "
            "Remove pack, or use the objective `steps`."
        )
    return pack


def _locate(path: Path) -> Path:
    shipped = {file.stem: file for file in sorted(shipped_folder("experiments").glob("*.yaml"))}
    if path.is_file() or str(path) in shipped:
        return path if path.is_file() else shipped[str(path)]
    raise InputError(
        f"{path} is neither a file nor one of the shipped studies ({', '.join(shipped)})."
        f"{suggestion(path.stem, shipped)}"
    )


def _plugin(source: str, base: Path) -> str:
    return str(relative_to(base, source, "plugins")) if is_file(source) else source
