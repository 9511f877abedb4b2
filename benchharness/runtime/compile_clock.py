"""Measures the time that JAX spends tracing and compiling inside a user's code."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax


class CompileClock:
    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        listener = self._on_event
        jax.monitoring.register_event_time_span_listener(listener)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_time_span_listener(listener)

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self._spans)

    def take(self) -> float:
        """The seconds since the last call."""
        seconds, self._spans = self.seconds, []
        return seconds

    def _on_event(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            # A trace ends after those nested in it, which must not count twice.
            while self._spans and self._spans[-1][0] >= start_time:
                self._spans.pop()
            self._spans.append((start_time, end_time))
