"""The share of a machine in which a command's trial runs, beside others."""

import contextvars
import dataclasses
import threading
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Slot:
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The variables that confine a command to its devices and threads."""
    is_cancelled: threading.Event = dataclasses.field(default_factory=threading.Event)


SLOT = contextvars.ContextVar("slot", default=Slot())  # noqa: B039
"""That of the present thread. By default, all that the process has."""
