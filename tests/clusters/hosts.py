"""Two hosts on this machine, which share its files and reach only each other.

Each has its own network, name, process ids and /run. Ending its first process ends all the others,
so no daemon or namespace outlives a test, even one that is killed.
"""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

ADDRESSES = {"host0": "192.0.2.1", "host1": "192.0.2.2"}
_HARDWARE = {"host0": "02:00:00:00:00:01", "host1": "02:00:00:00:00:02"}
_NOBODY = "02:00:00:00:00:99"
_UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc"]
_BOOT = """
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
[ ! -e /etc/resolv.conf ] || mount --bind "$2/resolv.conf" /etc/resolv.conf
mount -t tmpfs -o mode=755 tmpfs /run
ip link set lo up
echo up
read -r
"""
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])


def require_programs(package, *programs):
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        pytest.skip(f"{missing[0]} is missing: install Debian's {package}")


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.2)
    return result


class Process:
    """Its output goes to a file, which can be read while it runs."""

    def __init__(self, arguments, log_file, env):
        self._log_file = log_file
        with log_file.open("w") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(arguments, env=env, **options)

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def is_running(self):
        return self._process.poll() is None

    def exit_code(self, seconds=300):
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            pytest.fail(f"it hangs:\n{self.log}")


class Host:
    def __init__(self, name, folder):
        self.name, self.address, self.folder = name, ADDRESSES[name], folder
        self.env = os.environ | {"PATH": PATH, "JAX_PLATFORMS": "cpu"}
        self._numbers = itertools.count()
        (etc := folder / f"{name}-etc").mkdir()
        names = {"localhost": "127.0.0.1"} | ADDRESSES
        (etc / "hosts").write_text("".join(f"{ip} {host}\n" for host, ip in names.items()))
        (etc / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        boot = [*_UNSHARE, "bash", "-ec", _BOOT, "boot", name, etc]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._holder = subprocess.Popen(boot, env=self.env, text=True, **pipes)
        if not self._holder.stdout.readline():
            pytest.skip(f"cannot make namespaces: {self._holder.communicate()[1]}")
        self.pid = self._holder.pid

    def start(self, *arguments, env=None):
        spaces = [f"--{kind}=/proc/{self.pid}/ns/{kind}" for kind in ("net", "uts")]
        spaces += [
            f"--mount=/proc/{self.pid}/ns/mnt",
            f"--pid=/proc/{self.pid}/ns/pid_for_children",
        ]
        inside = ["nsenter", *spaces, "env", "-C", self.folder, *map(str, arguments)]
        log_file = self.folder / f"{self.name}-{next(self._numbers)}.log"
        return Process(inside, log_file, self.env | (env or {}))

    def run(self, *arguments, env=None):
        process = self.start(*arguments, env=env)
        assert process.exit_code() == 0, process.log
        return process.log

    @property
    def is_up(self):
        return self._holder.returncode is None

    def unroutable_packets(self):
        """How often a program here has tried an address outside the two hosts."""
        names, counts = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()[:2]
        return int(counts.split()[names.split().index("OutNoRoutes")])

    def shut_down(self):
        if self.is_up:
            self._holder.communicate()


class Network:
    def __init__(self, first, second):
        self.hosts = first, second
        ends = [["eth0", "address", _HARDWARE[h.name], "netns", str(h.pid)] for h in self.hosts]
        link = ["ip", "link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1]]
        subprocess.run(link, check=True, env=first.env)
        for host in self.hosts:
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
            host.run("ip", "link", "set", "eth0", "up")

    def cut(self):
        """Packets vanish, as behind a dead switch. Neither host gets an error."""
        self._deliver_to(dict.fromkeys(_HARDWARE, _NOBODY))

    def mend(self):
        self._deliver_to(_HARDWARE)

    def _deliver_to(self, hardware):
        for host, peer in itertools.permutations(self.hosts):
            entry = peer.address, "lladdr", hardware[peer.name], "nud", "permanent", "dev", "eth0"
            host.run("ip", "neighbour", "replace", *entry)


@contextlib.contextmanager
def two_hosts(folder):
    if os.geteuid() != 0:
        pytest.skip("only root can make the namespaces")
    require_programs("util-linux and iproute2", "unshare", "nsenter", "ip")
    with contextlib.ExitStack() as stack:
        hosts = []
        for name in ADDRESSES:
            hosts.append(Host(name, folder))
            stack.callback(hosts[-1].shut_down)
            # Or a host that goes down would take the other's end of the link with it.
            stack.enter_context(Path(f"/proc/{hosts[-1].pid}/ns/net").open())
        yield Network(*hosts)
