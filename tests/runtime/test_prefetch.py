import itertools
import threading

import pytest

from benchharness.runtime.prefetch import prefetched


@pytest.mark.parametrize("settings", list(itertools.product((-1, 0, 3), repeat=3)), ids=str)
def test_batches_come_in_order_with_any_settings(settings):
    batches = prefetched(lambda n: n * n, str, range(3, 20), *settings)
    assert list(batches) == [str(n * n) for n in range(3, 20)]


def test_threads_read_at_the_same_time_and_only_a_little_ahead():
    together, read = threading.Barrier(2, timeout=60), []

    def slow(number):
        if number < 2:
            together.wait()
        read.append(number)

    batches = prefetched(slow, str, range(10**9), threads=2, on_host=4, on_device=1)
    next(batches)
    batches.close()
    assert max(read) <= 5


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(prefetched(lambda n: 1 / (n - 5), str, range(10)))
