"""What is stored decides: a search that its file has not changed goes on as it was planned."""

import dataclasses
from pathlib import Path

from benchharness.engines.protocol import Engine
from benchharness.formats.documents import load_document
from benchharness.hyperparameters.values import to_plain
from benchharness.plan.entries import Algorithm, Setting, Workload
from benchharness.plan.manifest import Manifest, Point, Search, WorkloadPlan, digest
from benchharness.plan.spaces import Auto, Space


def as_written(workload: Workload, algorithm: Algorithm) -> str:
    """A hash of what the file says about a search. A shipped recipe counts by its name."""
    recipe, space = workload.hparam_file, algorithm.space
    contents = load_document(recipe) if recipe and recipe.is_file() else recipe
    parts = [space.added, sorted(space.dropped)] if isinstance(space, Auto) else space
    asked = [] if algorithm.searches_initializer is None else [algorithm.searches_initializer]
    return digest(to_plain([contents, workload.hparams, algorithm.hparams, parts, *asked]))[:12]


@dataclasses.dataclass(frozen=True)
class StoredSearch:
    directory: Path
    manifest: Manifest
    workload: WorkloadPlan
    search: Search

    def trials(self) -> list[tuple[Point, Path]]:
        return [
            (point, self.directory / self.workload.trial_folder(self.search, point, seed))
            for points, seeds in zip(self.search.repeats, self.manifest.tuning_seeds, strict=True)
            for point, seed in zip(points, seeds, strict=False)
        ]

    def setting(
        self, engine: Engine, workload: Workload, algorithm: Algorithm, code: str
    ) -> Setting | None:
        """None if the file asks for something else, or the search begins again with new code."""
        search = self.search
        if search.code not in ("", code) and not any(path.exists() for _, path in self.trials()):
            return None
        if not search.written:
            return engine.migrated(algorithm, search, [path for _, path in self.trials()])
        if search.written != as_written(workload, algorithm):
            return None
        space = Space(search.first_space, tuple(map(dict, search.listed)), search.starts)
        return Setting(dict(search.fixed), space)


def stored_searches(
    directory: Path, before: Manifest | None
) -> dict[tuple[str, str], StoredSearch]:
    """By the names of the workload and the algorithm."""
    if before is None:
        return {}
    return {
        (workload.name, search.algorithm): StoredSearch(directory, before, workload, search)
        for workload in before.workloads
        for search in workload.with_tuning
    }
