"""How often harmless ablations are called a difference."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from benchharness.analysis.statistics.follow_ups import ablations_of
from benchharness.plan.manifest import Origin
from benchharness.results.records import Record
from benchharness.results.study_results import load_results
from tests.analysis import support

NAMES = ["parent", *"abcde"]


def share_with_a_difference(count, repeats, seeds, effect=0.0):
    """Luck in tuning is skewed, and as large as the noise of a seed, half of which is shared."""
    manifest = support.plan(NAMES, seeds=seeds, repeats=repeats)
    [workload] = manifest.workloads
    parent, *others = workload.searches
    variants = tuple(
        dataclasses.replace(
            s, origin=Origin(kind="ablation", algorithm="parent", label=s.algorithm)
        )
        for s in others
    )
    workload = dataclasses.replace(workload, searches=(parent,), follow_ups=variants)
    manifest = dataclasses.replace(manifest, workloads=(workload,))
    metadata, tuning = support.trial(1)
    rng, found = np.random.default_rng(0), 0
    for _ in range(count):
        luck, shared = (
            rng.exponential(0.01, (6, repeats, 1)),
            rng.normal(0, 0.007, (repeats, seeds)),
        )
        losses = 2 + luck + shared + rng.normal(0, 0.007, (6, repeats, seeds))
        losses[1] += effect

        def read(path, losses=losses):
            seed = int(path.name.split("-")[1]) - support.FIRST_RETEST_SEED
            own = losses[NAMES.index(path.parent.name)]
            return Record(
                path,
                "done",
                metadata,
                {},
                support.trial(own[divmod(seed, 100)])[1] if seed >= 0 else tuning,
            )

        rows = ablations_of(load_results(Path("nowhere"), manifest, read))
        found += any(each.row.verdict != "undecided" for each in rows)
    return found / count


def test_five_harmless_ablations_are_seldom_called_a_difference_and_a_large_one_is():
    assert share_with_a_difference(60, repeats=4, seeds=1) <= 0.1  # Uncorrected, it is a fifth.
    assert share_with_a_difference(5, repeats=4, seeds=1, effect=0.2) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(("repeats", "seeds"), [(4, 8), (5, 3)])
def test_at_most_one_study_in_twenty_calls_a_harmless_ablation_a_difference(repeats, seeds):
    share = share_with_a_difference(600, repeats, seeds)
    print(share)
    assert share <= 0.05
