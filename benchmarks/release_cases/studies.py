"""Studies, finished and half finished."""

from release_cases.adding import CASES, Case

WORKLOAD = {
    "hparam_overrides": {"hid_sizes": [8]},
    "num_train_steps": 20,
    "eval_frequency": 10,
    "target": {"metric": "valid/ce_loss", "mode": "below"},
}
ALGORITHMS = {
    name: {"hparam_overrides": {"optimizer": name}, "search_space": "default"}
    for name in ("adam", "momentum")
}
STUDY = {"num_trials": 3, "num_seeds": 3, "workloads": {"w": WORKLOAD}, "algorithms": ALGORITHMS}
CASES["study"] = Case({"study": STUDY})
CASES["study-half_finished"] = Case({"study": STUDY, "phase": "tune"})
