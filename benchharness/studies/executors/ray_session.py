"""Connects to the user's Ray cluster, or starts one that talks to nothing but this machine."""

import contextlib
import importlib.util
import logging
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from benchharness.errors import InputError

_LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this holds on Linux too. Without it, Ray finds its own address by opening a
    # socket to a public DNS server, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextlib.contextmanager
def ray_session(address: str | None) -> Iterator[Any]:
    """Yields the module `ray`, connected. The caller's own connection is reused and left open."""
    if importlib.util.find_spec("ray") is None:
        raise InputError('the executor ray needs Ray. In the checkout: pip install ".[ray]"')
    with mock.patch.dict(os.environ, {} if address else _LOOPBACK_ONLY):
        import ray

        if ray.is_initialized():
            yield ray
            return
        handler = signal.getsignal(signal.SIGTERM)
        try:
            with contextlib.ExitStack() as while_starting:
                options = {"address": address} if address else _local_options(while_starting)
                try:
                    ray.init(**options, logging_level=logging.ERROR)
                except (ConnectionError, ValueError) as error:
                    raise InputError(f"cannot connect to Ray: {error}") from None
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)  # Ray's handler exits with the wrong code.
            yield ray
        finally:
            ray.shutdown()


def _local_options(while_starting: contextlib.ExitStack) -> dict[str, Any]:
    """Patches two private names of Ray, and returns the options of a loopback-only cluster.

    If Ray moves either name, `mock.patch` raises before Ray starts and can go online.
    """
    for name, value in {
        # Ray reads the variable above on import, which may have happened already.
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
        # With the dashboard and usage statistics both off, this server still starts, and asks
        # three clouds' metadata addresses where it runs. No setting prevents that.
        "ray._private.node.Node.start_api_server": lambda *arguments, **options: None,
    }.items():
        while_starting.enter_context(mock.patch(name, value))
    # Without `TPU: 0`, Ray may ask a cloud metadata address what kind of TPU it has.
    return {"address": "local", "include_dashboard": False, "resources": {"TPU": 0}}
