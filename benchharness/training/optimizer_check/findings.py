"""Runs the checks in order, and says what each found."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax

from benchharness.errors import InputError, describe_failure
from benchharness.hyperparameters.config import Config
from benchharness.runtime import devices
from benchharness.training.optimizer_check.effects import Searched, check_effects
from benchharness.training.optimizer_check.quadratic import SMALL_RATE, Failure, Problem, Shapes

_BASIC_SHAPES: Shapes = {"kernel": (6, 4), "bias": (4,)}
_OTHER_SHAPES: dict[str, Shapes] = {
    "takes scalars": {"gain": ()},
    "takes 4-D kernels": {"filter": (3, 3, 2, 4)},
}
_OTHER_ROLES: Shapes = {"embedding": (6, 4), "head/kernel": (6, 4)}


@dataclasses.dataclass(frozen=True)
class Finding:
    claim: str
    passed: bool
    detail: str


def check_optimizer(config: Config, searched: Searched) -> Iterator[Finding]:
    """Yields each finding as it is made. It stops at a failure that the rest would only repeat."""
    problem_type = _problem_type(config)
    shapes = dict(_BASIC_SHAPES)
    yield (finding := _attempt("compiles", problem_type(config, shapes).trace))
    if not finding.passed:
        return
    for claim, more in _OTHER_SHAPES.items():
        yield (finding := _attempt(claim, problem_type(config, shapes | more).trace))
        shapes |= more if finding.passed else {}
    problem = problem_type(config, shapes)
    yield (finding := _attempt("keeps its shapes and dtypes", problem.keeps_shapes))
    if not finding.passed:
        return
    if is_driven_whole := getattr(problem, "is_driven_whole", None):
        yield _attempt("has no part that is never reached", is_driven_whole)
    yield _attempt("survives zero gradients", lambda: problem.survives(SMALL_RATE, 0.0))
    yield _attempt("survives a rate of 0", lambda: problem.survives(0.0, 1.0))
    yield _attempt("resumes exactly", problem.resumes)
    yield _attempt("descends on a quadratic", problem.descends)
    problem_of = functools.partial(problem_type, shapes=shapes | _OTHER_ROLES)
    yield _attempt("uses each searched hparam", lambda: check_effects(problem_of, config, searched))


def _problem_type(config: Config) -> type[Problem]:
    if config.optimizer.component.bridge == "PyTorch":
        from benchharness.training.optimizer_check.pytorch import TorchProblem

        return TorchProblem
    return Problem


def _attempt(claim: str, check: Callable[[], str | None]) -> Finding:
    try:
        with jax.set_mesh(devices.mesh()):
            return Finding(claim, True, check() or "")
    except Failure as failure:
        return Finding(claim, False, str(failure))
    except Exception as error:
        return Finding(claim, False, _explain(error))


def _explain(error: Exception) -> str:
    if isinstance(error, InputError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # The optimizer's own.
    explanation = describe_failure(error)
    if isinstance(error, jax.errors.JAXTypeError):
        hint = " The rate is always traced, and so are float hparams with traceable=True."
        message = str(error).partition("\n")[0]
        return explanation.replace(message, message + hint, 1)
    return explanation
