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

# The one trial of this shard leaves a search without any, whose hparams only the file tells.
CASES["study-barely_begun"] = Case({"study": STUDY, "phase": "tune", "shard": "1/7"})
UNTUNED = {name: {"hparam_overrides": {"optimizer": name}} for name in ("muon", "sgd")}
CASES["study-untuned"] = Case({"study": STUDY | {"algorithms": UNTUNED}, "phase": "tune"})

SCALES = {"scales": {"s": {}, "l": {"hid_sizes": [16]}}, "tune_at": "s", "num_train_steps": None}
ADAPTIVE = {
    "search": "adaptive",
    "num_trials": 6,
    "num_seeds": 2,
    "baseline": "adam",
    "workloads": {"w": WORKLOAD | SCALES | {"budgets": [10], "baseline_budgets": [20]}},
    "algorithms": {
        name: {"hparam_overrides": {"optimizer": name}, "search_space": "auto"}
        for name in ("adam", "muon")
    },
}
for name, case in {
    "study-auto": {"study": ADAPTIVE},
    "study-auto_half_finished": {"study": ADAPTIVE, "phase": "tune"},
    # Later rounds would be chosen by the present search.
    "study-auto_barely_begun": {
        "study": ADAPTIVE | {"num_trials": 4},
        "plans_more": True,
        "phase": "tune",
        "shard": "1/7",
    },
}.items():
    CASES[name] = Case(case, releases=("a7ac7bf",))
