"""What PyTorch's threads cost beside XLA's, in one bridged trial and in two at once.

    python benchmarks/torch_threads.py

Each setting has two processes, which stay alive and take turns with those of the other settings.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EVERY_CORE = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
SETTINGS = {
    "every core, spinning (PyTorch's default)": EVERY_CORE,
    "every core, sleeping (large tensors)": EVERY_CORE | {"OMP_WAIT_POLICY": "PASSIVE"},
    "one thread (small tensors)": {},
}
OPTIMIZERS = ("torch.optim.AdamW", "whitening")
MODEL = {"model": "llama", "dataset": "text", "width": 128, "num_layers": 2, "batch_size": 8}
STEPS, ROUNDS = 4, 7


def serve(folder: Path) -> None:
    """For each optimizer's name on stdin, takes some steps and prints their wall and CPU time."""
    from benchharness.runtime import process_settings

    process_settings.tune()
    import torch

    import benchharness as bh

    @bh.registry.optimizers.register("whitening")
    class Whitening(torch.optim.SGD):
        """Has an eigendecomposition for each matrix, as Shampoo and SOAP do."""

        def step(self) -> None:
            for p in (p for group in self.param_groups for p in group["params"] if p.ndim == 2):
                grad = p.grad if p.shape[0] <= p.shape[1] else p.grad.T
                values, vectors = torch.linalg.eigh(grad @ grad.T)
                grad.copy_(vectors * (values.abs() + 1e-3).rsqrt() @ vectors.T @ grad)
            super().step()

    trials = {
        name: bh.train(
            bh.build_hparams(hparam_overrides=MODEL | {"optimizer": name, "max_target_length": 64}),
            folder / f"{name}-{os.getpid()}",
            data_dir=folder / "text.txt",
            num_train_steps=1000,
            eval_frequency=STEPS,
            eval_num_batches=0,
            eval_train_num_batches=0,
        )
        for name in OPTIMIZERS
    }
    for line in sys.stdin:
        wall, cpu = time.perf_counter(), time.process_time()
        next(trials[line.strip()])
        print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu]), flush=True)


def milliseconds_a_step(workers: list[subprocess.Popen], name: str) -> list[float]:
    for worker in workers:
        print(name, file=worker.stdin, flush=True)
    times = [json.loads(worker.stdout.readline()) for worker in workers]
    return [1000 * statistics.mean(kind) / STEPS for kind in zip(*times, strict=True)]


def compare(folder: Path) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command, workers = [sys.executable, __file__, folder], {}
    for setting, variables in SETTINGS.items():
        workers[setting] = [
            subprocess.Popen(command, env=os.environ | variables, **pipes) for _ in "ab"
        ]
        for name in OPTIMIZERS:  # Compiles.
            milliseconds_a_step(workers[setting], name)
    for name in OPTIMIZERS:
        for count in (1, 2):
            rounds = [
                [milliseconds_a_step(own[:count], name) for own in workers.values()]
                for _ in range(ROUNDS)
            ]
            print(f"{name}, {count} at once, load {os.getloadavg()[0]:.1f}; ms a step:")
            for setting, times in zip(workers, zip(*rounds, strict=True), strict=True):
                wall, cpu = (statistics.median(kind) for kind in zip(*times, strict=True))
                print(f"  {setting}: {wall:.0f} wall, {cpu:.0f} CPU", flush=True)
    for worker in (worker for own in workers.values() for worker in own):
        worker.communicate()


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            Path(temporary, "text.txt").write_text(" ".join(map(str, range(40_000))))
            compare(Path(temporary))
