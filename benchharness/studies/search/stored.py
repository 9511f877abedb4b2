"""What is stored decides: a search that its file has not changed goes on as it was planned."""

import dataclasses
from pathlib import Path

from benchharness.analysis.results.manifest import Manifest, Point, Search, WorkloadPlan, digest
from benchharness.errors import InputError
from benchharness.hyperparameters.building import chosen_hparams, read_recipe
from benchharness.hyperparameters.merging import flatten
from benchharness.hyperparameters.values import to_plain
from benchharness.storage.migrations.study import hparams_of_preset, hparams_of_started
from benchharness.storage.migrations.trial import migrate_hparams
from benchharness.studies.search.overrides import join
from benchharness.studies.search.presets import COOLDOWN, MASK, SCHEDULE, problem_of, written_space
from benchharness.studies.search.settings import Setting
from benchharness.studies.search.widening import covering
from benchharness.studies.spec.spaces import Auto, Hparams, Space
from benchharness.studies.spec.study_file import Algorithm
from benchharness.studies.spec.workloads import StudyWorkload

_REPLACED_BY_AUTO = ("optimizer", "opt_hparams", "lr_hparams", "l2_decay_factor", "grad_clip", MASK)


def as_written(workload: StudyWorkload, algorithm: Algorithm) -> str:
    """A hash of what the file says about a search. A shipped recipe counts by its name."""
    recipe, space = workload.hparam_file, algorithm.space
    contents = read_recipe(recipe) if recipe and recipe.is_file() else recipe
    parts = [space.added, sorted(space.dropped)] if isinstance(space, Auto) else space
    return digest(to_plain([contents, workload.hparams, algorithm.hparams, parts]))[:12]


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

    def setting(self, workload: StudyWorkload, algorithm: Algorithm) -> Setting | None:
        """None if the file now asks for something else."""
        search, listed = self.search, written_space(workload, algorithm).listed
        space = Space(search.first_space, listed, search.starts)
        if search.written:
            is_same = search.written == as_written(workload, algorithm)
            kept = Setting(algorithm, workload.hparam_file, dict(search.fixed), space)
            return kept if is_same else None
        try:
            return self._migrated(workload, algorithm, space)
        except InputError:  # The stored hparams do not go with those of the file.
            return None

    def _migrated(
        self, workload: StudyWorkload, algorithm: Algorithm, space: Space
    ) -> Setting | None:
        """Formats 1 and 2 have no hash, so the file must agree with the plan and the trials."""
        recipe, preset = workload.hparam_file, algorithm.space
        searched = {key for point, _ in self.trials() for key in point.hparams}
        if not self._has_space_of(workload, algorithm):
            return None
        given = join(recipe, workload.hparams, algorithm.hparams)
        fixed = hparams_of_started([path for _, path in self.trials()[:16]])
        if not fixed or {"optimizer", "model", "dataset", SCHEDULE} & searched:
            if isinstance(preset, Auto):
                is_text = problem_of(workload, given).dataset.spec.input_kind == "tokens"
                implied = hparams_of_preset(preset.name, chosen_hparams(recipe, given), is_text)
                unset = {*preset.dropped, *([COOLDOWN] if SCHEDULE in {*given, *searched} else [])}
                unset |= set() if "opt_hparams.weight_decay" in searched else {MASK}
                given = {k: v for k, v in implied.items() if k not in unset} | given
            former = flatten(migrate_hparams(chosen_hparams(recipe, given)))
            if "optimizer" not in searched:
                given = {k: v for k, v in former.items() if k.startswith("opt_hparams.")} | given
            return Setting.pinned(workload, algorithm, given, space)
        unfixed = {"rng_seed", *space.keys}
        fixed = {key: value for key, value in fixed.items() if key not in unfixed and value != {}}
        if "opt_hparams.weight_decay" in searched and fixed.get("l2_decay_factor"):
            del fixed["l2_decay_factor"]  # Suggested, and dropped at the points with a decay.
        in_recipe = flatten(read_recipe(recipe)) if recipe else {}
        asked = {k: v for k, v in in_recipe.items() if not k.startswith(_REPLACED_BY_AUTO)} | given
        kept, now = (Setting.pinned(workload, algorithm, f, space) for f in (fixed, fixed | asked))
        return kept if kept.ends == now.ends else None

    def _has_space_of(self, workload: StudyWorkload, algorithm: Algorithm) -> bool:
        preset, stored = algorithm.space, self.search.first_space
        own: Hparams = dict(written_space(workload, algorithm).dimensions)
        for key, dimension in own.items():
            ends = (
                [end for end in (stored[key].min, stored[key].max) if end] if key in stored else []
            )
            if stored.get(key) != covering(dimension, ends):
                return False
        rest = {key: dimension for key, dimension in stored.items() if key not in own}
        if not isinstance(preset, Auto):
            return not rest
        # Every range of `auto` could widen, and none of `default`.
        is_alike = {dimension.widen for dimension in rest.values()} == {preset.name == "auto"}
        return is_alike and not rest.keys() & {*preset.dropped, *algorithm.hparams}


def stored_searches(
    directory: Path, manifest: Manifest | None
) -> dict[tuple[str, str], StoredSearch]:
    """By the names of the workload and the algorithm."""
    if manifest is None:
        return {}
    return {
        (workload.name, search.algorithm): StoredSearch(directory, manifest, workload, search)
        for workload in manifest.workloads
        for search in workload.searches
    }
