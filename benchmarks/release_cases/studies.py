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

# The release gives adam no weight decay here, since the workload names an optimizer.
DECAYED = {"hid_sizes": [8], "optimizer": "momentum", "opt_hparams.weight_decay": 0.1}
UNEQUAL = STUDY | {
    "workloads": {"w": WORKLOAD | {"hparam_overrides": DECAYED}},
    "algorithms": {name: {"hparam_overrides": {"optimizer": name}} for name in ALGORITHMS},
}
CASES["study-weight_decay"] = Case({"study": UNEQUAL, "phase": "tune"})
