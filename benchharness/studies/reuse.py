"""`reuse`: copies a finished trial of the same identity from another study."""

import collections
import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchharness.engines.installation import installation
from benchharness.errors import InputError
from benchharness.plan.manifest import FILE_NAME
from benchharness.results.records import PLACEMENT_FILE, read_placement, read_record
from benchharness.storage.buckets.folders import fetch, reading_all
from benchharness.storage.files import sync, write_json, writing
from benchharness.studies.executors.jobs import Job


class Library:
    """The trials of the studies in `folders`, each of which is a study or holds some."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._by_name: dict[str, list[Path]] = collections.defaultdict(list)
        copies = contextlib.ExitStack()
        weakref.finalize(self, copies.close)
        for folder in copies.enter_context(reading_all(list(folders))):
            if not folder.is_dir():
                raise InputError(f"reuse has {folder}, which is not a directory.")
            for study in [folder] if (folder / FILE_NAME).is_file() else studies_in(folder):
                for trial in sorted(study.glob("trials/*/*/*")):
                    self._by_name[trial.name].append(trial)

    def find(self, job: Job) -> Path | None:
        return None if job.path.exists() else next(self.all_of(job), None)

    def all_of(self, job: Job) -> Iterator[Path]:
        name = f"{job.spec.id}-{job.hparams['rng_seed']}"
        return (path for path in self._by_name.get(name, ()) if _serves(path, job))

    def supply(self, job: Job) -> bool:
        """Whether the job's trial is now there. A kill leaves all of it, or none."""
        if (source := self.find(job)) is None:
            return False
        fetch(source)
        with writing(job.path):
            job.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".staging", dir=job.path.parents[3]) as staging:
                copy = shutil.copytree(source, Path(staging, "trial"))
                write_json(copy / PLACEMENT_FILE, read_placement(copy) | {"reused": True})
                for file in copy.rglob("*"):
                    sync(file)
                copy.rename(job.path)
        return True


def studies_in(folder: Path) -> list[Path]:
    """Only the user's own, since a folder such as /tmp is anybody's."""
    files = sorted(folder.glob(f"*/{FILE_NAME}"))
    return [file.parent for file in files if file.lstat().st_uid == os.getuid()]


def _serves(trial: Path, job: Job) -> bool:
    """One that is damaged is run again here."""
    with contextlib.suppress(InputError, OSError):
        record, placement = read_record(trial), read_placement(trial)
        kinds = ("harness", "packages") if "code" in job.spec.fingerprint else ("harness",)
        return (
            record.status in ("done", "diverged")
            # With allow_code_change, a folder keeps its name, and a trial may mix two codes.
            and placement.get("id") == job.spec.id
            and not record.metadata["run_options"].get("allow_code_change")
            and all(placement.get(kind) == installation()[kind] for kind in kinds)
            and ("pack" not in record.metadata or job.spec.packing is not None)
            # `train` can take a study's trial further.
            and record.metadata["run_options"]["num_train_steps"] == job.spec.num_steps
        )
    return False
