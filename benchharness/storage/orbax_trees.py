"""Orbax, set up for trees of host arrays that one process saves alone."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts


@contextlib.contextmanager
def checkpointer() -> Iterator[ocp.Checkpointer]:
    """When a save or a restore raises, none of its reads or writes is still running."""
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    types = ocp.type_handlers.create_type_handler_registry((np.ndarray, _WaitingHandler()))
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


def only(keys: Iterable[str]) -> ocp.args.PyTreeRestore:
    """Restores just these keys of a flat tree."""
    as_numpy = dict.fromkeys(keys, ocp.RestoreArgs(restore_type=np.ndarray))
    return ocp.args.PyTreeRestore(dict.fromkeys(as_numpy, 0), as_numpy, partial_restore=True)


class _WaitingHandler(ocp.type_handlers.NumpyHandler):
    """Writes and reads what `NumpyHandler` does, but waits for every array before it raises.

    Orbax returns at the first array that fails. The others would go on to write into a folder
    that has been removed, and each would print a traceback.
    """

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        async def write(array: np.ndarray, spec: dict[str, Any]) -> None:
            store = await ts.open(spec, create=True, open=True, context=infos[0].ts_context)
            await store.write(array, can_reference_source_data_indefinitely=True)

        # Build the specs first: writes that start together share a few commits, which is faster.
        specs = list(map(_write_spec, values, infos))
        await _wait_for_all(map(write, values, specs))
        return []  # No write is left for Orbax to wait for.

    async def deserialize(self, infos: Any, args: Any = None) -> list[np.ndarray]:
        read = super().deserialize
        reads = (read([info], args and [args[i]]) for i, info in enumerate(infos))
        return [array for (array,) in await _wait_for_all(reads)]


def _write_spec(array: np.ndarray, info: ocp.type_handlers.ParamInfo) -> dict[str, Any]:
    if not array.size:
        raise ValueError(f"Orbax cannot store {info.name}, an array of size zero")
    return ocp.type_handlers.get_json_tspec_write(
        info, info.is_ocdbt_checkpoint, array.shape, array.shape, array.dtype, jax.process_index()
    )


async def _wait_for_all(tasks: Iterable[Awaitable[Any]]) -> list[Any]:
    results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
