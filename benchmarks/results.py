"""Runs the shipped studies, and prints their tables and draws their figures.

    python benchmarks/results.py FOLDER optimizers|initializers|scaling|digits

FOLDER/data/ holds the data that the study's first lines name. The trials go to FOLDER/runs/, and
the same command resumes them. `digits` is the example of docs/how-to/speedup.md. It and `scaling`
need Poppler's pdftoppm.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import pandas as pd
import yaml
from matplotlib.figure import Figure

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "benchharness", *map(str, arguments)], check=True)


def shipped(name: str) -> dict:
    return yaml.safe_load((EXPERIMENTS / f"{name}.yaml").read_text())


def sweep(folder: Path, name: str, study: dict) -> Path:
    file, directory = folder / f"{name}.yaml", folder / "runs" / name
    file.write_text(yaml.safe_dump(study, sort_keys=False))
    command("sweep", file, f"--experiment_dir={directory}")
    return directory


def show(table: pd.DataFrame, cell: str, rows: list[str], columns: list[str]) -> None:
    cells = table.assign(cell=[cell.format(**row) for row in table.to_dict("records")])
    wide = cells.pivot_table("cell", rows, columns, "first", sort=False)
    print(wide.to_string(), end="\n\n")


def draw_means(summary: pd.DataFrame, file: Path) -> None:
    workloads = summary.groupby("workload", sort=False)
    figure = Figure(figsize=(9.6, 0.9 + 0.3 * summary.algorithm.nunique()), layout="constrained")
    panels = figure.subplots(1, len(workloads), sharey=True)
    for panel, (name, rows) in zip(panels, workloads, strict=True):
        errors = rows["mean"] - rows.ci_low, rows.ci_high - rows["mean"]
        panel.errorbar(rows["mean"], rows.algorithm, xerr=errors, fmt="o", color="#0072b2")
        panel.set(title=name, xlabel=rows.metric.iloc[0])
        panel.grid(color="#e8eaed")
        panel.set_axisbelow(True)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(file, dpi=130)


def compare(folder: Path, name: str) -> None:
    directory = sweep(folder, name, shipped(name))
    summary = pd.read_csv(directory / "summary.csv")
    show(summary, "{mean:.3f} ({ci_low:.3f} to {ci_high:.3f})", ["algorithm"], ["workload"])
    pairs = pd.read_csv(directory / "comparisons.csv")
    verdict = "{verdict}: {difference:+.3f} ({ci_low:+.3f} to {ci_high:+.3f}), p {p_value:.3f}"
    show(pairs, verdict, ["algorithm_a", "algorithm_b"], ["workload"])
    draw_means(summary, folder / f"{name}.png")


def optimizers(folder: Path) -> None:
    compare(folder, "seven_optimizers")


def initializers(folder: Path) -> None:
    compare(folder, "deep_initializers")


def show_speedups(directory: Path) -> None:
    speedup = "{speedup:.2f} ({ci_low:.2f} to {ci_high:.2f}), extrapolated: {extrapolated}"
    show(pd.read_csv(directory / "speedups.csv"), speedup, ["scale", "budget"], ["algorithm"])
    print(pd.read_csv(directory / "trends.csv").to_string(), end="\n\n")


def copy_plot(directory: Path, plot: str, stem: Path) -> None:
    [file] = (directory / "plots").glob(f"*-{plot}.pdf")
    subprocess.run(["pdftoppm", "-png", "-r", "130", "-singlefile", file, stem], check=True)


def digits(folder: Path) -> None:
    directory = sweep(folder, "speedup", shipped("speedup"))
    show_speedups(directory)
    copy_plot(directory, "speedup", folder / "speedup")


def scaling(folder: Path) -> None:
    directory = sweep(folder, "scaling_small", shipped("scaling_small"))
    command("explain", directory, "--workload=*400 steps*", "--num_repeats=1")
    show(pd.read_csv(directory / "summary.csv"), "{mean:.3f}", ["workload"], ["algorithm"])
    show_speedups(directory)
    replays = pd.read_csv(directory / "explanation.csv")
    print(replays.groupby(["workload", "algorithm"], sort=False).median().T.to_string())
    for plot in ("speedup", "budgets"):
        copy_plot(directory, plot, folder / f"scaling_{plot}")


if __name__ == "__main__":
    functions = optimizers, initializers, scaling, digits
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=parts)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.folder)
