"""Multi-process training: starting `jax.distributed`, collectives, and shared failures."""

import contextlib
import ipaddress
import json
import os
import re
import socket
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from benchharness.errors import InputError, TrainingDivergedError
from benchharness.runtime import compilation_cache
from benchharness.runtime.join_timeout import JOIN_TIMEOUT_VARIABLE, join_timeout

_HEARTBEAT_TIMEOUT_SECS = 30


def join(address: str | None, count: int | None, rank: int | None, detect_cluster: bool) -> None:
    """Starts `jax.distributed` as process `rank` of `count`, if any argument asks for it."""
    wanted = detect_cluster or address is not None or (count or 1) > 1 or rank
    if not wanted or jax.distributed.is_initialized():
        return
    # JAX's preemption service would replace our SIGTERM handler.
    jax.config.update("jax_enable_preemption_service", False)
    bind_address = None
    if not detect_cluster:
        if address is None or count is None or rank is None:
            raise InputError("give coordinator_address, num_processes and process_id together.")
        if rank >= count:
            raise InputError(f"process_id {rank} must be below num_processes ({count}).")
        host, port = _host_and_port(address)
        bind_address = address if _is_loopback(host) else None
        if rank == 0:
            _check_port_is_free(host, port)
        else:
            _wait_for_coordinator(host, port)
    watchdog = threading.Timer(join_timeout(), _give_up_joining, [address])
    watchdog.start()
    try:
        jax.distributed.initialize(
            address,
            count,
            rank,
            cluster_detection_method=None if detect_cluster else "deactivate",
            coordinator_bind_address=bind_address,
            initialization_timeout=join_timeout() + 10,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECS,
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(f"cannot join the other processes: {error}") from error
    finally:
        watchdog.cancel()
    compilation_cache.disable_for_several_processes()


def is_first() -> bool:
    """Whether this is process 0, which writes the files."""
    return jax.process_index() == 0


def gather(*values: float) -> np.ndarray:
    """Every process's `values`, a row for each. Every process must call this."""
    own = np.array(values, np.float64)
    if jax.process_count() == 1:
        return own[None]
    # Sent as pairs of uint32, because JAX would round float64 to float32.
    return np.ascontiguousarray(multihost_utils.process_allgather(own.view(np.uint32))).view(float)


def from_first(value: Any) -> Any:
    """Broadcasts process 0's JSON-serializable `value`. Every process must call this."""
    if jax.process_count() == 1:
        return value
    own = np.frombuffer(json.dumps(value).encode(), np.uint8)
    length = int(gather(len(own))[0, 0])
    return json.loads(bytes(gather(*np.resize(own, length))[0].astype(np.uint8)))


def check_same(what: str, value: object) -> None:
    if len(np.unique(gather(zlib.crc32(repr(value).encode())))) > 1:
        raise InputError(
            f"the processes disagree on {what}. Give each the same flags, the same data and one "
            "shared trial directory."
        )


@contextlib.contextmanager
def failing_together(what: str = "stopped with an error") -> Iterator[None]:
    """Bad input on one process becomes an error on all. The block must not use collectives."""
    try:
        yield
    except InputError:
        gather(True)
        raise
    if (failed := gather(False)).any():
        raise InputError(f"process {failed.argmax()} {what}: see its output.")


@contextlib.contextmanager
def ending_if_a_peer_is_lost() -> Iterator[None]:
    """Exits at once on an unexpected error, since JAX's exit hook would wait for a dead peer."""
    try:
        yield
    except (InputError, TrainingDivergedError):  # All processes raise these, and exit in order.
        raise
    except Exception as error:
        if not jax.distributed.is_initialized():
            raise
        first_line = str(error).partition("\n")[0]
        cause = f"{type(error).__name__}: {first_line:.300}"
        _exit(1, f"this process or another failed ({cause}). {_advice_for(error)}")


def _advice_for(error: Exception) -> str:
    # On CPUs, a process tells its peers the address that its own host's name resolves to.
    if re.search(r"Gloo context initialization failed.*remote=\[(127\.|::1\])", str(error)):
        return (
            "If the processes are on several hosts, one host's own name resolves to a loopback "
            "address there. Give that name the host's network address in its /etc/hosts. "
            "Otherwise, run the same commands again."
        )
    return "Run the same commands again to resume."


def _give_up_joining(address: str | None) -> None:
    """JAX is about to abort the process, and no exception can interrupt it."""
    _exit(
        2,
        f"a process did not join at {address or 'the coordinator'} within {join_timeout()} s. "
        f"Are they all running? {JOIN_TIMEOUT_VARIABLE} sets the wait.",
    )


def _exit(code: int, message: str) -> None:
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(code)


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise InputError(f"coordinator_address must be HOST:PORT, not {address!r}.")
    return host.strip("[]"), int(port)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_port_is_free(host: str, port: int) -> None:
    """JAX's coordinator crashes the process when it cannot listen."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host if _is_loopback(host) else "", port), family=family).close()
    except OSError as error:
        raise InputError(
            f"process 0 cannot be the coordinator at {host}:{port}: {error.strerror}."
        ) from None


def _wait_for_coordinator(host: str, port: int) -> None:
    """JAX aborts the process, without naming the address, when it cannot connect."""
    deadline = time.monotonic() + join_timeout()
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise InputError(
                    f"cannot reach the coordinator at {host}:{port} after {join_timeout()} s: "
                    f"{error.strerror or error}. Is process 0 running? {JOIN_TIMEOUT_VARIABLE} "
                    "sets the wait."
                ) from None
            time.sleep(0.2)
