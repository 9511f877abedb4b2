"""Checks that what each release stored gives that release's numbers with the present code.

    python benchmarks/release_check.py [--release COMMIT ...] [--only PATTERN ...] [--keep DIR]

A release is installed from git history, with no network. It stores each case of `release_cases/`,
and finishes a copy of it. The present code then finishes what was stored. Every repeatable column
and every array of the final checkpoint must be equal, bit for bit, but a model with an embedding
may differ by rounding. A trial that ran under a fault must open, and be refused by the fault's
name. A study must rerun no finished trial, and give the same summary. Release 395100f needs the
package grain for its cases of text and photographs.
"""

import argparse
import contextlib
import csv
import fnmatch
import hashlib
import importlib
import io
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

RELEASES = ("395100f", "a7ac7bf")
ROOT = Path(__file__).resolve().parent.parent
TIMINGS = {"train_time", "eval_time", "train_steps_per_sec", "overall_steps_per_sec"}
STUDY_TIMINGS = TIMINGS | {"seconds_per_step", "time_to_target"}

Spec = dict[str, Any]
"""The fields of a `release_cases.adding.Case`, as JSON."""
Findings = dict[str, Any]
"""What the two sides must agree on, by name; or only `error`."""


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--release", nargs="+", default=RELEASES, choices=RELEASES)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="as 'table-*'")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="reuse the release's side here")
    flags = parser.parse_args()
    os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="2")
    sys.path.insert(0, str(ROOT))  # The cases write their data with the tests' writers.
    from release_cases import CASES

    names = sorted({name for pattern in flags.only for name in fnmatch.filter(CASES, pattern)})
    if not names:
        parser.error(f"--only matches none of {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        kept = (flags.keep or scratch / "kept").resolve()
        failed = 0
        for release in flags.release:
            cases = {name: CASES[name] for name in names if release in CASES[name].releases}
            (scratch / release).mkdir()
            failed += check_release(release, cases, kept, scratch / release)
    return 1 if failed else 0


def check_release(release: str, cases: Mapping[str, Any], kept: Path, scratch: Path) -> int:
    """Prints each case's result, and returns how many failed."""
    folders = [kept / "cases" / release / name for name in cases]
    if new := [folder for folder in folders if not is_stored(folder, cases[folder.name].spec)]:
        for folder in new:
            shutil.rmtree(folder, ignore_errors=True)
            (folder / "data").mkdir(parents=True)
            with contextlib.redirect_stdout(io.StringIO()):  # TFDS prints its progress.
                cases[folder.name].write_data(folder / "data")
            (folder / "case.json").write_text(json.dumps(cases[folder.name].spec))
        start_side("release", install_release(kept, scratch, release), new, kept, scratch)
    start_side("present", ROOT, folders, kept, scratch)
    failed = 0
    for folder in folders:
        expected = read_json(folder / "release.json")
        found = read_json(scratch / "present" / f"{folder.name}.json")
        if (fault := cases[folder.name].faults.get(release)) and "error" not in expected:
            error = found.get("error", "it goes on")
            problem = None if fault in error else f"NOT REFUSED for '{fault}': {error}"
            success = f"opens, and is refused for '{fault}'"
        else:
            problem = compare(expected, found)
            success = f"same in {len(expected)} columns and arrays"
            if problem and (apart := rounding_of(expected, found)) < 1e-4:
                problem, success = None, f"has an embedding, and its rows are {apart:.0e} apart"
        print(f"{folder.name:44}{problem or success}")
        failed += problem is not None
    print(f"{len(folders) - failed} of {len(folders)} cases of {release} pass.")
    return failed


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def is_stored(folder: Path, spec: Spec) -> bool:
    findings = folder / "release.json"
    if not findings.exists() or "error" in read_json(findings):
        return False
    return (folder / "case.json").read_text() == json.dumps(spec)


def install_release(kept: Path, scratch: Path, release: str = RELEASES[0]) -> Path:
    if not (kept / release).exists():
        archive = scratch / "release.tar"
        subprocess.run(["git", "archive", "-o", archive, release], cwd=ROOT, check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
        subprocess.run(
            [*pip, "--no-build-isolation", "--target", kept / release, archive], check=True
        )
    return kept / release


def start_side(side: str, code: Path, folders: list[Path], kept: Path, scratch: Path) -> None:
    """The sides share compiled programs, which JAX keys by their content, but no converted data."""
    print(f"Running {len(folders)} cases with {code}", file=sys.stderr, flush=True)
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")])),
        "XDG_CACHE_HOME": str(scratch / f"{side}_cache"),
        "JAX_COMPILATION_CACHE_DIR": str(kept / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, __file__, "--side", side, scratch / side, *folders]
    subprocess.run(command, env=env, check=True)


def compare(expected: Findings, found: Findings) -> str | None:
    """The present code may add a column or an array, but not change or drop one."""
    for side, findings in {"the release": expected, "the present code": found}.items():
        if "error" in findings:
            return f"FAILED with {side}: {findings['error']}"
    if different := [name for name in expected if found.get(name) != expected[name]]:
        first = different[0]
        return (
            f"DIFFERENT in {len(different)}: {first} is {found.get(first)}, not {expected[first]}"
        )
    return None


def rounding_of(expected: Findings, found: Findings) -> float:
    """The largest relative difference in the rows of a model with an embedding, or else infinity.

    Its update is multiplied by `embedding_lr_ratio`, so even at 1 XLA rounds it differently.
    """
    if not any("embed" in name.lower() for name in expected) or expected.keys() - found.keys():
        return math.inf
    columns = (name for name, cells in expected.items() if isinstance(cells, list))
    pairs = (pair for name in columns for pair in zip(expected[name], found[name], strict=True))
    return max((abs(float(b) / float(a) - 1) for a, b in pairs if a != b), default=0.0)


# The rest runs in each side's own process, and uses only the public API.


def run_side(side: str, scratch: Path, folders: list[Path]) -> None:
    import benchharness as bh

    if not Path(bh.__file__).is_relative_to(os.environ["PYTHONPATH"].split(os.pathsep)[0]):
        sys.exit(f"The {side} side has imported {bh.__file__}.")
    scratch.mkdir()
    for folder in folders:
        spec, stored = read_json(folder / "case.json"), folder / "stored"
        store, finish = (store_study, rerun_study) if spec["study"] else (store_trial, finish_trial)
        try:
            with contextlib.chdir(folder):
                if side == "release":
                    store(bh, spec, stored)
                findings = finish(bh, spec, shutil.copytree(stored, scratch / folder.name))
        except Exception as error:
            if not isinstance(error, bh.InputError):
                traceback.print_exc()
            findings = {"error": repr(error)}
        output = folder / "release.json" if side == "release" else scratch / f"{folder.name}.json"
        output.write_text(json.dumps(findings))


def train(bh: Any, spec: Spec, trial: Path) -> Any:
    if module := spec["options"].get("plugin"):
        sys.path.append(str(Path("data").absolute()))
        importlib.import_module(module)
    stored = trial / "hparams.json"
    hparams = bh.build_hparams(**({"hparam_file": stored} if stored.exists() else spec["build"]))
    return bh.train(hparams, trial, **spec["options"])


def store_trial(bh: Any, spec: Spec, trial: Path) -> None:
    with contextlib.closing(train(bh, spec, trial)) as reports:
        if next(reports)["global_step"] >= spec["options"]["num_train_steps"]:
            raise ValueError("the first report must come before the last step")
    if not spec["has_checkpoint"]:
        shutil.rmtree(trial / "latest")


def finish_trial(bh: Any, spec: Spec, trial: Path) -> Findings:
    if spec["has_checkpoint"] and bh.load_checkpoint(trial)["global_step"] not in set(
        bh.load_measurements(trial)["global_step"]
    ):
        raise ValueError("the checkpoint's step is not among the measurements")
    *_, last = train(bh, spec, trial)
    findings = {"last step": last["global_step"]} | dict(hash_arrays(bh.load_checkpoint(trial)))
    return findings | {k: v for k, v in columns(trial / "measurements.csv") if k not in TIMINGS}


def store_study(bh: Any, spec: Spec, study: Path) -> None:
    Path("study_file.json").write_text(json.dumps(spec["study"]))
    bh.run_study("study_file.json", study, phase=spec.get("phase"), shard=spec.get("shard"))


def rerun_study(bh: Any, spec: Spec, study: Path) -> Findings:
    def trial_files() -> dict[Path, int]:
        files = (path for path in (study / "trials").rglob("[!.]*") if path.is_file())
        return {path: path.stat().st_mtime_ns for path in files}

    before = trial_files()
    (study / "summary.csv").unlink(missing_ok=True)
    bh.run_study("study_file.json", study)
    if touched := before.items() - trial_files().items():
        raise ValueError(f"the study wrote to a finished trial: {min(touched)[0]}")
    if not spec.get("phase") and (added := trial_files().keys() - before.keys()):
        raise ValueError(f"the finished study wrote {min(added)}")
    return {
        f"{table}: {name}": [cell.replace(str(study), "STUDY") for cell in cells]
        for table in ("summary.csv", "comparisons.csv", "trials.csv")
        for name, cells in columns(study / table)
        if not (spec.get("phase") and name in STUDY_TIMINGS)
        if not (spec.get("plans_more") and name == "trial_dir")  # New points get the present ids.
    }


def columns(path: Path) -> Iterator[tuple[str, list[str]]]:
    with path.open(newline="") as file:
        return ((name, cells) for name, *cells in zip(*list(csv.reader(file)), strict=True))


def hash_arrays(tree: Any, path: str = "checkpoint") -> Iterator[tuple[str, str]]:
    import numpy as np

    if isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from hash_arrays(branch, f"{path}/{key}")
    else:
        array = np.asarray(tree)
        yield path, f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        run_side(sys.argv[2], Path(sys.argv[3]), list(map(Path, sys.argv[4:])))
    else:
        sys.exit(main())
