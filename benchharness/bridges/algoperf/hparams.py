"""Divides a trial's hparams between the harness and a submission, which owns its whole step."""

import collections
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from benchharness.bridges.algoperf.loading import BRIDGE, Submission
from benchharness.errors import InputError, blaming
from benchharness.hyperparameters.config import FLAT_TABLES, Config
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.hyperparameters.values import to_plain
from benchharness.registry.table import Adapted

_APPLIED = {
    "batch_size",
    "deterministic",
    "ema_decay",
    "ema_warmup",
    "layer_rescale_factors",
    "model_dtype",
    "num_epochs",
    "param_roles",
    "rng_seed",
    "teacher_checkpoint",
}
"""Any other hparam of the trainer must be off, so a new one is refused until it is listed here."""

_QUALIFIERS = {"adaptive_grad_clip_exclude", "l2_decay_params", "l2_decay_rank_threshold"}
"""These do nothing unless a refused hparam is set."""

_RATE = {"schedule": "constant", "base_lr": 0.1}

_WORKLOAD_NAMES: dict[Any, str] = {
    "cifar10": "cifar",
    "criteo1tb": "criteo1tb",
    "ogbg_molpcba": "ogbg",
    "translate_wmt": "wmt",
    ("librispeech", "conformer"): "librispeech_conformer",
    ("librispeech", "deepspeech"): "librispeech_deepspeech",
    ("text", "llama"): "finewebedu_lm",
    ("imagenet", "resnet"): "imagenet_resnet",
    ("imagenet", "vit"): "imagenet_vit",
}


def adapt_submission(function: Callable[..., Any], submission: Submission) -> Adapted:
    def suggests(chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Cancels what a model or dataset suggests for the step, and adds the batch size."""
        size = _batch_size(submission, chosen["dataset"], chosen["model"])
        return _off() | {"lr_hparams": _RATE} | ({"batch_size": size} if size else {})

    return Adapted(function, BRIDGE, takes_any=True, suggests=suggests)


def key_in_search_space(key: str) -> str:
    """AlgoPerf's files name a submission's hparams without `opt_hparams.`."""
    is_ours = "." in key or key in {*_APPLIED, *FLAT_TABLES, "optimizer"}
    return key if is_ours else f"opt_hparams.{key}"


def check_applicable(submission: Submission, config: Config) -> None:
    training, name = config.training, submission.name
    values = to_plain(vars(training))
    if training.batches_per_step == 1:
        values["total_accumulated_batch_size"] = None
    if not training.quantization.is_on:
        values["quantization"] = _off()["quantization"]
    refused = {key: off for key, off in _off().items() if values[key] not in (off, off or 0)}
    if "quantization" in refused:  # It needs the step, which `model_fn` is not given.
        refused["quantization"] = {"weight_bits": None, "activation_bits": None, "exceptions": []}
    if training.model_dtype == "float16":  # It needs loss scaling.
        refused["model_dtype"] = "bfloat16"
    if config.schedule.name != _RATE["schedule"]:
        refused["lr_hparams.schedule"] = _RATE["schedule"]
    if config.rate_scaling.scale_by_batch_size:
        refused["lr_hparams.scale_by_batch_size"] = None
    if refused:
        raise InputError(
            f"the submission {name} takes its whole step itself, so {', '.join(refused)} cannot "
            f"apply. Override with {json.dumps(refused)}, and give the submission's own hparams "
            "under opt_hparams."
        )
    if config.schedule.hparams["base_lr"] != _RATE["base_lr"]:
        warnings.warn(f"lr_hparams.base_lr has no effect: the submission {name} sets its own rate.")
    size = _batch_size(submission, config.dataset.name, config.model.name)
    if size and size != training.batch_size:
        warnings.warn(
            f"batch_size is {training.batch_size}, though the submission {name} asks for {size}."
        )


class Hyperparameters:
    """Notes which hparams a submission reads.

    Attributes:
        value: What AlgoPerf passes: a named tuple, or None for a submission that is not tuned.
    """

    def __init__(self, given: Mapping[str, Any], owner: str) -> None:
        self._unread, self._owner = set(given), owner
        unread = self._unread
        try:
            fields: Any = collections.namedtuple("Hyperparameters", given)  # type: ignore[misc]
        except ValueError as error:
            raise InputError(f"opt_hparams has a name that {owner} cannot read: {error}.") from None

        class OptHparams(fields):
            def __getattribute__(self, name: str) -> Any:
                unread.discard(name)
                return super().__getattribute__(name)

            def __iter__(self) -> Iterator[Any]:  # As in `_asdict` and `_replace`.
                unread.clear()
                return super().__iter__()

        self.value = OptHparams(**given) if given else None

    def missing_in(self, error: Exception) -> str | None:
        """The hparam that was not given, if reading one caused `error`."""
        is_ours = isinstance(error, AttributeError) and type(error.obj) is type(self.value)
        return getattr(error, "name", None) if is_ours else None

    def warn_of_unread(self) -> None:
        if self._unread:
            keys = ", ".join(f"opt_hparams.{key}" for key in sorted(self._unread))
            warnings.warn(f"the submission {self._owner} has not read {keys}.")
            self._unread.clear()


def _off() -> dict[str, Any]:
    defaults = to_plain(vars(TrainingHparams()))
    return {key: value for key, value in defaults.items() if key not in _APPLIED | _QUALIFIERS}


def _batch_size(submission: Submission, dataset: str, model: str) -> int | None:
    """None for a workload that the submission does not know."""
    if not hasattr(submission.module, "get_batch_size"):
        return None
    workload = _WORKLOAD_NAMES.get((dataset, model)) or _WORKLOAD_NAMES.get(dataset, dataset)
    with blaming(f"get_batch_size of the submission {submission.name}"):
        try:
            return submission.module.get_batch_size(workload)
        except (KeyError, NotImplementedError, ValueError):
            return None
