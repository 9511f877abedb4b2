"""Child processes that skip the imports, which take longer than most of what they then do.

A server imports the trainer once, without starting JAX, and forks for each request. The child has
its own environment, folder and output, and ends as `python ARGUMENTS` would.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_IMPORTS = ["benchharness.cli.app", "benchharness.training.trainer", "orbax.checkpoint"]


class Forked:
    """The part of `subprocess.Popen` that `support.finish` needs."""

    def __init__(self, *arguments, env=None, cwd="."):
        self.args, self.returncode = list(map(str, arguments)), None
        request = self.args, os.environ | (env or {}), str(Path(cwd).resolve())
        self._output = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(_server(), [b"."], [each.fileno() for each in (theirs, *self._output)])
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        self._replies = self._socket.makefile()
        self.pid = int(self._replies.readline())

    def communicate(self, timeout=None):
        self._socket.settimeout(timeout)
        with self._socket, self._replies, self._output[0] as stdout, self._output[1] as stderr:
            self.returncode = int(self._replies.readline())
            stdout.seek(0)
            stderr.seek(0)
            return stdout.read(), stderr.read()

    def kill(self):
        if self.returncode is None:
            self.returncode = -signal.SIGKILL
            os.kill(self.pid, signal.SIGKILL)


@functools.cache
def _server():
    ours, theirs = socket.socketpair()
    with theirs:
        # JAX's own variables come with each request. With -P, this folder is not on the path.
        env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
        line = [sys.executable, "-P", __file__, str(theirs.fileno())]
        process = subprocess.Popen(
            line, env=env, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
        )
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _serve(requests):
    """Returns only in a child, with its request."""
    gc.disable()
    for name in [*_IMPORTS, *os.environ.get("FORK_SERVER_IMPORTS", "").split()]:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            requests.close()
            return _fork_and_watch(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        _reap()
    _reap()
    os._exit(0)


def _reap():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork_and_watch(caller, stdout, stderr):
    """The parent tells the caller the child's id, and later its exit code."""
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    with socket.socket(fileno=caller) as connection, connection.makefile() as lines:
        request = json.loads(lines.readline())
        if (pid := os.fork()) == 0:
            return request
        try:
            connection.sendall(b"%d\n" % pid)
            connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)


def _run(arguments, env, cwd):
    import jax

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for name, value in env.items():  # JAX has read the environment already.
        if name.lower() in jax.config.values and name.startswith("JAX_"):
            is_text = isinstance(jax.config.values[name.lower()], str | None)
            jax.config.update(name.lower(), value if is_text else json.loads(value.lower()))
    if arguments[0] == "-m":
        sys.argv, sys.path[:0] = arguments[1:], [cwd]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv, sys.path[:0] = ["-c", *arguments[2:]], [""]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[:0] = arguments, [str(Path(arguments[0]).parent)]
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _run(*_serve(socket.socket(fileno=int(sys.argv[1]))))
