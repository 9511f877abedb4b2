"""From optimizers to their speed-ups over a tuned baseline."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from benchharness.analysis.report.writing import REPORT_FILE
from benchharness.comparing import directory as directories
from benchharness.comparing import of_a_command, text
from benchharness.comparing.design import Derived, Design
from benchharness.errors import InputError, suggestion
from benchharness.formats.documents import PathLike
from benchharness.formats.locations import PathOrBucket
from benchharness.hyperparameters.values import convert
from benchharness.plan.fields import read_fields
from benchharness.registry.signature import read_schema
from benchharness.storage.files import check_writable
from benchharness.storage.lock import writer_lock
from benchharness.studies.cost import table as cost_table
from benchharness.studies.cost.estimate import cost_of
from benchharness.studies.directory import study_directory
from benchharness.studies.options import SweepOptions, read_options
from benchharness.studies.progress import StudyMonitor
from benchharness.studies.sweep import Outcome, checked_course, run_course


@dataclasses.dataclass(frozen=True)
class Comparison:
    table: pd.DataFrame | None
    """The candidates' speed-ups; or in a dry run, the cost. None for a shard or a phase."""
    outcome: Outcome | None = None


def compare(
    *candidates: PathLike,
    experiment_dir: PathLike | None = None,
    dry_run: bool = False,
    **options: Any,
) -> pd.DataFrame | None:
    """Tunes optimizers and a baseline alike, and returns their rows of `speedups.csv`.

    The same call resumes it. A trial that crashes gives a warning.

    Args:
        *candidates: Optimizers' names, or `.py` files. `FILE:NAME` picks one of several in a file.
        experiment_dir: The study's own directory. By default, a folder in `runs/`.
        dry_run: Train nothing but a few timed steps, and return a table of the cost.
        **options: The flags of `benchharness compare`. `tune` may also map keys to `(low, high)`.
            `command`, a string or a list, is what follows `--` there.

    Raises:
        InputError: Before any trial runs.

    Example:
        >>> import benchharness as bh
        >>> cost = bh.compare("sgd", dataset="digits", num_train_steps=10, dry_run=True)
        >>> list(cost["stage"])
        ['tuning', 'pilot', 'retest', 'in all']
    """
    found = run_comparison(
        [
            str(each) if isinstance(each, Path) else convert(each, str, "a candidate")
            for each in candidates
        ],
        None if experiment_dir is None else convert(experiment_dir, PathOrBucket, "experiment_dir"),
        convert(dry_run, bool, "dry_run"),
        {key: value for key, value in options.items() if value is not None},
        StudyMonitor(),
    )
    if found.outcome and found.outcome.crashed:
        warnings.warn(found.outcome.crash_message, stacklevel=2)
    return found.table


def run_comparison(
    candidates: Sequence[str],
    directory: Path | None,
    dry_run: bool,
    keywords: Mapping[str, Any],
    monitor: StudyMonitor,
    show: Callable[[str], None] | None = None,
) -> Comparison:
    """`show` gets the plan and its cost before any trial runs, and then the verdicts."""
    if not candidates:
        raise InputError("name a candidate: an optimizer, or a file that has one.")
    with _derived(candidates, keywords) as (derived, options), contextlib.ExitStack() as stack:
        directory = directory or directories.default_directory(derived)
        directory = stack.enter_context(study_directory(directory, options, dry_run=dry_run))
        check_writable(directory)
        directories.check_is_unedited(directory)
        # A command may read files and packages that its trials' identity does not cover.
        if not keywords.keys() & {"reuse", "command"} and directory.resolve().parent.is_dir():
            options = dataclasses.replace(options, reuse=(directory.resolve().parent,))
        with checked_course(derived.document, directory, options, monitor) as course:
            plan = course.plan()
            if show:
                models = [derived.tensors] if derived.tensors else course.tensors()
                show("\n".join([*map(text.roles, models), *text.hparams(plan.manifest)]))
            if dry_run or not options.shard:  # It also shows a candidate that cannot run.
                cost = cost_of(plan, course.library, course.executor)
                if show:
                    show(cost_table.as_text(cost))
                if dry_run:
                    return Comparison(cost_table.as_frame(cost))
            with writer_lock(directory, shared=bool(options.shard)):
                directories.write_study_file(directory, derived)
            outcome = run_course(course, directory, options, monitor)
    if not outcome.report:
        return Comparison(None, outcome)
    speedups = outcome.report.tables["speedups"]
    speedups = speedups[speedups["algorithm"].isin(derived.candidates)].reset_index(drop=True)
    if show:
        lines = [f"Warning: {warning}" for warning in outcome.report.page.warnings]
        lines += [f"{name}: {found}" for name, found in outcome.report.page.findings.items()]
        lines += [str(directory / REPORT_FILE)]
        lines += text.gain_from_tuning(
            outcome.report.tables["summary"], derived.document["baseline"]
        )
        show("\n".join([*lines, *text.verdicts(speedups, derived.document["baseline"])]))
    return Comparison(speedups, outcome)


@contextlib.contextmanager
def _derived(
    candidates: Sequence[str], keywords: Mapping[str, Any]
) -> Iterator[tuple[Derived, SweepOptions]]:
    if "command" in keywords:
        design, options, workload = _sorted(keywords, of_a_command.WORKLOAD_KEYS)
        yield of_a_command.derive(candidates, design, workload), options
        return
    # These import JAX.
    from benchharness.comparing import deriving
    from benchharness.training.workload.dataset_loading import reusing_datasets

    design, options, workload = _sorted(keywords, deriving.WORKLOAD_KEYS)
    with reusing_datasets():
        yield deriving.derive(candidates, design, workload), options


def _sorted(
    keywords: Mapping[str, Any], of_the_workload: Sequence[str]
) -> tuple[Design, SweepOptions, dict[str, Any]]:
    """Each keyword goes to the first of these that takes it."""
    left, parts = dict(keywords), []
    kinds = read_schema(Design), read_schema(SweepOptions), of_the_workload
    for keys in kinds:
        parts.append({key: left.pop(key) for key in keys if key in left})
    for key in left:
        known = [name for keys in kinds for name in keys]
        kind = " with a command" if "command" in keywords else ""
        kind = " without a command" if not kind and key in of_a_command.WORKLOAD_KEYS else kind
        raise InputError(f"{key} is not an option of compare{kind}.{suggestion(key, known)}")
    return read_fields(Design, parts[0], ""), read_options(parts[1]), parts[2]
