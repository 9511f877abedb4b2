"""How a study runs one of its trials, where that differs from `train`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchharness.training.packs.pack import Pack


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """The default is a trial on its own.

    Attributes:
        spares_last_save: Whether a trial that has not saved by its end does without a checkpoint.
        is_hopeless: Whether to give the trial up after this report, which is already written.
    """

    pack: "Pack | None" = None
    spares_last_save: bool = False
    is_hopeless: Callable[[Mapping[str, Any]], bool] = lambda report: False
