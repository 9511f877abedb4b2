"""Writes a trial's reports as TensorBoard events."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchharness.storage.files import writing


class EventFile:
    """Writes synchronously, since the thread of `SummaryWriter` dies on a full disk."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._folder = folder
        with writing(folder):
            folder.mkdir(exist_ok=True)
            self._writer = EventsWriter(str(folder.absolute() / "events"))
            # This hides the events that a killed run wrote past its last checkpoint.
            self._add(first_step, session_log=SessionLog(status=SessionLog.START))

    def append(self, report: Mapping[str, float]) -> None:
        from tensorboardX.summary import scalar

        with writing(self._folder):
            for column, value in report.items():
                if column != "global_step" and math.isfinite(value):
                    self._add(int(report["global_step"]), summary=scalar(column, value))
            self._writer.flush()

    def close(self) -> None:
        with writing(self._folder):
            self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
