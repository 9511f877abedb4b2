"""HOLD delays the sharded save of step 10 until step 15 is reported. FULL_FROM_SAVE fails one."""

import errno
import itertools
import os
import threading

from benchharness.storage import shards
from benchharness.training.trial.recorder import Recorder

reported, saves = threading.Event(), itertools.count(1)
write_pieces, record = shards.write_pieces, Recorder.record


def write_later(checkpoint, pieces):
    if next(saves) == int(os.environ.get("FULL_FROM_SAVE", 0)):
        raise OSError(errno.ENOSPC, "full")
    if "HOLD" in os.environ and any(p.path == "/step" and p.values == 10 for p in pieces):
        assert reported.wait(60), "training waited for the save"
    write_pieces(checkpoint, pieces)


def record_and_tell(self, report):
    record(self, report)
    if report["global_step"] == 15:
        reported.set()


shards.write_pieces, Recorder.record = write_later, record_and_tell
