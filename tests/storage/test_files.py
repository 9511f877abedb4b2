"""Atomic writes from several writers."""

import os
import threading
from concurrent import futures

from benchharness.storage.files import write_atomically


def test_writers_with_one_process_id_do_not_share_a_staged_file(tmp_path, monkeypatch):
    """As shards on different hosts or in containers may have. Threads stand in for them."""
    both_have_written = threading.Barrier(2, timeout=60)
    monkeypatch.setattr(os, "fsync", lambda descriptor: both_have_written.wait())
    monkeypatch.setattr("benchharness.storage.files.sync", lambda folder: None)
    file, contents = tmp_path / "study.json", ["short", "a longer plan"]
    with futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(write_atomically, [file, file], contents))
    assert file.read_text() in contents
    assert list(tmp_path.iterdir()) == [file]
