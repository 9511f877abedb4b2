"""What a report measures: the evaluation's metrics and the callbacks' values."""

from pathlib import Path

from benchharness.params.paths import by_path
from benchharness.training.evaluation.class_check import check_has_two_classes
from benchharness.training.evaluation.evaluator import Evaluator
from benchharness.training.initial_state import state_template
from benchharness.training.setup import TrialSetup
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
        self.evaluator, self.callbacks = Evaluator.of(setup), Callbacks(setup, directory)
        self.layer_norms = [path[1:] for path in by_path(state_template(setup).tally.layer_norms)]
        self.columns = [*_OWN_COLUMNS, *self.evaluator.columns, *self.layer_norms]
        self.callback_prefixes = self.callbacks.prefixes
        for executable in self.evaluator.executables.values():
            check_evaluation_fits(executable)
        check_has_two_classes(setup, self.evaluator.examples, self.columns)
        Stopping(setup.options).check_target(self.columns, self.callback_prefixes)
