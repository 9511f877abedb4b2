"""One tiny study, which all tests here share so that little is compiled."""

import json

from benchharness.hyperparameters.merging import merge
from benchharness.studies.sweep import StudyMonitor, SweepOptions, dry_run, sweep

RATE = "lr_hparams.base_lr"
STUDY = {
    "num_trials": 2,
    "num_seeds": 2,
    "workloads": {
        "w": {
            "hparam_overrides": {"hid_sizes": [8]},
            "num_train_steps": 15,
            "eval_frequency": 5,
            "target": {"metric": "valid/ce_loss", "mode": "below"},
        }
    },
    "algorithms": {
        "a": {"search_space": {RATE: {"min": 0.01, "max": 1, "scaling": "log"}}},
        "b": {
            "hparam_overrides": {"optimizer": "sgd"},
            "search_space": [{RATE: 1e30}, {RATE: 0.1}],
        },
    },
}


def study_file(folder, **changes):
    """`w` stands for `workloads.w`, and `a` for `algorithms.a`, whose keys it replaces."""
    study = merge(STUDY, {"workloads": {"w": changes.pop("w", {})}})
    a = STUDY["algorithms"]["a"] | changes.pop("a", {})
    study["algorithms"] = STUDY["algorithms"] | {"a": a}
    (path := folder / "file.json").write_text(json.dumps(study | changes))
    return path


def planned(path, directory=None):
    return dry_run(path, directory or path.parent / "out", SweepOptions())


class Counter(StudyMonitor):
    count = 0

    def trial_ended(self, label, status):
        self.count += 1


def run_phases(path, directory, **options):
    """Both phases without the report. Returns how many trials ran."""
    counter = Counter()
    for phase in ("tune", "retest"):
        sweep(path, directory, SweepOptions(phase=phase, shard="0/1", **options), counter)
    return counter.count
