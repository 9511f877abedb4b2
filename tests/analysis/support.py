"""Studies whose measurements are made up, so that the right answer is known."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd

from benchharness.analysis.statistics.verdicts import compare
from benchharness.plan import manifest as manifests
from benchharness.plan.dimension import Dimension
from benchharness.plan.manifest import (
    Manifest,
    Point,
    Search,
    Target,
    Variation,
    WorkloadPlan,
)
from benchharness.results.records import Record
from benchharness.results.study_results import load_results

RATE = "lr_hparams.base_lr"
FIRST_RETEST_SEED = 1000


def plan(
    algorithms=("a", "b"), *, trials=2, seeds=6, repeats=1, name="w", max_train_secs=None, **target
):
    """Rates are evenly spread in (0, 1). Seeds are 100 * repeat + i, plus 1000 to retest."""
    points = [
        Point(id=f"p{i}", hparams={RATE: (i + 1) / (trials + 1)}, **_LENGTH) for i in range(trials)
    ]
    space, drawn = {RATE: Dimension(min=0, max=1)}, (tuple(points),) * repeats
    workload = WorkloadPlan(
        name=name,
        folder=manifests.folder_name(name),
        target=Target(**{"metric": "valid/loss", "mode": "below"} | target),
        max_train_secs=max_train_secs,
        searches=tuple(
            Search(algorithm=a, folder=manifests.folder_name(a), space=space, repeats=drawn)
            for a in algorithms
        ),
    )

    def ranges(first, count):
        return tuple(tuple(first + 100 * r + i for i in range(count)) for r in range(repeats))

    return Manifest(
        name="made up",
        tuning_seeds=ranges(0, trials),
        retest_seeds=ranges(FIRST_RETEST_SEED, seeds),
        workloads=(workload,),
    )


_LENGTH = {"num_train_steps": 40, "examples_per_step": 8}


def with_points(manifest, points, space=None, only=None, **fields):
    """Every search, or that of `only`, tries the hparams in `points`. `fields` go to each point."""
    drawn = tuple(Point(id=f"p{i}", hparams=p, **_LENGTH | fields) for i, p in enumerate(points))
    changes = {"space": space or {}, "repeats": (drawn,) * len(manifest.tuning_seeds)}
    [workload] = manifest.workloads
    searches = tuple(
        dataclasses.replace(search, **changes) if only in (None, search.algorithm) else search
        for search in workload.searches
    )
    workloads = (dataclasses.replace(workload, searches=searches),)
    return dataclasses.replace(manifest, workloads=workloads)


def varied(manifest, key, values):
    """One workload for each value, in a folder such as `w8`."""
    workloads = tuple(
        dataclasses.replace(
            manifest.workloads[0],
            name=f"w{value}",
            folder=f"w{value}",
            variation=Variation(workload="w", key=key, value=value),
        )
        for value in values
    )
    return dataclasses.replace(manifest, workloads=workloads)


def trial(*valid, status="done", test=None, seconds=10.0, **metadata):
    """A report every 10 steps and `seconds`. The test loss is `test`, else as `valid`."""
    steps = range(1, len(valid) + 1)
    reports = {
        "global_step": [10 * step for step in steps],
        "train_time": [seconds * step for step in steps],
        "valid/loss": valid,
    }
    if test is not False:
        reports["test/loss"] = valid if test is None else [test] * len(valid)
    reason = "num_train_steps" if status == "done" else status
    about = {"status": status, "stop_reason": reason, "optimizer_state_bytes": 8, **metadata}
    return about, pd.DataFrame(reports)


def retests(**losses):
    """An outcome with these final losses for each algorithm, by seed or by repeat and seed."""

    def outcome(algorithm, point, seed):
        if seed < FIRST_RETEST_SEED:
            return trial(1)
        return trial(np.atleast_2d(losses[algorithm])[divmod(seed - FIRST_RETEST_SEED, 100)])

    return outcome


def results(manifest, outcome, directory=Path("nowhere")):
    """`outcome(algorithm, point, seed)` gives a `trial`."""
    names = {manifests.folder_name(name): name for name in manifest.algorithms}

    def read(path):
        point, seed = path.name.removeprefix("p").split("-")
        metadata, reports = outcome(names[path.parent.name], int(point), int(seed))
        return Record(path, metadata["status"], metadata, {"rng_seed": int(seed)}, reports)

    return load_results(directory, manifest, read)


def compared(manifest, outcome):
    return compare(results(manifest, outcome).workloads[0], manifest.candidates)


def write_study(directory, manifest, outcome):
    directory.mkdir(parents=True, exist_ok=True)
    manifests.write_manifest(directory, manifest)
    for run in results(manifest, outcome, directory).runs:
        write_trial(run.record.path, run.record.metadata, run.record.reports, run.record.hparams)


def write_trial(path, metadata, reports, hparams):
    path.mkdir(parents=True)
    (path / "meta_data.json").write_text(json.dumps(metadata | {"format_version": 1}))
    (path / "hparams.json").write_text(json.dumps(hparams))
    reports.to_csv(path / "measurements.csv", index=False)


def write_init2winit_trial(path, base_lr):
    """Sorted columns, no train_time, and step 200 twice, as after a preemption."""
    path.mkdir(parents=True)
    (path / "measurements.csv").write_text(
        "epoch,global_step,preemption_count,test/error_rate,valid/error_rate,valid/num_examples\n"
        f"0,100.0,0,0.5,0.4,100\n1,200.0,0,0.9,0.9,100\n1,200.0,1,0.3,{base_lr},100\n"
    )
    (path / "hparams.json").write_text(json.dumps({"lr_hparams": {"base_lr": base_lr}}))
    (path / "meta_data.json").write_text('{"worker_id": 1, "status": "done"}')
