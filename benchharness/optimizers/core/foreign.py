"""Runs an optimizer that is not built in, so that its failures name their place."""

import contextlib
import functools
from collections.abc import Iterator

import jax

from benchharness.errors import InputError, blaming, describe_failure
from benchharness.optimizers.core.extra_args import call_with_accepted
from benchharness.optimizers.core.protocol import Optimizer


@contextlib.contextmanager
def blaming_optimizer(name: str) -> Iterator[None]:
    with blaming(f"the optimizer {name}"):
        try:
            yield
        except jax.errors.ConcretizationTypeError as error:
            raise InputError(
                f"the optimizer {name} uses a traced value, such as the learning rate, as a Python "
                f"number: {describe_failure(error)}"
            ) from error


def guarded(inner: Optimizer, name: str) -> Optimizer:
    """`inner`, which gets only the extra arguments that it takes, and is blamed for its errors."""
    guard = blaming_optimizer(name)
    update = functools.partial(call_with_accepted, inner.update)
    optimizer = Optimizer(guard(inner.init), guard(update))
    for method in ("eval_params", "precondition", "group_names"):
        if own := getattr(inner, method):
            setattr(optimizer, method, guard(own))
    return optimizer
