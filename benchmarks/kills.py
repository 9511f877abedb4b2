"""Kills trials and studies at random moments, resumes them, and compares them with unbroken runs.

python benchmarks/kills.py [--kills=310] [--seed=0] [CASE...]

Each run is the real command in a process of its own. The processes are forked from one that has
imported JAX without starting it, and share a compilation cache, which saves most of their time.
"""

import argparse
import collections
import csv
import dataclasses
import itertools
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kill_cases import Case, write_cases

SHARE_AT_START_UP, SHARE_OF_SIGTERM = 0.1, 0.2
HUNG_AFTER_SECS = 600
VARYING_COLUMNS = {
    *("preemption_count", "train_time", "eval_time", "train_steps_per_sec"),
    *("overall_steps_per_sec", "time_to_target", "seconds_per_step", "trial_dir"),
    "speedup_by_time",
}
PRELOADED = [
    *("benchharness.studies.sweep", "benchharness.engines.trainer.engine"),
    *("benchharness.training.trainer", "benchharness.analysis.report.study_page"),
    *("matplotlib.backends.backend_pdf", "matplotlib.backends.backend_svg"),
    *("orbax.checkpoint", "sklearn.datasets"),
]
PROCESSES = multiprocessing.get_context("forkserver")


@dataclasses.dataclass(frozen=True, order=True)
class Moment:
    """`delay` seconds after the first line of progress at which `rows` rows are on the disk.

    So moments keep their place on a machine whose load changes. Without `rows`, from the start.
    """

    rows: int | None
    delay: float


@dataclasses.dataclass(frozen=True)
class Run:
    exit_code: int | None
    log: str
    stretches: list[Moment]
    """The start-up, then the time from each line of progress to the next."""


def _child(arguments: list[str], devices: int, output: Connection) -> None:
    import jax

    from benchharness.cli import app

    jax.config.update("jax_num_cpu_devices", devices)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(output.fileno(), 2)
    app.main(arguments)


def run(case: Case, folder: Path, moment: Moment | None = None, number: int = 0) -> Run:
    """Sends the signal `number` at `moment`, if the command lasts that long."""
    reader, writer = PROCESSES.Pipe(duplex=False)
    arguments = [*case.command, f"--experiment_dir={folder}"]
    if case.explains:
        arguments = ["explain", str(folder)]
        if not folder.exists():
            shutil.copytree(folder.with_name("study"), folder)
    process = PROCESSES.Process(target=_child, args=(arguments, case.devices, writer))
    process.start()
    writer.close()
    watchdog = threading.Timer(HUNG_AFTER_SECS, process.kill)
    watchdog.daemon = True
    watchdog.start()
    log, marks = "", [(None, time.perf_counter())]
    with reader, os.fdopen(reader.fileno(), errors="replace", closefd=False) as lines:
        while not (moment and _has_come(moment, marks[-1][0])) and (line := lines.readline()):
            log += line
            marks.append((count_rows(folder), time.perf_counter()))
        if moment:
            process.join(moment.delay)
            if process.is_alive():
                os.kill(process.pid, number)
        log += lines.read()
    process.join()
    watchdog.cancel()
    marks.append((None, time.perf_counter()))
    pairs = itertools.pairwise(marks)
    return Run(process.exitcode, log, [Moment(rows, end - at) for (rows, at), (_, end) in pairs])


def _has_come(moment: Moment, rows: int | None) -> bool:
    return moment.rows is None or (rows is not None and rows >= moment.rows)


def draw_moments(unbroken: Run, count: int, draw: random.Random) -> list[Moment]:
    """Evenly over the unbroken run's time, and in order. Some are then moved to the start-up."""
    start_up, *working = unbroken.stretches
    chosen = draw.choices(working, [stretch.delay for stretch in working], k=count)
    moments = sorted(Moment(stretch.rows, draw.uniform(0, stretch.delay)) for stretch in chosen)
    early = [Moment(None, draw.uniform(0, start_up.delay)) for _ in moments]
    return [
        e if draw.random() < SHARE_AT_START_UP else m for e, m in zip(early, moments, strict=True)
    ]


def count_rows(folder: Path) -> int:
    patterns = "*/measurements.csv", "trials/*/*/*/measurements.csv", "explain/**/*.csv"
    files = [file for pattern in patterns for file in folder.glob(pattern)]
    return sum(file.read_bytes().count(b"\n") - 1 for file in files)


def saved_steps(folder: Path) -> dict[Path, int]:
    """The newest checkpoint of each trial."""
    steps: dict[Path, int] = collections.defaultdict(lambda: -1)
    for path in folder.rglob("latest/ckpt_*"):
        steps[path.parent] = max(steps[path.parent], int(path.name.removeprefix("ckpt_")))
    return steps


def results(case: Case, folder: Path) -> dict[str, Any]:
    """Each plan, each table without its timings, how each trial ended, and its states' bytes."""
    from benchharness.storage.checkpoints import read_checkpoint

    found: dict[Path, Any] = {}
    for file in folder.rglob("*.csv"):
        with file.open(newline="") as lines:
            rows = list(csv.DictReader(lines))
        found[file] = [{k: v for k, v in row.items() if k not in VARYING_COLUMNS} for row in rows]
    unsaved_seeds = set()
    for file in folder.glob("study.json"):
        found[file] = plan = json.loads(file.read_text())
        if not case.saves_tuning:  # Such a trial has a checkpoint only if a signal stopped it.
            unsaved_seeds = {str(seed) for seeds in plan["tuning_seeds"] for seed in seeds}
    for file in folder.rglob("meta_data.json"):
        metadata = json.loads(file.read_text())
        found[file] = [metadata.get(key) for key in ("status", "stop_reason", "global_step")]
        if metadata["status"] == "done" and file.parent.name.split("-")[-1] not in unsaved_seeds:
            last = file.parent / "latest" / f"ckpt_{metadata['global_step']}"
            for path in (last, *file.parent.glob("checkpoints/ckpt_*")):
                arrays = read_checkpoint(path).arrays
                found[path] = {key: (a.dtype, a.shape, a.tobytes()) for key, a in arrays.items()}
    found |= dict.fromkeys([*folder.glob("report.html"), *folder.glob("plots/*.pdf")], "written")
    return {str(path.relative_to(folder)): value for path, value in found.items()}


def require(condition: Any, problem: str, folder: Path, log: str = "") -> None:
    if not condition:
        sys.exit(f"{log}\nFAILED: {problem}. The files are in {folder}.")


def check_exit(ended: Run, folder: Path, *codes: int) -> None:
    require(ended.exit_code in codes, f"it exited with {ended.exit_code}", folder, ended.log)
    complains = any(word in ended.log for word in ("Traceback", "warning:", "error:"))
    require(not complains, "it complained", folder, ended.log)


def check_same(case: Case, folder: Path, expected: dict[str, Any]) -> None:
    found = results(case, folder)
    differing = sorted(key for key in found | expected if found.get(key) != expected.get(key))
    require(not differing, f"these differ from the unbroken run's: {differing}", folder)


def kill(case: Case, folder: Path, moment: Moment, number: int) -> Iterator[str]:
    """Yields what is true of this kill."""
    rows, saved, began = count_rows(folder), saved_steps(folder), time.time()
    ended = run(case, folder, moment, number)
    check_exit(ended, folder, 0, -number, 128 + number)
    now = saved_steps(folder)
    lost = [latest for latest, step in saved.items() if now[latest] < step]
    require(not lost, f"a checkpoint is gone from {lost}", folder, ended.log)
    if ended.exit_code == 0:
        yield "too late"
        return
    yield from ("landed", signal.Signals(number).name)
    facts = {
        "at start-up": not ended.log,
        "with rows or a state on the disk": count_rows(folder) or now,
        "after this process had added some": count_rows(folder) > rows or now != saved,
        "inside a save": any(path.stat().st_mtime > began for path in folder.rglob(".staging")),
        "in a study's report": re.search(r"retest (\d+)/\1 |retest: 0 of", ended.log),
    }
    yield from (fact for fact, is_true in facts.items() if is_true)


def survive(case: Case, folder: Path, kills: int, seed: str) -> collections.Counter[str]:
    """A run that ends before all its kills have landed is followed by another, with the rest."""
    if case.explains:
        check_exit(run(dataclasses.replace(case, explains=False), folder / "study"), folder, 0)
    check_exit(run(case, folder / "unbroken"), folder, 0)
    expected = results(case, folder / "unbroken")
    timed = run(case, folder / "timed")  # With the cache filled, as for the runs below.
    check_same(case, folder / "timed", expected)
    counts, draw = collections.Counter(), random.Random(seed)
    while left := kills - counts["landed"]:
        broken, missed = folder / f"broken_{counts['runs ended bit-equal']}", counts["too late"]
        for moment in draw_moments(timed, left, draw):
            number = signal.SIGTERM if draw.random() < SHARE_OF_SIGTERM else signal.SIGKILL
            counts.update(kill(case, broken, moment, number))
            if counts["too late"] > missed:
                break
        else:
            check_exit(run(case, broken), broken, 0)
        check_same(case, broken, expected)
        litter = list(broken.rglob(".staging/*"))
        require(not litter, f"unfinished saves are left: {litter}", broken)
        counts["runs ended bit-equal"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=310)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("cases", nargs="*", help="Only those whose names contain one of these.")
    flags = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="benchharness-kills-"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "cache")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    PROCESSES.set_forkserver_preload(["__main__", *PRELOADED])
    cases = write_cases(folder)
    names = [name for name in cases if any(part in name for part in flags.cases or [""])]
    total: collections.Counter[str] = collections.Counter()
    for index, name in enumerate(names):
        began, share = time.perf_counter(), len(range(index, flags.kills, len(names)))
        counts = survive(cases[name], folder / name, share, f"{flags.seed} {name}")
        print(f"{name} ({time.perf_counter() - began:.0f} s): {dict(counts)}", flush=True)
        total += counts
    shutil.rmtree(folder)
    print("\n".join(f"{count:5}  {fact}" for fact, count in total.most_common()))


if __name__ == "__main__":
    main()
