"""Turns the `study.json` of formats 1 and 2 into format 3, which holds every resolved setting.

Those formats left the fixed hparams of a search to the study file and to the release's defaults.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchharness.hyperparameters.merging import flatten
from benchharness.storage.migrations.trial import migrate_hparams
from benchharness.storage.trial import TrialDirectory

_MATRICES = {"opt_hparams.merge_small_dims_block_size": 128}
_FORMS: dict[str, dict[str, Any]] = {
    "soap": _MATRICES,
    "distributed_shampoo": _MATRICES
    | {
        "opt_hparams.graft_type": "RMSPROP",
        "opt_hparams.decoupled_weight_decay": True,
        "opt_hparams.moving_average_for_momentum": True,
        "opt_hparams.preconditioning_compute_steps": 10,
        "opt_hparams.start_preconditioning_step": 10,
    },
    "prodigy": {"opt_hparams.safeguard_warmup": True},
}


def migrated(content: dict[str, Any]) -> dict[str, Any]:
    """Changes `content` in place. `format_version` stays that of the file."""
    if content["format_version"] >= 3:
        return content
    content["num_trials"] = content.get("num_trials") or len(content["tuning_seeds"][0])
    searches = [search for workload in content["workloads"] for search in workload["searches"]]
    for workload in content["workloads"]:
        cell = workload.get("cell") or {}
        source = next(other for other in content["workloads"] if _is_source(other, workload, cell))
        for search, tuned in zip(workload["searches"], source["searches"], strict=True):
            search["first_space"] = tuned["space"]
    for search in searches:
        for points in search["repeats"]:
            rounds: dict[str, int] = {}
            for point in points:
                point["round"] = rounds.setdefault(point.pop("basis", ""), len(rounds))
    content["settings"] = {
        "num_trials": content["num_trials"],
        "num_studies": len(content["retest_seeds"]),
        "num_seeds": len(content["retest_seeds"][0]),
        "search": content.get("search", "halton"),
        "selection": "best",
        "prune": content.get("prune", False),
        # Any other space was written in the file.
        "search_spaces": {s["algorithm"].split(" + ")[0]: "none" for s in searches},
    }
    return content


def _is_source(other: Mapping[str, Any], workload: Mapping[str, Any], cell: Any) -> bool:
    """Whether `other` was searched for `workload`, which takes its points over under `tune_at`."""
    if not cell.get("tuned_at"):
        return other is workload
    wanted = {"workload": cell["workload"], "budget": cell["budget"], "scale": cell["tuned_at"]}
    return wanted.items() <= (other.get("cell") or {}).items()


def hparams_of_started(trials: Sequence[Path]) -> dict[str, Any]:
    """The hparams that the started ones among a search's trials share. Empty if there is none."""
    started = [trial for trial in map(TrialDirectory, trials) if trial.metadata_file.exists()]
    first, *others = [flatten(migrate_hparams(trial.read_hparams())) for trial in started] or [{}]
    return {k: v for k, v in first.items() if all(k in one and one[k] == v for one in others)}


def hparams_of_preset(preset: str, chosen: Mapping[str, Any], is_text: bool) -> dict[str, Any]:
    """What `auto` or `default` fixed, given the hparams `chosen` by the file and its recipe."""
    optimizer = chosen["optimizer"]
    schedule = "warmup_stable_decay_warmup" if preset == "auto" else "cosine_warmup"
    if "schedulefree" in optimizer.lower().replace("_", ""):
        schedule = "constant_warmup"
    fixed = {"lr_hparams.schedule": schedule, "l2_decay_factor": None, **_FORMS.get(optimizer, {})}
    if schedule == "warmup_stable_decay_warmup":
        fixed["lr_hparams.cooldown_fraction"] = 0.6
    is_clipped = chosen.get("grad_clip") or chosen.get("adaptive_grad_clip")
    if preset == "auto" and is_text and not is_clipped:
        fixed["grad_clip"] = 1.0
    if preset == "auto" and not chosen.get("weight_decay_exclude"):
        fixed["weight_decay_exclude"] = ["role:bias", "role:scale"]
    return fixed
