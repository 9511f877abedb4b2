"""A command's output in a file, which a flood cannot grow without bound."""

import collections
from pathlib import Path

from benchharness.storage.files import writing

_HEAD_BYTES, _TAIL_BYTES, _LINES_SHOWN = 2**23, 2**20, 20


class Log:
    """It keeps the start of a long output, and its end."""

    def __init__(self, path: Path) -> None:
        self._path, self._size, self._held = path, 0, 0
        self._tail: collections.deque[bytes] = collections.deque()
        with writing(path):
            path.write_bytes(b"")

    def write(self, content: bytes) -> None:
        if self._size < _HEAD_BYTES:
            self._append(content[: _HEAD_BYTES - self._size])
        self._size, self._held = self._size + len(content), self._held + len(content)
        self._tail.append(content)
        while self._held - len(self._tail[0]) > _TAIL_BYTES:
            self._held -= len(self._tail.popleft())

    def close(self) -> None:
        if (rest := self._size - _HEAD_BYTES) > 0:
            tail = b"".join(self._tail)[-rest:]
            gap = f"\n[{rest - len(tail):,} bytes left out]\n" if rest > len(tail) else ""
            self._append(gap.encode() + tail)

    @property
    def end(self) -> str:
        """Its last lines, to follow a sentence."""
        lines = b"".join(self._tail).decode(errors="replace").splitlines()
        last = [line[-500:] for line in lines if line.strip()][-_LINES_SHOWN:]
        return "\n".join(["Its output ends:", *last]) if last else "It printed nothing."

    def _append(self, content: bytes) -> None:
        with writing(self._path), self._path.open("ab") as file:
            file.write(content)
