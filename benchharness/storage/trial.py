"""The layout of a trial's directory, with its `hparams.json` and `meta_data.json`."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from benchharness.errors import InputError
from benchharness.formats.documents import load_document
from benchharness.storage.files import write_json
from benchharness.storage.migrations.trial import migrate_hparams

FORMAT_VERSION = 3
READABLE_VERSIONS = (1, 2, 3)

Metadata = dict[str, Any]

_NEEDED_METADATA = ("status", "stop_reason", "run_options", "data_fingerprint", "plugins")
_CHECKPOINT_NAME = re.compile(r"ckpt_(\d+)")


@dataclasses.dataclass(frozen=True)
class TrialDirectory:
    path: Path

    @classmethod
    def containing(cls, path: Path) -> "TrialDirectory":
        """`path` is a trial's directory, one of its checkpoint folders, or a checkpoint."""
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        depth = 2 if checkpoint_step(path) is not None else path.name in ("latest", "checkpoints")
        for candidate in (path, *path.absolute().parents[:depth]):
            if cls(candidate).metadata_file.is_file():
                return cls(candidate)
        inside = sorted(path.glob("*/meta_data.json"))
        hint = f" Did you mean {inside[0].parent}?" if inside else ""
        raise InputError(f"{path} is not a trial directory: it has no meta_data.json.{hint}")

    @property
    def hparams_file(self) -> Path:
        return self.path / "hparams.json"

    @property
    def metadata_file(self) -> Path:
        return self.path / "meta_data.json"

    @property
    def measurements_file(self) -> Path:
        return self.path / "measurements.csv"

    @property
    def init_measurements_file(self) -> Path:
        return self.path / "init_measurements.csv"

    @property
    def latest(self) -> Path:
        return self.path / "latest"

    @property
    def kept(self) -> Path:
        return self.path / "checkpoints"

    def is_used(self) -> bool:
        """Whether a trial has started here. Start-up writes `meta_data.json` last."""
        if self.metadata_file.exists():
            return True
        for path in (self.measurements_file, self.latest, self.kept):
            if path.exists():
                raise InputError(
                    f"{self.path} has {path.name} but no meta_data.json, so it is not a trial that "
                    "can be resumed. Use another directory."
                )
        return False

    def read_hparams(self) -> dict[str, Any]:
        return migrate_hparams(_read_mapping(self.hparams_file))

    def read_metadata(self) -> Metadata:
        metadata = _read_mapping(self.metadata_file)
        version = metadata.get("format_version")
        if version is None:
            raise InputError(f"{self.path} was written by another program. Use another directory.")
        if version not in READABLE_VERSIONS:
            raise InputError(
                f"{self.path} has format {version}, and this release reads up to format "
                f"{FORMAT_VERSION}. Upgrade benchharness."
            )
        if missing := [key for key in _NEEDED_METADATA if key not in metadata]:
            raise InputError(
                f"{self.metadata_file} is damaged: it has no {missing[0]}. Use another directory, "
                "or restore it from a copy."
            )
        return metadata

    def migrate(self) -> None:
        """Writes the present format. If it is cut short, the files still mean the same."""
        if (metadata := self.read_metadata())["format_version"] != FORMAT_VERSION:
            write_json(self.hparams_file, self.read_hparams())
            self.write_metadata(metadata | {"format_version": FORMAT_VERSION})

    def write_metadata(self, metadata: Metadata) -> None:
        write_json(self.metadata_file, {"format_version": FORMAT_VERSION} | metadata)

    def checkpoints(self) -> list[Path]:
        """Those in `latest/` and `checkpoints/`, the newest first."""
        found = [*checkpoints_in(self.latest).items(), *checkpoints_in(self.kept).items()]
        return [path for _, path in sorted(found, key=lambda pair: -pair[0])]

    def checkpoint_at(self, step: int) -> Path:
        by_step = checkpoints_in(self.latest) | checkpoints_in(self.kept)
        if step not in by_step:
            raise InputError(
                f"{self.path} has no checkpoint at step {step}, only at {sorted(by_step)}."
            )
        return by_step[step]


def checkpoint_step(path: Path) -> int | None:
    match = _CHECKPOINT_NAME.fullmatch(path.name)
    return int(match[1]) if match else None


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """The completed checkpoints in `folder` by step, the oldest first."""
    found = {checkpoint_step(path): path for path in folder.glob("ckpt_*")}
    return {step: found[step] for step in sorted(step for step in found if step is not None)}


def _read_mapping(path: Path) -> dict[str, Any]:
    content = load_document(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it does not hold a JSON object.")
    return content
