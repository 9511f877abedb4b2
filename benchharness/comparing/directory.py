"""Where a comparison runs, and its `study.yaml`."""

import itertools
import shlex
from pathlib import Path

import yaml

from benchharness.comparing.design import ADDING_KEYS, Derived
from benchharness.errors import InputError
from benchharness.plan.manifest import digest, folder_name
from benchharness.results.records import read_json
from benchharness.storage.files import write_atomically, write_json
from benchharness.studies.executors.slurm.executor import FOLDER

STUDY_FILE = "study.yaml"
_MARK = ".compare.json"
"""Hashes of what was compared, and of each `study.yaml` that was written."""


def default_directory(derived: Derived) -> Path:
    """`runs/mine`; or `runs/mine-2`, if that holds a comparison of other code, data or settings."""
    name, question = (
        "-".join(map(folder_name, map(str.lower, derived.candidates)))[:80],
        _question(derived),
    )
    folders = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
    taken = [mark.parent for mark in sorted(Path("runs").glob(f"{name}*/{_MARK}"))]
    same = (folder for folder in taken if read_json(folder / _MARK).get("question") == question)
    return next(itertools.chain(same, filter(_is_free, folders)))


def check_is_unedited(directory: Path) -> None:
    file, written = directory / STUDY_FILE, read_json(directory / _MARK).get("written", [])
    if file.exists() and digest(file.read_bytes().hex()) not in written:
        raise InputError(
            f"{file} is not as compare wrote it. To run it as it is: {_command(directory)}"
        )


def write_study_file(directory: Path, derived: Derived) -> None:
    text = yaml.safe_dump(
        derived.document, sort_keys=False, allow_unicode=True, default_flow_style=None
    )
    text = f"# After an edit, in this folder: {_command(Path())}\n{text}"
    # The mark goes first, and keeps the earlier hashes, so that a kill between the two is harmless.
    written = {*read_json(directory / _MARK).get("written", []), digest(text.encode().hex())}
    write_json(directory / _MARK, {"question": _question(derived), "written": sorted(written)})
    write_atomically(directory / STUDY_FILE, text)


def _question(derived: Derived) -> str:
    """Without what only adds to a study."""
    document = {key: own for key, own in derived.document.items() if key not in ADDING_KEYS}
    document["algorithms"] = {
        name: own | {"ablations": None} for name, own in document["algorithms"].items()
    }
    return digest([document, *derived.origin])


def _is_free(folder: Path) -> bool:
    """A kill may have left it with only a staged file, or the jobs that were checking it."""
    return not folder.exists() or (
        folder.is_dir() and all(f.suffix == ".tmp" or f.name == FOLDER for f in folder.iterdir())
    )


def _command(directory: Path) -> str:
    flags = ["benchharness", "sweep", str(directory / STUDY_FILE), f"--experiment_dir={directory}"]
    return shlex.join(flags)
