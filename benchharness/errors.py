"""The errors that users see."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A flag, hparam, file or directory is wrong. The message says which, and how to fix it.

    It is a `ValueError`.

    Example:
        >>> try:
        ...     bh.build_hparams(hparam_overrides={"batch_size": 0})
        ... except bh.InputError as error:
        ...     print(error)
        batch_size must be above 0, not 0.
    """


class TrainingDivergedError(RuntimeError):
    """The objective, its gradient or the parameters became NaN or infinite.

    It is a `RuntimeError`, raised while you iterate over the reports of `train`.

    Example:
        >>> hps = bh.build_hparams(hparam_overrides={"lr_hparams.base_lr": 1e30})
        >>> try:
        ...     reports = list(bh.train(hps, "runs/too_fast/1", num_train_steps=10))
        ... except bh.TrainingDivergedError:
        ...     print("diverged")
        diverged
    """


def suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the nearest valid name, or "" if none is near."""
    by_folded = {valid.casefold(): valid for valid in valid_names}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]}?" if nearest else ""
