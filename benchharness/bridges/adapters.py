"""Connects the bridges to the registry of optimizers. Importing it imports no other framework."""

from collections.abc import Callable
from typing import Any

from benchharness.bridges import files
from benchharness.bridges.algoperf.hparams import adapt_submission
from benchharness.bridges.algoperf.loading import submission_of
from benchharness.bridges.optax_functions import adapt_function
from benchharness.bridges.optax_library import OPTAX
from benchharness.bridges.pytorch import classes
from benchharness.registry import optimizers
from benchharness.registry.table import Adapted


def _adapt(function: Callable[..., Any]) -> Adapted:
    if classes.builds_torch_optimizer(function):
        return classes.adapt(function)
    if submission := submission_of(function):
        return adapt_submission(function, submission)
    return adapt_function(function)


optimizers.adapt_with(_adapt)
optimizers.look_in_files(files)
optimizers.add_library("optax", OPTAX)
optimizers.add_library(classes.LIBRARY_NAME, classes.LIBRARY)
