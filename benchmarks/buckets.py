"""Trials in a bucket on loopback: through kills, through an outage, and with latency.

    python benchmarks/buckets.py kills [--seaweedfs=PATH_OF_WEED]
    python benchmarks/buckets.py outage
    python benchmarks/buckets.py latency

It needs the development tools. The store is the tests' emulator, or for S3, SeaweedFS.
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent import futures
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.fork_server import Forked
from tests.storage.buckets.server import Server, environment
from tests.support import assert_same_trial, finish

# Each run has another host's name, so it must wait for the lease. It saves at every report, mirrors
# without a pause, and gets SIGKILL at a given request, while others of its stage are under way.
PACED = """
import itertools, os, pathlib, socket, sys, time
import benchharness as bh
from benchharness.storage.buckets import mirror, store

url, started, pause, fatal = sys.argv[1:]
socket.gethostname = lambda: started
mirror.PAUSE_SECS, mirror._MAX_SHARE_OF_A_CORE = 0.01, 1
numbers = itertools.count(1)

def counted(describe):
    def described(self, key, *arguments, **options):
        async def request():
            await describe(self, key, *arguments, **options)()
            if ".lease" not in key and next(numbers) == int(fatal):
                os.kill(os.getpid(), 9)
        return request
    return described

for name in ("write", "upload", "delete"):
    setattr(store.Store, name, counted(getattr(store.Store, name)))
hps = bh.build_hparams(hparam_overrides={"rng_seed": 1, "optimizer": "adam"})
options = dict(eval_frequency=10, checkpoint_frequency_secs=0, checkpoint_steps=[50, 200])
for report in bh.train(hps, url, num_train_steps=300, **options):
    pathlib.Path(started).write_text(str(report["global_step"]))
    time.sleep(float(pause))
"""
TIMED = """
import json, re, sys, threading, time
import benchharness as bh

def mirror_seconds():
    own = [t for t in threading.enumerate() if re.search("fsspecIO|_keep", t.name)]
    return [time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in own]

hps = bh.build_hparams(hparam_overrides={"rng_seed": 1, "hid_sizes": [512, 512]})
began, marks = time.monotonic(), []
options = dict(num_train_steps=10**6, eval_frequency=100, checkpoint_frequency_secs=5)
for report in (reports := bh.train(hps, sys.argv[1], **options)):
    marks.append((time.monotonic(), time.process_time(), sum(mirror_seconds())))
    if marks[-1][0] - marks[0][0] > float(sys.argv[2]):
        break
reports.close()
wall, cpu, own = (last - first for first, last in zip(marks[0], marks[-1]))
each = {"time": wall / (len(marks) - 1), "processor time": cpu / (len(marks) - 1)}
print(json.dumps(each | {"share": own / wall, "rest": time.monotonic() - began - wall}))
"""


def start(script: str, scratch: Path, address: str, *arguments: object) -> Forked:
    """With an empty disk, but for compiled programs."""
    variables = environment(address) | {
        "XDG_CACHE_HOME": tempfile.mkdtemp(dir=scratch),
        "JAX_COMPILATION_CACHE_DIR": str(scratch / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return Forked("-c", script, *arguments, env=variables)


def succeed(process: Forked) -> str:
    ended = finish(process)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def unbroken(scratch: Path, address: str) -> Path:
    succeed(start(PACED, scratch, address, scratch / "unbroken", scratch / "started", 0, 0))
    return scratch / "unbroken"


def until_it_reports(started: Path, step: int) -> None:
    end = time.monotonic() + 300
    while not started.exists() or int(started.read_text() or 0) < step:
        assert time.monotonic() < end, f"the run did not reach step {step}"
        time.sleep(0.02)


def client(scheme: str, address: str):
    """Reads the bucket without the package."""
    from gcsfs.core import GCSFileSystem
    from s3fs import S3FileSystem

    own = {"endpoint_url": address, "use_listings_cache": False}
    return S3FileSystem(**own) if scheme == "s3" else GCSFileSystem(token="anon", **own)


def kill_ten_times(scratch: Path, scheme: str, address: str, seed: int) -> collections.Counter:
    rng, counts, files = random.Random(seed), collections.Counter(), client(scheme, address)
    for number in itertools.count():
        name, is_done = f"bucket/{scheme}-{seed}-{number}", False
        while not is_done:
            started = Path(tempfile.mkdtemp(dir=scratch), "started")
            fatal = rng.randint(1, 60) if counts["kills"] < 10 else 0
            pace = (0.5, fatal) if fatal else (0, 0)
            ended = finish(start(PACED, scratch, address, f"{scheme}://{name}", started, *pace))
            assert ended.returncode in (0, -9), ended.stderr
            if ended.returncode == 0:
                break
            counts["kills"] += 1
            keys = set(files.find(name))
            saved = {"/".join(key.split("/")[:4]) for key in keys if "/ckpt_" in key}
            whole = {folder for folder in saved if f"{folder}/progress.json" in keys}
            counts["with a whole checkpoint in the bucket"] += bool(whole)
            counts["with a part of one"] += whole != saved
            print(name, sorted(folder.rpartition("/")[2] for folder in whole), file=sys.stderr)
            metadata = f"{name}/meta_data.json"
            is_done = metadata in keys and b'"done"' in files.cat_file(metadata)
        for key in files.find(name):
            (scratch / key).parent.mkdir(parents=True, exist_ok=True)
            (scratch / key).write_bytes(files.cat_file(key))
        assert_same_trial(scratch / "unbroken", scratch / name)
        counts["trials, all bit for bit"] += 1
        if counts["kills"] == 10:
            break
    return counts


def kills(scratch: Path, server: Server, weed: str | None) -> None:
    unbroken(scratch, server.address)
    server.latency = 0.02
    with seaweedfs(weed, scratch) if weed else contextlib.nullcontext(server.address) as s3:
        threads = futures.ThreadPoolExecutor(10)  # They mostly wait for leases.
        runs = {
            scheme: [threads.submit(kill_ten_times, scratch, scheme, address, n) for n in range(5)]
            for scheme, address in (("s3", s3), ("gs", server.address))
        }
        with threads:
            for scheme, chains in runs.items():
                print(scheme, dict(sum((each.result() for each in chains), collections.Counter())))


@contextlib.contextmanager
def seaweedfs(weed: str, scratch: Path):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        ports = [each.getsockname()[1] for each in sockets]
    parts = itertools.product(("s3", "master", "volume", "filer"), ("port", "port.grpc"))
    flags = [f"-{part}.{key}={port}" for (part, key), port in zip(parts, ports, strict=True)]
    flags += ["-ip=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=20"]
    line = [weed, "server", "-s3", f"-dir={scratch}", "-master.volumeSizeLimitMB=256", *flags]
    address = f"http://127.0.0.1:{ports[0]}"
    with subprocess.Popen(line, cwd=scratch, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(120):
                time.sleep(1)
                with (
                    contextlib.suppress(OSError),
                    socket.create_connection(("127.0.0.1", ports[0])),
                ):
                    break
            (files := client("s3", address)).mkdir("bucket")
            for number in range(3):  # One of its first writes takes longer than a lease lasts.
                files.pipe_file(f"bucket/warm-{number}", b"data")
            yield address
        finally:
            process.kill()


def outage(scratch: Path, server: Server) -> None:
    expected = unbroken(scratch, server.address)
    for scheme in ("s3", "gs"):
        started = scratch / f"{scheme}-started"
        process = start(
            PACED, scratch, server.address, f"{scheme}://bucket/{scheme}", started, 0.1, 0
        )
        until_it_reports(started, 30)
        with futures.ThreadPoolExecutor(1) as thread:
            ending, server.failure = thread.submit(succeed, process), 503
            until_it_reports(started, 290)
            time.sleep(20)  # Longer than the lease lasts.
            has_waited, server.failure = not ending.done(), None
            mended = time.monotonic()
            ending.result()
        waited = time.monotonic() - mended
        assert has_waited
        assert_same_trial(expected, server.save(scheme, scratch / scheme))
        print(f"{scheme}: it waited, and ended {waited:.1f} s after the outage, bit for bit")


def latency(scratch: Path, server: Server, rounds: int, seconds: float) -> None:
    """Each run trains for `seconds` from its first report. The rest is its start and its end."""
    succeed(start(TIMED, scratch, server.address, scratch / "warm", 0))
    # A real store takes no processor from training. The runs' parent has started, and is not nice.
    for thread in threading.enumerate():
        os.setpriority(os.PRIO_PROCESS, thread.native_id, 10)
    server.latency, times, loads = 0.1, collections.defaultdict(list), []
    places = collections.deque([str(scratch), "s3://bucket/s3", "gs://bucket/gs"])
    for number in range(rounds):
        for place in places:
            process = start(TIMED, scratch, server.address, f"{place}/{number}", seconds)
            times[place].append(json.loads(succeed(process)))
            loads.append(os.getloadavg()[0])
            print(place, times[place][-1], f"load {loads[-1]:.1f}", file=sys.stderr)
        places.rotate()
    local = times.pop(str(scratch))
    for place, runs in times.items():
        pairs = list(zip(runs, local, strict=True))
        for key in ("time", "processor time"):
            ratios = sorted(run[key] / other[key] - 1 for run, other in pairs)
            spread = f"{ratios[0]:+.1%} to {ratios[-1]:+.1%}"
            print(f"{place[:2]}, {key} a step: {statistics.median(ratios):+.1%} ({spread})")
        share = statistics.median(run["share"] for run in runs)
        print(f"{place[:2]}, the mirror's threads: {share:.1%} of a core")
        rest = statistics.median(run["rest"] - other["rest"] for run, other in pairs)
        print(f"{place[:2]}, start and end: {rest:+.1f} s")
    noise = max(run["time"] for run in local) / min(run["time"] for run in local) - 1
    print(f"The local runs differ by {noise:.1%}; load {min(loads):.1f} to {max(loads):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["kills", "outage", "latency"])
    parser.add_argument("--seaweedfs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=12)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Server() as server:
        os.environ.update(environment(server.address))
        os.environ["FORK_SERVER_IMPORTS"] = "s3fs gcsfs.core sklearn.datasets"
        if flags.check == "kills":
            kills(Path(folder), server, flags.seaweedfs)
        elif flags.check == "outage":
            outage(Path(folder), server)
        else:
            latency(Path(folder), server, flags.rounds, flags.seconds)


if __name__ == "__main__":
    main()
