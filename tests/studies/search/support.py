"""Searches whose trials are formulas, so that the best point is known."""

import math
from pathlib import Path

import pandas as pd

from benchharness.plan.manifest import Point, Target, WorkloadPlan, digest
from benchharness.plan.spaces import read_space
from benchharness.results.records import Record
from benchharness.results.study_results import Run, select
from benchharness.studies.search.proposals import Proposer
from benchharness.studies.search.rounds import Rounds

STEPS = range(5, 61, 5)


def searched(space, loss, budget, **options):
    """The runs of a whole search. `loss(point)` is a number or a curve, and NaN diverges."""
    rounds = rounds_of(space, loss, budget, **options)
    rounds.advance()
    assert rounds.has_finished()
    return rounds.runs


def rounds_of(space, loss, budget, *, adaptive=True, prune=False, seed=0, target=None, **options):
    space = read_space(space, "space", Path()) if isinstance(space, dict | list) else space
    target = Target(**{"metric": "valid/loss", "mode": "below"} | (target or {}))
    workload = WorkloadPlan(name="w", folder="w", target=target, searches=())

    def make_point(index, values):
        return Point(id=digest(values)[:12], hparams=values, **_LENGTH)

    def read_run(index, point):
        curve = loss(point.hparams)
        curve = curve if isinstance(curve, list) else [curve] * len(STEPS)
        if math.isnan(curve[-1]):
            metadata, reports = {"status": "diverged", "global_step": 1}, pd.DataFrame()
        else:
            metadata = {"status": "done", "global_step": STEPS[-1]}
            reports = pd.DataFrame({"global_step": STEPS, "train_time": STEPS, "valid/loss": curve})
        record = Record(Path(), metadata["status"], metadata, {}, reports)
        return Run(workload, "a", "tune", 0, point, index, record)

    stored = options.pop("stored", ())
    proposer = Proposer(space, adaptive, seed, 0, **options)
    return Rounds(proposer, budget, prune, make_point, read_run, stored)


_LENGTH = {"num_train_steps": STEPS[-1], "examples_per_step": 1}


def tried(runs):
    return [run.point.hparams for run in runs]


def best(runs):
    return select(runs).point.hparams
