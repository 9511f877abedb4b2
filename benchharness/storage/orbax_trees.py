"""Orbax, set up for trees of host arrays that one process saves alone."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp


@contextlib.contextmanager
def checkpointer() -> Iterator[ocp.Checkpointer]:
    """When it fails, nothing is still being read or written."""
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    arrays = _PatientHandler()
    types = ocp.type_handlers.create_type_handler_registry((np.ndarray, arrays))
    # Orbax logs a traceback for each failure that it also raises, and that we explain.
    logger = logging.getLogger("absl")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        handler = ocp.PyTreeCheckpointHandler(
            multiprocessing_options=alone, type_handler_registry=types
        )
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as opened:
            yield opened
    finally:
        logger.disabled = was_disabled
        if arrays.failed_writes:
            raise arrays.failed_writes[0]


class _PatientHandler(ocp.type_handlers.NumpyHandler):
    """Waits for every array, where Orbax gives up at the first that fails. The others would go on
    to write into a folder that has been removed, and each would print a traceback.
    """

    def __init__(self) -> None:
        super().__init__()
        self.failed_writes: list[Exception] = []

    async def _open_and_write(self, *args: Any, **kwargs: Any) -> None:
        try:
            await super()._open_and_write(*args, **kwargs)
        except Exception as error:
            self.failed_writes.append(error)

    async def deserialize(self, infos: Any, args: Any = None) -> list[np.ndarray]:
        read = super().deserialize
        reads = (read([info], args and [args[i]]) for i, info in enumerate(infos))
        arrays: list[np.ndarray] = []
        for result in await asyncio.gather(*reads, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            arrays += result
        return arrays
