"""The study that `compare` runs, as the keys of a study file."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchharness.comparing.candidates import algorithms_of, read_entrants
from benchharness.comparing.design import Derived, Design
from benchharness.engines.trainer import workload_keys
from benchharness.errors import InputError
from benchharness.hyperparameters.building import build_hparams
from benchharness.hyperparameters.config import read_config
from benchharness.hyperparameters.values import to_plain
from benchharness.plan.fields import read_layer
from benchharness.plan.manifest import MAX_SPEEDUP
from benchharness.registry import plugins
from benchharness.training.evaluation.evaluator import Evaluator
from benchharness.training.options import RunOptions, read_options
from benchharness.training.setup import TrialSetup

WORKLOAD_KEYS = ("hparam_overrides", *workload_keys.KEYS)
_CHOICES = ("model", "dataset", "hparam_file")
_SMALL_MODEL = {"width": 32, "num_layers": 1, "head_dim": 16, "mlp_dim": 64}
_SMALL_BATCHES = {"max_target_length": 32, "batch_size": 8}
_SMALL_RUN = {"num_train_steps": 120, "eval_batch_size": 256, "eval_num_batches": 1}


def derive(candidates: Sequence[str], design: Design, given: Mapping[str, Any]) -> Derived:
    """`given` has the keywords of `build_hparams` and `train`. Paths become absolute."""
    named = [_absolute(str(source)) for source in read_options(_only(given, "plugin")).plugin]
    plugins.load_plugins(named)
    entrants = read_entrants([str(design.baseline), *candidates])
    workload, setup = _workload({key: given[key] for key in given if key != "plugin"})
    if metric := design.target_metric or _other_loss(setup):
        workload["target"] = {"metric": metric}
    sources = [*named, *(str(entrant.file) for entrant in entrants if entrant.file)]
    document: dict[str, Any] = {
        "plugins": list(dict.fromkeys(sources)),
        "baseline": entrants[0].label,
        **design.study_keys,
        "pack": "auto",
        "keep_checkpoints": "selected",
        "workloads": {setup.config.dataset.name: workload},
        "algorithms": algorithms_of(entrants, design, setup.config.to_dict()),
    }
    code = [file.content.hex() for file in plugins.source_files(document["plugins"])]
    roles, config = setup.workload.roles.items(), setup.config
    tensors = [(path, tensor.role, math.prod(tensor.shape)) for path, tensor in roles]
    return Derived(
        {key: value for key, value in document.items() if value != []},
        [code, setup.dataset.fingerprint, to_plain(config.to_dict()), [e.points for e in entrants]],
        (f"{config.model.name} on {config.dataset.name}", tensors),
    )


def _workload(given: dict[str, Any]) -> tuple[dict[str, Any], TrialSetup]:
    overrides = read_layer(given.pop("hparam_overrides", {}), "hparam_overrides", Path.cwd())
    if not any(key in given or key in overrides for key in _CHOICES):
        dataset = "text" if "data_dir" in given else "python_source"
        length = _SMALL_RUN.keys() - ({"num_train_steps"} if "num_epochs" in overrides else set())
        given = {"model": "llama", "dataset": dataset} | _only(_SMALL_RUN, *length) | given
        overrides = _SMALL_MODEL | _SMALL_BATCHES | overrides
    if "hparam_file" in given and Path(given["hparam_file"]).is_file():
        given["hparam_file"] = str(Path(given["hparam_file"]).absolute())
    keywords = _only(given, *RunOptions.__dataclass_fields__)
    options, chosen = read_options(keywords), {k: given[k] for k in given if k not in keywords}
    config = read_config(build_hparams(**chosen, hparam_overrides=overrides))
    # The trials may run elsewhere, on more devices.
    setup = TrialSetup.for_training(config.with_training(param_shards=1), options)
    if not (budget := setup.num_steps):
        raise InputError("num_train_steps must be 1 or more.")
    # Only final values count, and a small model's evaluation costs as much as many steps.
    sparing = {"eval_frequency": MAX_SPEEDUP * budget, "eval_train_num_batches": 0}
    checked = {key: getattr(options, key) for key in keywords if key != "num_train_steps"}
    workload = {
        **chosen,
        "hparam_overrides": overrides,
        **sparing,
        **checked,
        "budgets": [budget],
        "baseline_budgets": "auto",
    }
    return to_plain(workload), setup


def _other_loss(setup: TrialSetup) -> str | None:
    """What to tune on, if the workload has no cross-entropy."""
    columns = [name for name in Evaluator.of(setup).columns if name.startswith("valid/")]
    losses = (name for name in columns if name.endswith(("loss", "cross_entropy", "_error")))
    own = [name for name in columns if name == f"valid/{setup.config.loss.name}"]
    return None if "valid/ce_loss" in columns else next(itertools.chain(own, losses), None)


def _absolute(source: str) -> str:
    return str(Path(source).expanduser().resolve()) if plugins.is_file(source) else source


def _only(given: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: given[key] for key in given if key in keys}
