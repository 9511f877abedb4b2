"""What a report measures: the evaluation's metrics and the callbacks' values."""

from collections.abc import Callable
from pathlib import Path

from benchharness.params.paths import by_path
from benchharness.training.evaluation.class_check import check_has_two_classes
from benchharness.training.evaluation.evaluator import Evaluator
from benchharness.training.initial_state import state_template
from benchharness.training.setup import TrialSetup
from benchharness.training.step.state import TrainState
from benchharness.training.steppers.protocol import Stepper
from benchharness.training.trial.callbacks import Callbacks
from benchharness.training.trial.memory import check_evaluation_fits
from benchharness.training.trial.stopping import Stopping

_OWN_COLUMNS = (
    "global_step",
    "epoch",
    "learning_rate",
    "train_cost",
    "grad_norm",
    "preemption_count",
    "train_time",
    "eval_time",
    "train_steps_per_sec",
    "overall_steps_per_sec",
)


class Reporter:
    """Building one compiles the evaluation, and checks the column that early stopping watches.

    Attributes:
        columns: All but those of callbacks, which name theirs only when they run.
        callback_prefixes: What the columns of callbacks start with.
    """

    def __init__(self, setup: TrialSetup, directory: Path) -> None:
        self._evaluator, self._callbacks = Evaluator(setup), Callbacks(setup, directory)
        for executable in self._evaluator.executables.values():
            check_evaluation_fits(executable)
        norms = [path[1:] for path in by_path(state_template(setup).tally.layer_norms)]
        self.columns = [*_OWN_COLUMNS, *self._evaluator.columns, *norms]
        self.callback_prefixes = self._callbacks.prefixes
        check_has_two_classes(setup, self._evaluator.examples, self.columns)
        Stopping(setup.options).check_target(self.columns, self.callback_prefixes)

    def __call__(
        self, step: int, state: TrainState, stepper: Stepper, between_batches: Callable[[], None]
    ) -> dict[str, float]:
        return self._evaluator(state, stepper, between_batches) | self._callbacks(step, state)
