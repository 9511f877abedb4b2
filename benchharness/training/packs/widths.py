"""Which trials can share a pack, and how many.

A width follows from the device and the model alone, never from how many trials are left, since
it may change how a lane rounds.
"""

from typing import Any, Literal

from benchharness.hyperparameters.values import to_plain
from benchharness.runtime import devices, memory
from benchharness.training.evaluation.evaluator import Evaluator
from benchharness.training.initial_state import state_template
from benchharness.training.packs import programs
from benchharness.training.setup import TrialSetup
from benchharness.training.steppers.feed import data_shapes
from benchharness.training.trial.memory import bytes_of, needed_by

_ON_CPU, _ON_ACCELERATOR = (16, 2**25), (64, 2**30)
"""For `auto`: the most lanes, and the most bytes of their states. A larger model gains nothing."""
_SHARE_OF_MEMORY = 0.5
TIMINGS = ("train_time", "eval_time", "train_steps_per_sec", "overall_steps_per_sec")
"""The columns in which a lane differs from the same trial alone."""


def why_alone(setup: TrialSetup) -> str | None:
    """Why this trial cannot run in a pack, or None."""
    workload, options = setup.workload, setup.options
    reasons = {
        "it takes no steps": lambda: not setup.num_steps,
        "its optimizer is driven from the host": lambda: setup.config.optimizer.component.bridge,
        "it runs on several devices": lambda: devices.mesh().size > 1,
        "its data is streamed": lambda: not workload.train_split.training_arrays,
        "a CPU is slow to run convolutions in a pack": lambda: workload.loops_are_slow,
        "it has a teacher": lambda: workload.training.teacher_checkpoint,
        "max_train_secs needs its own times": lambda: options.max_train_secs,
        "early stopping needs its own times": lambda: options.early_stopping_target_name in TIMINGS,
        "it is profiled": lambda: options.profile_steps,
    }
    return next((reason for reason, holds in reasons.items() if holds()), None)


def program_of(setup: TrialSetup) -> Any:
    """What is compiled in, as JSON. Trials that agree in it and in their data can share a pack."""
    config = setup.config
    choices = config.model, config.dataset, config.loss, config.metrics, setup.step_spec.optimizer
    static = [(choice.name, choice.hparams) for choice in choices]
    return to_plain([static, setup.workload.training, config.sizes, setup.options])


def planned_width(setup: TrialSetup, wanted: int | Literal["auto"]) -> int:
    """Without compiling. `fitting_width` may yet lower it."""
    state = max(bytes_of(state_template(setup)), 1)
    if wanted == "auto":
        lanes, budget = _ON_ACCELERATOR if programs.has_accelerator() else _ON_CPU
        wanted = min(lanes, budget // state)
    return max(int(min(wanted, _SHARE_OF_MEMORY * memory.device_bytes() // state)), 1)


def fitting_width(setup: TrialSetup, width: int) -> int:
    """Halves `width` until the compiler's account of the pack's memory fits."""
    # All groups read one copy of the training data, and of each split's batch.
    data = bytes_of(data_shapes(setup.workload))
    batches = {split: bytes_of(x) for split, x in Evaluator.of(setup).batch_shapes.items()}
    room = _SHARE_OF_MEMORY * memory.device_bytes() - data - max(batches.values(), default=0)
    while width > 1:
        compiled = programs.Programs(setup, width)
        states = compiled.group_width * bytes_of(state_template(setup))
        needed = [needed_by(compiled.steps) - data]
        needed += [
            states + needed_by(compiled.measure[split]) - batches[split] for split in batches
        ]
        if compiled.num_groups * max(needed) <= room:
            break
        width //= 2
    return width
