"""A study as one ZIP file, from which a reviewer rebuilds its report or runs it again."""

import os
import shlex
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

from benchharness.analysis.report.writing import write_report
from benchharness.errors import InputError
from benchharness.formats.sheets import to_csv
from benchharness.plan.manifest import FILE_NAME, is_study, read_manifest
from benchharness.results import explanations
from benchharness.results.records import FINISHED
from benchharness.results.study_results import Results, load_results
from benchharness.storage.files import check_writable, write_atomically, writing
from benchharness.storage.trial import checkpoint_step
from benchharness.studies.provenance import source
from benchharness.studies.provenance.anonymous_copy import copy_anonymously

_LEFT_OUT = ("latest", "output", "profile", "tensorboard", "wandb")


def export_study(directory: Path, output: Path | None) -> Path:
    if not is_study(directory):
        raise InputError(f"{directory} is not a study's directory: it has no {FILE_NAME}.")
    results, name = load_results(directory, read_manifest(directory)), directory.resolve().name
    output = output or directory.resolve().with_name(f"{name}.zip")
    if output.exists():
        raise InputError(f"{output} exists already. Delete it, or pass another --output.")
    check_writable(output.parent)
    if left := sum(run.status not in FINISHED for run in results.runs):
        warnings.warn(f"{left} of the study's trials have not finished.")
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent) as staging:
            copy, staged = Path(staging, "copy", name), Path(staging, "archive")
            copy_anonymously(results, list(_files(directory)), copy)
            _add_report(copy, directory)
            _zip(copy, staged)
            staged.replace(output)
    return output


def _files(directory: Path) -> Iterator[Path]:
    """Only what a study writes, since its directory may hold the user's other files too."""
    yield directory / FILE_NAME
    yield from source.current_files(directory)
    for top in (explanations.FOLDER, "trials"):
        for folder, subfolders, files in os.walk(directory / top, followlinks=True):
            is_trial = "meta_data.json" in files
            subfolders[:] = [
                name
                for name in sorted(subfolders)
                if not (is_trial and name in _LEFT_OUT)
                and checkpoint_step(Path(name)) is None
                and not name.startswith(("damaged_", ".staging", "__pycache__"))
            ]
            yield from (Path(folder, name) for name in sorted(files) if not name.startswith("."))


def _add_report(copy: Path, original: Path) -> None:
    """It is made anew, since a stored one may be stale, and its plots may show a path."""
    trials = write_report([copy]).tables["trials"]
    folders = [Path(path).relative_to(copy.absolute()).as_posix() for path in trials["trial_dir"]]
    write_atomically(copy / "trials.csv", to_csv(trials.assign(trial_dir=folders)))
    instructions = _instructions(load_results(copy, read_manifest(copy)), original)
    write_atomically(copy / "README.txt", instructions)


def _zip(folder: Path, output: Path) -> None:
    """Without dates, which would give away a time zone."""
    with zipfile.ZipFile(output, "w") as archive:
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry = zipfile.ZipInfo(file.relative_to(folder.parent).as_posix())
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)


def _instructions(results: Results, original: Path) -> str:
    manifest = results.manifest
    lines = [f"The study {manifest.name}, without checkpoints or data. Open report.html.", ""]
    lines += ["To rebuild the report, in this folder:", "", "    benchharness report .", ""]
    if file := source.kept_study_file(results.directory, manifest.name):
        sweep = f"benchharness sweep {shlex.quote(f'./{file.name}')} --experiment_dir=../rerun"
        commands = [f"cd {source.FOLDER}", sweep, *[f"{sweep} --confirm"] * manifest.confirmations]
        lines += [
            f"To run it again, with the code in {source.FOLDER}/, which you should read first:"
        ]
        lines += ["", f"    {' && '.join(commands)}", ""]
    else:
        warnings.warn(
            f"{original} has not kept its study file, so the archive can rebuild the "
            "report but not rerun it. Running its sweep again adds the file, and reruns no trial.",
        )
    ran = [run.record.metadata for run in results.runs if run.record.metadata.get("versions")]
    if folders := sorted({m.get("run_options", {}).get("data_dir") or "" for m in ran} - {""}):
        lines += ["Set each data_dir in the study file to your copy of:", *_indented(folders), ""]
    versions = {", ".join(f"{k} {v}" for k, v in m["versions"].items()) for m in ran}
    machines = {", ".join(f"{k} {v}" for k, v in m.get("devices", {}).items()) for m in ran}
    lines += ["Other versions or devices may round differently. It ran with:"]
    return "\n".join([*lines, *_indented(sorted(versions)), *_indented(sorted(machines)), ""])


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
