"""The errors that users see."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A flag, hparam, file or directory is wrong. The message says which, and what to do."""


class TrainingDivergedError(RuntimeError):
    """The objective, its gradient or the parameters stopped being finite."""


def suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the nearest valid name, or "" if none is near."""
    by_folded = {valid.casefold(): valid for valid in valid_names}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]}?" if nearest else ""
