"""What a speed-up costs, and how often its interval is right, on real trials.

    python benchmarks/compare.py TEXT RESULTS_DIR PART... [--seeds=5] [--release=CHECKOUT]

TEXT is Tiny Shakespeare. The parts are `compare`, `known` (comparisons whose answer is exact),
`exhaustive`, and `ladder`, which needs a checkout of a7ac7bf. It resumes from RESULTS_DIR, and then
prints the tables of docs/results/compare.md. The measure is steps x (log width of the interval)^2.
"""

import argparse
import contextlib
import io
import itertools
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

from benchharness.analysis.report.plots import charts
from benchharness.analysis.statistics.scaling.speedup import Baseline, Losses
from benchharness.cli import app

CASES = Path(__file__).parent.absolute() / "compare_cases"
RIVALS = ("muon", "soap")
BUDGETS = {"classifier": 30, "language": 80}
AROUND = {"classifier": [1.5, 2.2], "language": [0.75, 1.35]}
"""The exhaustive study's budgets for the baseline, as multiples of its rivals'."""
SMALL_LLAMA = {"width": 32, "num_layers": 1, "head_dim": 16, "mlp_dim": 64}


def workloads(text: Path, folder: Path) -> dict[str, dict]:
    """The language model predicts the text's 65 characters."""
    tokens = np.unique(np.fromfile(text, np.uint8), return_inverse=True)[1].astype(np.uint16)
    (data := folder / "characters").mkdir(parents=True, exist_ok=True)
    parts = np.split(tokens, [len(tokens) * 18 // 20, len(tokens) * 19 // 20])
    for name, part in zip(("train", "val", "test"), parts, strict=True):
        if not (data / f"{name}.bin").exists():
            part.tofile(data / f"{name}.bin")
    return {
        "classifier": {
            "dataset": "digits",
            "hparam_overrides": {"hid_sizes": [64, 64], "batch_size": 16},
            "eval_batch_size": 300,
        },
        "language": {
            "model": "llama",
            "dataset": "text",
            "data_dir": str(data),
            "hparam_overrides": SMALL_LLAMA | {"max_target_length": 16, "batch_size": 8},
            "eval_batch_size": 512,
            "eval_num_batches": 1,
        },
    }


def run(folder: Path, arguments: list[str], checkout: Path | None = None) -> None:
    """In a process of its own, whose CPU time it records; or here, if that is of no interest."""
    if (record := folder / "benchmark.json").exists():
        return
    if not (IS_TIMED or checkout):
        no_plots = mock.patch.object(charts, "render", lambda draw: {"pdf": b"", "svg": b""})
        with no_plots, contextlib.redirect_stdout(io.StringIO()) as printed:
            assert not app.run([*arguments, f"--experiment_dir={folder}"])
        record.write_text(
            json.dumps({"cpu": math.nan, "wall": math.nan, "printed": printed.getvalue()})
        )
        return
    before, line = os.times(), [sys.executable, "-m", "benchharness", *arguments]
    done = subprocess.run(
        [*line, f"--experiment_dir={folder}"], capture_output=True, text=True, cwd=checkout
    )
    assert not done.returncode, done.stderr[-3000:]
    after = os.times()
    seconds = {"cpu": sum(after[2:4]) - sum(before[2:4]), "wall": after[4] - before[4]}
    record.write_text(json.dumps(seconds | {"printed": done.stdout}))


def compare(folder: Path, workload: dict, steps: int, seed: int, *arguments: str) -> None:
    """The comparisons of one seed lie side by side, and so share the baseline's trials."""
    flags = [f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in workload.items()]
    run(folder, ["compare", *arguments, *flags, f"--num_train_steps={steps}", f"--seed={seed}"])


def sweep(folder: Path, workload: dict, steps: int, ladder: list, keys: dict, checkout=None):
    own = {"eval_frequency": 16 * steps, "eval_train_num_batches": 0, "budgets": [steps]}
    own |= {"baseline_budgets": [round(factor * steps) for factor in ladder]}
    own |= {"target": {"metric": "valid/ce_loss", "mode": "below"}}
    algorithms = {
        name: {"hparam_overrides": {"optimizer": optimizer}, "search_space": "auto"}
        for name, optimizer in {"adamw": "adam", **{name: name for name in RIVALS}}.items()
    }
    keys |= {"baseline": "adamw", "search": "adaptive", "pack": "auto"}
    keys |= {"keep_checkpoints": "selected", "algorithms": algorithms}
    folder.parent.mkdir(parents=True, exist_ok=True)
    (file := folder.with_suffix(".json")).write_text(
        json.dumps(keys | {"workloads": {"w": workload | own}})
    )
    run(folder, ["sweep", str(file)], checkout)


def measure(options: argparse.Namespace) -> None:
    every = workloads(options.text, options.results)
    seeds = range(options.first_seed, options.seeds)
    for part, seed, name in itertools.product(options.parts, seeds, options.only):
        folder, about = options.results / name / f"seed-{seed}", (every[name], BUDGETS[name])
        if part == "compare":
            for rival in options.rivals:
                compare(folder / rival, *about, seed, rival)
        elif part == "known":
            compare(folder / "lookalike", *about, seed, str(CASES / "lookalike.py"))
            baseline = f"--baseline={CASES / 'wasteful.py'}"
            compare(folder / "wasteful", *about, seed, "adamw", baseline)
        elif part == "ladder":
            keys = {"seed": seed, "num_trials": 12, "num_studies": 9, "num_seeds": 3}
            sweep(folder.with_name(f"ladder-{seed}"), *about, [2, 4], keys, options.release)
        elif seed == seeds[0]:  # Every search starts afresh, on seeds of its own.
            keys = {"seed": 1000, "num_trials": 72, "num_studies": 8, "num_seeds": 8}
            sweep(folder.with_name("exhaustive"), *about, AROUND[name], keys)


def comparisons(results: Path) -> pd.DataFrame:
    """A row for each candidate of each finished study. Reused trials count like any other."""
    rows = []
    for file in sorted(results.rglob("benchmark.json")):
        parts, record = file.parent.relative_to(results).parts, json.loads(file.read_text())
        design, _, seed = parts[1].partition("-")
        trials = pd.read_csv(file.with_name("trials.csv"))
        speedups = pd.read_csv(file.with_name("speedups.csv"))
        baseline = json.loads(file.with_name("study.json").read_text())["baseline"]
        for row in speedups[speedups.algorithm != baseline].itertuples():
            own = trials[trials.algorithm.isin([baseline, row.algorithm])]
            about = {"workload": parts[0], "rival": parts[2] if parts[2:] else row.algorithm}
            about |= {"design": design.replace("seed", "compare"), "seed": seed}
            ends = {"speedup": row.speedup, "low": row.ci_low, "high": row.ci_high}
            rows.append(about | ends | {"steps": own.global_step.sum()} | _costs(record, own))
            if design == "ladder":
                rows += [about | found for found in _with_hindsight(own, baseline)]
    table = pd.DataFrame(rows)
    return table.assign(width=np.log(table.high / table.low)).eval("measure = steps * width**2")


def _costs(record: dict, trials: pd.DataFrame) -> dict:
    found = {"cpu": record["cpu"], "wall": record["wall"]}
    if told := re.search(r"in all +\S+ +(\S+).*About (\S+) (s|min)", record["printed"], re.S):
        trained = trials.global_step[~trials.reused].sum()
        seconds = float(told[2]) * (60 if told[3] == "min" else 1)
        found["told_steps"] = int(told[1].replace(",", "")) / trained
        found["has_reused"] = trials.reused.any()
        found["told_time"] = seconds / record["wall"]
    return found


def _with_hindsight(trials: pd.DataFrame, baseline: str):
    """The ladder without its last budget, for someone who knew where the curves meet."""
    budget = trials.workload.str.extract(r"(\d+) steps")[0].astype(int)
    kept = trials[budget < budget.max()].assign(budget=budget)
    means = kept[kept.phase == "retest"].groupby(["algorithm", "budget", "repeat"])["test/ce_loss"]
    cells = {
        key: Losses(key[1], dict(enumerate(values)))
        for key, values in means.mean().groupby(level=[0, 1])
    }
    curve = Baseline([losses for (name, _), losses in cells.items() if name == baseline])
    for found in (curve.speedup_of(cells[key]) for key in cells if key[0] != baseline):
        ends = {"speedup": found.value, "low": found.ci_low, "high": found.ci_high}
        yield ends | {"design": "short ladder", "steps": kept.global_step.sum()}


def show(table: pd.DataFrame) -> None:
    def typical(values: pd.Series) -> float:
        return math.exp(np.log(values).mean())

    columns = {"seeds": ("seed", "size"), "speedup": ("speedup", typical)}
    columns |= {name: (name, "median") for name in ("steps", "width", "measure", "cpu")}
    print(table.groupby(["workload", "rival", "design"]).agg(**columns).round(3).to_string())
    exhaustive = table[table.design == "exhaustive"].set_index(["workload", "rival"]).speedup
    truths = {(name, "lookalike"): 1.0 for name in BUDGETS} | dict(exhaustive)
    truths |= {(name, "wasteful"): 2.0 for name in BUDGETS}
    truth = pd.Series([truths.get(key) for key in zip(table.workload, table.rival, strict=True)])
    judged = table.assign(truth=truth.astype(float)).dropna(subset="truth")
    judged = judged[judged.design != "exhaustive"].eval("covers = low <= truth <= high")
    print(judged.groupby(["design", "workload", "rival"]).covers.agg(["sum", "size"]).to_string())
    if "told_steps" in table:
        print("Predicted over true:")
        print(table.groupby("has_reused")[["told_steps", "told_time"]].describe().round(2).T)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("results", type=lambda path: Path(path).absolute())
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=list(BUDGETS), choices=BUDGETS)
    parser.add_argument("--rivals", nargs="+", default=RIVALS, choices=RIVALS)
    parser.add_argument("--release", type=Path)
    parser.add_argument("--untimed", action="store_true", help="Faster: one process, no plots.")
    given = parser.parse_args()
    IS_TIMED = not given.untimed
    if set(given.parts) - {"compare", "known", "exhaustive", "ladder"}:
        parser.error("the parts are compare, known, exhaustive and ladder")
    if "ladder" in given.parts and not given.release:
        parser.error("ladder needs --release")
    measure(given)
    show(comparisons(given.results))
