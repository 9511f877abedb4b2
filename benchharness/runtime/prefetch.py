"""Reads streamed batches in threads, ahead of their use."""

import collections
import itertools
from collections.abc import Callable, Generator
from typing import Any

from benchharness.params.paths import Tree
from benchharness.runtime.devices import available_cores
from benchharness.training.options import RunOptions

_MAX_AUTOMATIC_THREADS = 16


def load_grain() -> Any:
    """The import is slow: call this before starting a clock."""
    import grain

    return grain


def prefetched(
    read: Callable[[int], Tree],
    to_device: Callable[[Tree], Tree],
    numbers: range,
    options: RunOptions,
) -> Generator[Tree]:
    """Yields `to_device(read(number))` in order. Close it to end the threads."""
    grain = load_grain()

    threads = options.num_tf_data_map_parallel_calls
    if threads < 0:
        threads = min(available_cores(), _MAX_AUTOMATIC_THREADS)
    ahead = threads + 2 if options.num_tf_data_prefetches < 0 else options.num_tf_data_prefetches
    settings = grain.ReadOptions(num_threads=min(threads, ahead), prefetch_buffer_size=ahead)
    dataset = grain.MapDataset.range(numbers.start, numbers.stop).map(read)
    batches = iter(dataset.to_iter_dataset(settings))
    try:
        on_device = map(to_device, batches)
        queue = collections.deque(itertools.islice(on_device, abs(options.num_device_prefetches)))
        for batch in on_device:
            queue.append(batch)
            yield queue.popleft()
        yield from queue
    finally:
        batches.close()
