"""Kills trials and studies at random moments, resumes them, and compares them with unbroken runs.

python benchmarks/kills.py [--kills=200] [--seed=0] [CASE...]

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

import numpy as np
from PIL import Image

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SHARE_AT_START_UP, SHARE_OF_SIGTERM = 0.1, 0.2
HUNG_AFTER_SECS = 600
VARYING_COLUMNS = {
    *("preemption_count", "train_time", "eval_time", "train_steps_per_sec"),
    *("overall_steps_per_sec", "time_to_target", "seconds_per_step", "trial_dir"),
}
PRELOADED = [
    *("benchharness.studies.sweep", "benchharness.studies.search.planning"),
    *("benchharness.training.trainer", "benchharness.analysis.report.study_page"),
    *("matplotlib.backends.backend_pdf", "matplotlib.backends.backend_svg"),
    *("orbax.checkpoint", "sklearn.datasets"),
]
PROCESSES = multiprocessing.get_context("forkserver")


def trial(optimizer: str, rate: float, steps: int, *flags: str, **hparams: Any) -> list[str]:
    schedule = {"schedule": "cosine_warmup", "base_lr": rate, "warmup_steps": "10%"}
    hparams = {"optimizer": optimizer, "lr_hparams": schedule, "batch_size": 16} | hparams
    return [
        *("train", f"--hparam_overrides={json.dumps(hparams)}", f"--num_train_steps={steps}"),
        *(f"--eval_frequency={steps // 20}", f"--checkpoint_steps=0,{steps // 3},{steps // 2}"),
        *("--eval_num_batches=4", "--checkpoint_frequency_secs=0", *flags),
    ]


def study(file: Path, optimizers: list[str], **workload: Any) -> list[str]:
    """The first rate diverges."""
    rates = [{"lr_hparams.base_lr": rate} for rate in (1e30, 0.03, 0.003)]
    workload |= {"num_train_steps": 90, "eval_frequency": 30, "checkpoint_frequency_secs": 0}
    workload["target"] = {"metric": "valid/ce_loss", "mode": "below"}
    algorithms = {
        name: {"hparam_overrides": {"optimizer": name}, "search_space": rates}
        for name in optimizers
    }
    content = {"num_trials": 3, "num_seeds": 2, "workloads": {"w": workload}}
    file.write_text(json.dumps(content | {"algorithms": algorithms}))
    return ["sweep", str(file)]


def write_cases(folder: Path) -> dict[str, list[str]]:
    """Each case's command. The data that they need goes to `folder`."""
    draw = np.random.default_rng(0)
    words = draw.choice(["step", "rate", "loss", "seed", "of", "the", "a"], 20_000)
    (folder / "words.txt").write_text(" ".join(words))
    for label, number in itertools.product(range(3), range(40)):
        (file := folder / "images" / f"class_{label}" / f"{number}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(draw.integers(0, 100 + 70 * label, (16, 20, 3), np.uint8)).save(file)

    text, images = f"--data_dir={folder / 'words.txt'}", f"--data_dir={folder / 'images'}"
    transformer = {"model": "transformer", "dataset": "text", "max_target_length": 16}
    transformer |= {"emb_dim": 8, "qkv_dim": 8, "mlp_dim": 8, "num_heads": 1, "num_layers": 1}
    cnn = {"model": "simple_cnn", "num_filters": [4], "kernel_sizes": [3]}
    stream = {"dataset": "image_folder", "image_size": 8, "use_mixup": True}
    fashion = [f"--data_dir={FASHION_MNIST}", "--dataset=fashion_mnist"] * FASHION_MNIST.is_dir()
    patience = ["--early_stopping_target_name=valid/ce_loss", "--early_stopping_mode=below"]
    patience += ["--early_stopping_patience=8"]
    blocks = {"hid_sizes": [16], "opt_hparams.block_size": 32}
    return {
        "adam-text": trial("adam", 0.01, 200, text, dropout_rate=0.1, **transformer),
        "nesterov-images": trial("nesterov", 0.01, 100, images, **stream, **cnn),
        f"muon-{'fashion' if fashion else 'digits'}": trial("muon", 0.01, 1000, *fashion),
        "shampoo-digits": trial("distributed_shampoo", 0.01, 600, **blocks),
        "soap-digits": trial("soap", 0.003, 1500, ema_decay=0.9, **blocks),
        "schedule_free-digits": trial("schedule_free_adamw", 0.02, 6000, *patience),
        # Saves by the clock fall between reports, at other steps in every run.
        "lion-digits": trial(
            "lion", 0.001, 20_000, "--checkpoint_frequency_secs=0.1", "--eval_frequency=4000"
        ),
        "momentum-digits": trial("momentum", 0.01, 600, total_accumulated_batch_size=32, **cnn),
        "study-adam-nesterov": study(folder / "first.json", ["adam", "nesterov"]),
        "study-muon-sgd": study(folder / "second.json", ["muon", "sgd"]),
    }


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


def _child(arguments: list[str], output: Connection) -> None:
    from benchharness.cli import app

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(output.fileno(), 2)
    app.main(arguments)


def run(command: list[str], folder: Path, moment: Moment | None = None, number: int = 0) -> Run:
    """Sends the signal `number` at `moment`, if the command lasts that long."""
    reader, writer = PROCESSES.Pipe(duplex=False)
    arguments = [*command, f"--experiment_dir={folder}"]
    process = PROCESSES.Process(target=_child, args=(arguments, writer))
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
    files = [*folder.glob("*/measurements.csv"), *folder.glob("trials/*/*/*/measurements.csv")]
    return sum(file.read_bytes().count(b"\n") - 1 for file in files)


def saved_steps(folder: Path) -> dict[Path, int]:
    """The newest checkpoint of each trial."""
    steps: dict[Path, int] = collections.defaultdict(lambda: -1)
    for path in folder.rglob("latest/ckpt_*"):
        steps[path.parent] = max(steps[path.parent], int(path.name.removeprefix("ckpt_")))
    return steps


def results(folder: Path) -> dict[str, Any]:
    """Every table without its timings, how each trial ended, and the bytes of its states."""
    from benchharness.storage.checkpoints import read_checkpoint

    found: dict[Path, Any] = {}
    for file in folder.rglob("*.csv"):
        with file.open(newline="") as lines:
            rows = list(csv.DictReader(lines))
        found[file] = [{k: v for k, v in row.items() if k not in VARYING_COLUMNS} for row in rows]
    for file in folder.rglob("meta_data.json"):
        metadata = json.loads(file.read_text())
        found[file] = [metadata[key] for key in ("status", "stop_reason", "global_step")]
        if metadata["status"] == "done":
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


def kill(command: list[str], folder: Path, moment: Moment, number: int) -> Iterator[str]:
    """Yields what is true of this kill."""
    rows, saved, began = count_rows(folder), saved_steps(folder), time.time()
    ended = run(command, folder, moment, number)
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
        "in a study's report": "retest 4/4" in ended.log or "retest: 0 of" in ended.log,
    }
    yield from (fact for fact, is_true in facts.items() if is_true)


def survive(command: list[str], folder: Path, kills: int, seed: str) -> collections.Counter[str]:
    """A run that ends before all its kills have landed is followed by another, with the rest."""
    check_exit(run(command, folder / "unbroken"), folder, 0)
    expected = results(folder / "unbroken")
    timed = run(command, folder / "timed")  # With the cache filled, as for the runs below.
    require(results(folder / "timed") == expected, "two unbroken runs differ", folder, timed.log)
    counts, draw = collections.Counter(), random.Random(seed)
    while left := kills - counts["landed"]:
        broken, missed = folder / f"broken_{counts['runs ended bit-equal']}", counts["too late"]
        for moment in draw_moments(timed, left, draw):
            number = signal.SIGTERM if draw.random() < SHARE_OF_SIGTERM else signal.SIGKILL
            counts.update(kill(command, broken, moment, number))
            if counts["too late"] > missed:
                break
        else:
            check_exit(run(command, broken), broken, 0)
        found = results(broken)
        differing = sorted(key for key in found | expected if found.get(key) != expected.get(key))
        require(not differing, f"these differ from the unbroken run's: {differing}", broken)
        litter = list(broken.rglob(".staging/*"))
        require(not litter, f"unfinished saves are left: {litter}", broken)
        counts["runs ended bit-equal"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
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
