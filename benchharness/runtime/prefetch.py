"""Reads streamed batches in threads, ahead of their use."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from benchharness.params.paths import Tree
from benchharness.runtime.devices import available_cores

_MAX_AUTOMATIC_THREADS = 16


def prefetched(
    read: Callable[[int], Tree],
    to_device: Callable[[Tree], Tree],
    numbers: range,
    threads: int = -1,
    on_host: int = -1,
    on_device: int = -1,
) -> Generator[Tree]:
    """Yields `to_device(read(number))` in order. Close it to end the threads.

    `on_host` and `on_device` are the sizes of the two buffers. -1 chooses automatically.
    """
    if threads < 0:
        threads = min(available_cores(), _MAX_AUTOMATIC_THREADS)
    if on_host < 0:
        on_host = threads + 2
    if on_device < 0:
        on_device = 1
    pool = ThreadPoolExecutor(max(threads, 1))
    futures = _buffered((pool.submit(read, number) for number in numbers), on_host)
    batches = map(Future.result, futures) if threads and on_host else map(read, numbers)
    try:
        yield from _buffered(map(to_device, batches), on_device)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _buffered(items: Iterator[Tree], size: int) -> Iterator[Tree]:
    queue = collections.deque(itertools.islice(items, size))
    for item in items:
        queue.append(item)
        yield queue.popleft()
    yield from queue
