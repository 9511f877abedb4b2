"""A study as one ZIP file, from which a reviewer rebuilds its report or runs it again."""

import os
import shlex
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

from benchharness.analysis.results import explanations
from benchharness.analysis.results.manifest import FILE_NAME, is_study, read_manifest
from benchharness.analysis.results.records import FINISHED
from benchharness.analysis.results.study_results import Results, load_results
from benchharness.errors import InputError
from benchharness.storage.files import check_writable, writing
from benchharness.storage.trial import checkpoint_step
from benchharness.studies.provenance import source

_LEFT_OUT = ("latest", "profile", "tensorboard", "wandb")


def export_study(directory: Path, output: Path | None) -> Path:
    if not is_study(directory):
        raise InputError(f"{directory} is not a study's directory: it has no {FILE_NAME}.")
    results, name = load_results(directory, read_manifest(directory)), directory.resolve().name
    output = output or directory.resolve().with_name(f"{name}.zip")
    if output.exists():
        raise InputError(f"{output} exists already. Delete it, or pass another --output.")
    check_writable(output.parent)
    if left := sum(run.status not in FINISHED for run in results.runs):
        warnings.warn(f"{left} of the study's trials have not finished.", stacklevel=1)
    instructions, staged = _instructions(results), output.with_name(f".{output.name}.tmp")
    try:
        with writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            with zipfile.ZipFile(
                staged, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False
            ) as archive:
                archive.writestr(f"{name}/README.txt", instructions)
                for file in _files(directory):
                    archive.write(file, Path(name, file.relative_to(directory)))
            staged.replace(output)
    finally:
        staged.unlink(missing_ok=True)
    return output


def _files(directory: Path) -> Iterator[Path]:
    """Only what a study writes, since its directory may hold the user's other files too."""
    marker = directory / "plots" / ".report"
    listed = marker.read_text(errors="replace").split() if marker.exists() else []
    for file in sorted([*directory.glob("*"), *marker.parent.glob("*")]):
        is_listed = file.relative_to(directory).as_posix() in (FILE_NAME, *listed)
        if (is_listed or file == marker) and file.is_file():
            yield file
    for top in (source.FOLDER, explanations.FOLDER, "trials"):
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


def _instructions(results: Results) -> str:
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
            f"{results.directory} has not kept its study file, so the archive can rebuild the "
            "report but not rerun it. Running its sweep again adds the file, and reruns no trial.",
            stacklevel=1,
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
