"""Reads a study file, and checks what can be checked without loading a component."""

import collections
import dataclasses
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from benchharness.analysis.results.manifest import Cell, Target, Variation
from benchharness.errors import InputError, suggestion
from benchharness.formats.documents import PathLike, load_document, shipped_folder
from benchharness.hyperparameters.bounds import Count, PositiveInt
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.hyperparameters.values import convert
from benchharness.registry.plugins import is_file
from benchharness.registry.signature import read_schema
from benchharness.storage.files import to_json
from benchharness.studies.spec import scaling
from benchharness.studies.spec.fields import (
    Reference,
    at,
    noting_references,
    read_fields,
    read_layer,
    read_names,
    relative_to,
)
from benchharness.studies.spec.spaces import Preset, Space, read_space
from benchharness.training.options import RunOptions, read_options

_NAMES = ("model", "dataset", "initializer", "loss", "metrics")
_ONE_TRIAL_ONLY = ("coordinator_address", "num_processes", "process_id", "distributed")
_OPTIONS = [key for key in read_schema(RunOptions) if key not in _ONE_TRIAL_ONLY]
_KEYWORDS = (*_NAMES, "hparam_file", *_OPTIONS)
_MAX_TRIALS = 1_000_000
_MAX_ADAPTIVE_TRIALS = 1000
_MAX_ENTRIES = 1000
_UNDER_A_WORKLOAD = " It goes under a workload."
_MAX_LANES = 256
"""Each holds a lock open, and a process may often have only 1,024 open files."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _File:
    description: str = ""
    seed: Count = 0
    num_trials: PositiveInt = 16
    num_studies: PositiveInt = 1
    num_seeds: PositiveInt = 10
    search: Literal["halton", "adaptive"] = "halton"
    prune: bool = False
    pack: Any = None
    keep_checkpoints: Literal["all", "selected"] = "all"
    candidate: str | None = None
    baseline: str | None = None
    plugins: tuple[str, ...] | str = ()
    initializers: tuple[Any, ...] = ()
    workloads: Any
    algorithms: Any


@dataclasses.dataclass(frozen=True)
class StudyWorkload:
    name: str
    key: str
    """Where the file defines it."""
    hparam_file: Path | None
    hparams: dict[str, Any]
    options: RunOptions
    target: Target
    variation: Variation | None
    cell: Cell | None = None


@dataclasses.dataclass(frozen=True)
class Algorithm:
    name: str
    key: str
    hparams: dict[str, Any]
    space: Space | Preset


@dataclasses.dataclass(frozen=True)
class Study:
    path: Path
    seed: int
    num_trials: int
    num_studies: int
    num_seeds: int
    plugins: tuple[str, ...]
    workloads: list[StudyWorkload]
    algorithms: list[Algorithm]
    candidates: tuple[str, ...]
    search: Literal["halton", "adaptive"]
    prune: bool
    pack: int | Literal["auto"]
    keeps_all_checkpoints: bool
    baseline: str | None
    document: Any = None
    is_file: bool = True
    references: Sequence[Reference] = ()


StudySource = PathLike | Mapping[str, Any]


def read_study(given: StudySource) -> Study:
    """The paths in a mapping are relative to the working directory."""
    if isinstance(given, Mapping):
        path, document = Path("study.yaml").absolute(), given
    else:
        path = _locate(convert(given, Path, "the study")).absolute()
        document = load_document(path)
    with noting_references() as references:
        study = _read(path, document)
    is_file, references = not isinstance(given, Mapping), list(dict.fromkeys(references))
    return dataclasses.replace(study, document=document, is_file=is_file, references=references)


def _read(path: Path, document: Any) -> Study:
    base = path.parent
    with at(path.name):
        for key in scaling.KEYS:
            if isinstance(document, Mapping) and key in document:
                raise InputError(f"{key} is not a known key.{_UNDER_A_WORKLOAD}")
        file = read_fields(_File, document, "")
        workloads: list[StudyWorkload] = []
        for name, entry in read_names(file.workloads, "workloads").items():
            for workload in _read_workloads(name, entry, base):
                workloads.append(workload)
                _limit(
                    len(workloads), "workloads, counting each value under vary, scale and budget"
                )
        entries = read_names(file.algorithms, "algorithms")
        _limit(
            len(entries) * max(len(file.initializers), 1),
            "algorithms, counting each with each initializer",
        )
        initializers = _read_initializers(file.initializers, base)
        crossed = {
            name: list(_read_algorithms(name, entry, initializers, base))
            for name, entry in entries.items()
        }
        algorithms = [algorithm for group in crossed.values() for algorithm in group]
        _refuse_repeated([workload.name for workload in workloads], "workloads")
        _refuse_repeated([algorithm.name for algorithm in algorithms], "algorithms")
        runs = file.num_studies * (file.num_trials + file.num_seeds)
        if (count := runs * len(workloads) * len(algorithms)) > _MAX_TRIALS:
            raise InputError(
                f"num_trials, num_seeds and num_studies make {count:,} trials, and the limit is "
                f"{_MAX_TRIALS:,}."
            )
        if file.search == "adaptive" and file.num_trials > _MAX_ADAPTIVE_TRIALS:
            raise InputError(
                f"num_trials is {file.num_trials:,}, and the limit of `search: adaptive` is "
                f"{_MAX_ADAPTIVE_TRIALS:,}."
            )
        candidates = _algorithms_named(file.candidate, crossed, "candidate")
        baseline, pack = _baseline(file.baseline, crossed), _read_pack(file.pack, workloads)
        scaling.check_baseline(baseline, [each.cell for each in workloads if each.cell])
    named = [file.plugins] if isinstance(file.plugins, str) else file.plugins
    sources = [*named, *(source for workload in workloads for source in workload.options.plugin)]
    plugins = tuple(dict.fromkeys(_plugin(str(source), base) for source in sources))
    return Study(
        path=path,
        seed=file.seed,
        num_trials=file.num_trials,
        num_studies=file.num_studies,
        num_seeds=file.num_seeds,
        plugins=plugins,
        workloads=workloads,
        algorithms=algorithms,
        candidates=candidates,
        search=file.search,
        prune=file.prune,
        pack=pack,
        keeps_all_checkpoints=file.keep_checkpoints == "all",
        baseline=baseline,
    )


def _read_pack(pack: Any, workloads: list[StudyWorkload]) -> int | Literal["auto"]:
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


def _limit(count: int, what: str) -> None:
    if count > _MAX_ENTRIES:
        raise InputError(f"a study may have up to {_MAX_ENTRIES:,} {what}.")


def _baseline(name: str | None, crossed: dict[str, list[Algorithm]]) -> str | None:
    names = _algorithms_named(name, crossed, "baseline")
    if len(names) > 1:
        raise InputError(f"baseline {name} has several initializers. Name one, as in {names[0]}.")
    return names[0] if names else None


def _algorithms_named(
    name: str | None, crossed: dict[str, list[Algorithm]], key: str
) -> tuple[str, ...]:
    """`name` is an algorithm, meaning its pairing with every initializer, or one pairing."""
    if name is None:
        return ()
    choices = crossed | {each.name: [each] for group in crossed.values() for each in group}
    for choice, algorithms in choices.items():
        if unicodedata.normalize("NFC", choice) == unicodedata.normalize("NFC", name):
            return tuple(algorithm.name for algorithm in algorithms)
    raise InputError(f"{key} {name} is not one of the algorithms.{suggestion(name, choices)}")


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


def _refuse_repeated(names: list[str], key: str) -> None:
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise InputError(f"{key} has {repeated[0]} twice.")


def _settings(entry: Any, known: tuple[str, ...], key: str) -> dict[str, Any]:
    """Refuses unknown keys, and drops null values so that the defaults apply."""
    settings = convert({} if entry is None else entry, dict, key)
    for name in settings:
        if name not in known:
            # Do not suggest `initializer` for `optimizer`, or `eval_batch_size` for `batch_size`.
            is_hparam = name == "optimizer" or name in TrainingHparams.__dataclass_fields__
            hint = "" if is_hparam else suggestion(name, known)
            if name in ("search", "prune", "num_trials", "baseline"):
                hint = " It goes at the top of the file, since it is the same for all algorithms."
            elif name in scaling.KEYS:
                hint = _UNDER_A_WORKLOAD
            hint = hint or " Hparams go under hparam_overrides."
            raise InputError(f"{key}.{name} is not a known key.{hint}")
    return {name: value for name, value in settings.items() if value is not None}


def _read_workloads(name: str, entry: Any, base: Path) -> Iterator[StudyWorkload]:
    key = f"workloads.{name}"
    known = (*_KEYWORDS, "hparam_overrides", "target", "vary", *scaling.KEYS)
    settings = _settings(entry, known, key)
    target = _read_target(settings.get("target"), f"{key}.target")
    if "vary" not in settings:
        yield from _cells(name, key, settings, target, None, base)
        return
    vary = convert(settings["vary"], Mapping[str, tuple[Any, ...]], f"{key}.vary")
    if len(vary) != 1 or not all(vary.values()):
        raise InputError(f"{key}.vary must have one key, with a list of one or more values.")
    [(varied, values)] = vary.items()
    for value in values:
        variation = Variation(workload=name, key=varied, value=value)
        label = f"{name} ({varied}={_as_text(value)})"
        changed = settings | {varied: value} if varied in _KEYWORDS else settings
        yield from _cells(label, key, changed, target, variation, base)


def _cells(
    name: str,
    key: str,
    settings: dict[str, Any],
    target: Target,
    variation: Variation | None,
    base: Path,
) -> Iterator[StudyWorkload]:
    """The workload at each of its scales and budgets, or else as it is."""
    if not (cells := scaling.read_cells(name, key, settings, target, base)):
        yield _workload(name, key, settings, target, variation, base)
    for cell in cells:
        place, varied = f"{key}.scales.{cell.scale}" if cell.scale else key, None
        if variation:
            if variation.key in cell.hparams:
                raise InputError(f"{place} sets {variation.key}, which is under vary.")
            family = dataclasses.replace(cell, workload=variation.workload).name
            varied = dataclasses.replace(variation, workload=family)
        length = {"num_train_steps": cell.budget} if cell.budget else {}
        workload = _workload(cell.name, key, settings | length, target, varied, base)
        hparams = workload.hparams | dict(cell.hparams)
        yield dataclasses.replace(workload, key=place, hparams=hparams, cell=cell)


def _workload(
    name: str,
    key: str,
    settings: dict[str, Any],
    target: Target,
    variation: Variation | None,
    base: Path,
) -> StudyWorkload:
    hparams = read_layer(settings.get("hparam_overrides", {}), f"{key}.hparam_overrides", base)
    hparams |= {
        kind: convert(settings[kind], str, f"{key}.{kind}") for kind in _NAMES if kind in settings
    }
    if variation and variation.key not in _KEYWORDS:
        hparams |= read_layer({variation.key: variation.value}, f"{key}.vary", base)
    keywords = {option: settings[option] for option in _OPTIONS if option in settings}
    for option in keywords.keys() & {"data_dir", "external_checkpoint_path"}:
        keywords[option] = relative_to(base, keywords[option], f"{key}.{option}")
    recipe = settings.get("hparam_file")
    if recipe is not None:
        file = relative_to(base, recipe, f"{key}.hparam_file")
        recipe = file if file.suffix or file.is_file() else Path(recipe)
    with at(key):
        options = read_options(keywords)
        if (options.early_stopping_target_name or "").startswith("test/"):
            raise InputError("early_stopping_target_name must not be of test/, which judges.")
    return StudyWorkload(name, key, recipe, hparams, options, target, variation)


def _read_target(entry: Any, key: str) -> Target:
    if entry is None:
        raise InputError(
            f"{key} is missing. Write, say, {{metric: valid/error_rate, mode: below}}."
        )
    target = read_fields(Target, entry, key)
    if target.metric.startswith("test/"):
        raise InputError(
            f"{key}.metric is {target.metric}, but selection must not see the test split. Use "
            f"valid/{target.metric.removeprefix('test/')}: the verdict then uses {target.metric}."
        )
    if target.sign < 0 and target.metric.endswith(("error_rate", "loss", "train_cost")):
        raise InputError(
            f"{key}.mode is {target.mode}, so the highest {target.metric} would win. Use below."
        )
    if target.value is None and target.objective != "final":
        raise InputError(f"{key}.value is missing, and the objective {target.objective} needs it.")
    return target


def _read_initializers(entries: tuple[Any, ...], base: Path) -> dict[str, dict[str, Any]]:
    """Each initializer's hparams by label: its name, plus its hparams if the name is repeated."""
    layers = []
    for number, entry in enumerate(entries):
        key = f"initializers[{number}]"
        entry = {"name": entry} if isinstance(entry, str) else entry
        settings = _settings(entry, ("name", "hparam_overrides"), key)
        hparams = read_layer(settings.get("hparam_overrides", {}), f"{key}.hparam_overrides", base)
        layers.append((convert(settings.get("name"), str, f"{key}.name"), hparams))
    names, labels = [name for name, _ in layers], []
    for name, hparams in layers:
        details = ", ".join(f"{key}={_as_text(value)}" for key, value in sorted(hparams.items()))
        labels.append(f"{name} ({details})" if details and names.count(name) > 1 else name)
    _refuse_repeated(labels, "initializers")
    return {
        label: hparams | {"initializer": name}
        for label, (name, hparams) in zip(labels, layers, strict=True)
    }


def _read_algorithms(
    name: str, entry: Any, initializers: dict[str, dict[str, Any]], base: Path
) -> Iterator[Algorithm]:
    key = f"algorithms.{name}"
    settings = _settings(entry, ("initializer", "hparam_overrides", "search_space"), key)
    hparams = read_layer(settings.get("hparam_overrides", {}), f"{key}.hparam_overrides", base)
    if "initializer" in settings:
        hparams["initializer"] = convert(settings["initializer"], str, f"{key}.initializer")
    space = read_space(settings.get("search_space", {}), f"{key}.search_space", base)
    if not initializers:
        yield Algorithm(name, key, hparams, space)
    elif hparams.get("initializer", "noop") != "noop":
        raise InputError(f"{key}.initializer and initializers both choose one. Remove either.")
    for number, (label, layer) in enumerate(initializers.items()):
        both = f"{key} with initializers[{number}]"
        yield Algorithm(f"{name} + {label}", both, hparams | layer, space)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else to_json(value, indent=None)
