"""The engines of a study in one process that runs its trials."""

import contextlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchharness.engines.protocol import Engine, Trial
from benchharness.engines.table import engine_named
from benchharness.registry.plugins import (
    SourceFile,
    load_missing_plugins,
    load_plugins,
    source_files,
)
from benchharness.runtime.monitor import Monitor
from benchharness.studies.executors.jobs import EngineRequest, Job


class Host:
    """`owns_process` lets engines change process-wide settings. `resources` ends their sessions."""

    def __init__(
        self, monitor: Monitor, owns_process: bool, resources: contextlib.ExitStack
    ) -> None:
        self._monitor, self._owns_process, self._resources = monitor, owns_process, resources
        self._engines: dict[str, Engine] = {}
        self._in_session: set[type[Engine]] = set()

    def load(self, plugins: Sequence[str]) -> tuple[SourceFile, ...]:
        """Loads the plugins as they are now, and returns their code."""
        load_plugins(plugins)
        return tuple(source_files(plugins))

    def ask(self, request: EngineRequest, method: str, *arguments: Any) -> Any:
        return getattr(self._engine(request), method)(*arguments)

    def run(self, batch: Sequence[Job]) -> None:
        self._engine(batch[0].engine).run(_trials(batch), self._monitor)

    def rehearse(self, batch: Sequence[Job]) -> None:
        self._engine(batch[0].engine).rehearse(_trials(batch))

    def _engine(self, request: EngineRequest) -> Engine:
        if (name := request.workload.name) not in self._engines:
            load_missing_plugins(request.plugins)
            kind = engine_named(request.workload.engine)
            if kind not in self._in_session:
                self._resources.enter_context(kind.session(self._monitor, self._owns_process))
                self._in_session.add(kind)
            self._engines[name] = kind(request.workload, request.preferences)
        return self._engines[name]


def _trials(batch: Sequence[Job]) -> list[Trial]:
    return [Trial(job.spec, job.path, job.pruner(), job.skip_final_checkpoint) for job in batch]


def is_own(warning: warnings.WarningMessage) -> bool:
    """Whether the harness gave it, and not a library or a plugin."""
    return Path(warning.filename).is_relative_to(Path(__file__).parents[2])
