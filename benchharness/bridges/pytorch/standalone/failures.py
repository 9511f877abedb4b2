"""Tells a wrong setting, and a numerical failure, from a fault in an optimizer's code."""

import re

_NUMERICAL = re.compile(
    r"\b(nans?|infs?|infinit[ey]|(non-?|not )finite|overflow|singular(?! val)|ill-conditioned"
    r"|not positive.definite|(not|to) converge)\b",
    re.IGNORECASE,
)


class Refusal(ValueError):
    """The optimizer would not run as asked. The message names the cause and the way out."""


def is_numerical(error: BaseException | None) -> bool:
    """Whether it, or an error that led to it, comes of the values that training has reached."""
    while error:
        # By name, since PyTorch and NumPy each have their own.
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if any(kind.endswith("LinAlgError") for kind in kinds):
            return True
        if isinstance(error, ArithmeticError) and not isinstance(error, ZeroDivisionError):
            return True
        may_say_so = isinstance(error, ValueError | RuntimeError | AssertionError)
        if may_say_so and _NUMERICAL.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False
