"""Makes a command's output name a bucket's files by their URLs, and not by their copies."""

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from benchharness.storage.buckets.folders import with_urls


class _WithUrls:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(with_urls(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def showing_urls(argv: Sequence[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if any(re.search(r"(gs|s3):/|flagfile", argument) for argument in argv):
            stack.enter_context(contextlib.redirect_stdout(_WithUrls(sys.stdout)))
            stack.enter_context(contextlib.redirect_stderr(_WithUrls(sys.stderr)))
        yield
