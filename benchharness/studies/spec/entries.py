"""What the workloads, algorithms and initializers of a study file are all read with."""

from typing import Any

from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.hyperparameters.values import convert
from benchharness.storage.files import to_json
from benchharness.studies.spec import scaling

UNDER_A_WORKLOAD = " It goes under a workload."
UNDER_AN_ALGORITHM = " It goes under an algorithm."
_FOR_ALL = (
    *("search", "selection", "prune", "num_trials", "max_trials", "baseline", "precision"),
    *("sensitivity", "tuning_curve"),
)


def read_settings(entry: Any, known: tuple[str, ...], key: str) -> dict[str, Any]:
    """Refuses unknown keys, and drops null values so that the defaults apply."""
    settings = convert({} if entry is None else entry, dict, key)
    for name in settings:
        if name not in known:
            # Do not suggest `initializer` for `optimizer`, or `eval_batch_size` for `batch_size`.
            is_hparam = name == "optimizer" or name in TrainingHparams.__dataclass_fields__
            hint = "" if is_hparam else suggestion(name, known)
            if name in _FOR_ALL:
                hint = " It goes at the top of the file, since it is the same for all algorithms."
            elif name in scaling.KEYS:
                hint = UNDER_A_WORKLOAD
            elif name == "ablations":
                hint = UNDER_AN_ALGORITHM
            hint = hint or " Hparams go under hparam_overrides."
            raise InputError(f"{key}.{name} is not a known key.{hint}")
    return {name: value for name, value in settings.items() if value is not None}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else to_json(value, indent=None)
