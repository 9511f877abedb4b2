"""Refuses a trial that cannot fit in a device's memory, before anything large is allocated.

The checks count only what the trial certainly needs, so none refuses one that would fit.
"""

import functools
import math
import warnings
from typing import Any

import jax

from benchharness.errors import InputError
from benchharness.hyperparameters.config import Choice
from benchharness.params.paths import Tree, by_path
from benchharness.registry.signature import REQUIRED
from benchharness.runtime import devices, memory
from benchharness.training.initial_state import state_template
from benchharness.training.setup import TrialSetup
from benchharness.training.step.state import with_shardings

_LARGE_EXAMPLE = 2**24
_WORTH_SHARDING = 1e7


class TooLargeError(InputError):
    """In a study, only the trial that raises this fails."""


def check_examples_fit(setup: TrialSetup) -> None:
    """The other checks read one example, so a large one is first counted at a byte a value."""
    shape, size = setup.dataset.spec.input_shape, setup.config.training.batch_size
    if math.prod(shape) > _LARGE_EXAMPLE:
        count = size // devices.mesh().size if setup.num_steps else 1
        hparams = " or ".join(
            [*_sizes(setup.config.dataset, changed=True), f"batch_size ({size:,})"]
        )
        _check(math.prod(shape) * count, f"inputs of shape {shape} alone", f"Lower {hparams}.")


def check_fits_by_shapes(setup: TrialSetup) -> None:
    """Takes no longer for a huge model or batch, whose step may be too large even to trace."""
    workload, training = setup.workload, setup.config.training
    params = bytes_of(with_shardings(workload.abstract_model.params, workload.layout))
    state_advice = _model_advice(setup)
    if workload.layout.shards < devices.mesh().size:
        state_advice += " Or divide the state among the devices, with param_shards: all."
    _check(params, "its parameters", state_advice)
    state = bytes_of(state_template(setup))
    _check(state, "its parameters and optimizer state", state_advice)
    if setup.num_steps:
        batches = bytes_of(workload.example) * training.examples_per_step // devices.mesh().size
        key = "total_accumulated_batch_size" if training.batches_per_step > 1 else "batch_size"
        advice = f"Lower {key} ({training.examples_per_step:,})."
        _check(batches, "one step's data", advice)
        _check(state + batches, "its state and one step's data", f"{advice} {_model_advice(setup)}")


def warn_of_unsharded_state(setup: TrialSetup) -> None:
    if (shards := setup.workload.layout.shards) == 1:
        return
    state = by_path(state_template(setup))
    whole = {path: leaf for path, leaf in state.items() if leaf.sharding.is_fully_replicated}
    if bytes_of(whole) > max(bytes_of(state) / 2, _WORTH_SHARDING):
        path = max(whole, key=lambda path: whole[path].size)
        warnings.warn(
            f"{_gigabytes(bytes_of(whole))} of the state stays replicated, as no axis divides into "
            f"{shards} shards. The largest such tensor is {path}, of shape {whole[path].shape}."
        )


def check_step_fits(setup: TrialSetup, executable: Any) -> None:
    advice = (
        f"Lower batch_size ({setup.config.training.batch_size:,}): total_accumulated_batch_size "
        f"can keep the examples of a step. {_model_advice(setup)}"
    )
    if setup.config.training.remat == "none":
        advice += " For a model made of blocks, remat: layer keeps fewer activations."
    _check_executable(executable, "a step", advice)


def check_evaluation_fits(executable: Any) -> None:
    _check_executable(executable, "evaluating a batch", "Lower eval_batch_size.")


@functools.lru_cache(16)
def needed_by(executable: Any) -> int:
    """In bytes, by the compiler's own account; or 0 if it gives none."""
    if (sizes := executable.memory_analysis()) is None:
        return 0
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def _check_executable(executable: Any, what: str, advice: str) -> None:
    if (needed := needed_by(executable)) > memory.device_bytes():
        scratch = _gigabytes(executable.memory_analysis().temp_size_in_bytes)
        _check(needed, f"{what} ({scratch} of it for activations)", advice)


def _check(needed: int, what: str, advice: str) -> None:
    if needed > (limit := memory.device_bytes()):
        raise TooLargeError(
            f"this trial needs {_gigabytes(needed)} of memory for {what}, and each device has "
            f"{_gigabytes(limit)}. {advice} ({memory.LIMIT_VARIABLE} sets the limit)"
        )


def _model_advice(setup: TrialSetup) -> str:
    """Names the sizes that the user has changed, or else all the model's."""
    model, dataset = setup.config.model, setup.config.dataset
    changed = _sizes(model, changed=True) + _sizes(dataset, changed=True)
    sizes = changed or _sizes(model, changed=False)
    tensors = by_path(setup.workload.abstract_model.params)
    if not tensors:
        return ""
    largest = max(tensors, key=lambda path: tensors[path].size)
    hparams = " or ".join(sizes) or "the model's size"
    return f"The largest tensor is {largest}, of shape {tensors[largest].shape}: lower {hparams}."


def _sizes(choice: Choice, changed: bool) -> list[str]:
    """The integer hparams that the user has changed, or else the others, with their values."""
    return [
        f"{key} ({list(value) if type(value) is tuple else value})"
        for key, value in choice.hparams.items()
        if type(value) is int or (type(value) is tuple and {*map(type, value)} == {int})
        if changed == (choice.component.schema[key].default not in (value, REQUIRED))
    ]


def bytes_of(tree: Tree) -> int:
    """On one device."""

    def size(leaf: Any) -> int:
        sharding = getattr(leaf, "sharding", None)
        shape = sharding.shard_shape(leaf.shape) if sharding else leaf.shape
        return math.prod(shape) * leaf.dtype.itemsize

    return sum(map(size, jax.tree.leaves(tree)))


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
