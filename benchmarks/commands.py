"""What the harness adds to a command's trial, and the swap to a step. All times are CPU times."""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, TRIALS = 300, 40
MODELS = {"2 layers of width 64": (2, 64, 12, 64), "1 layer of width 16": (1, 16, 4, 8)}


def cpu_seconds() -> float:
    own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(own[:2]) + sum(children[:2])


def as_the_script(num_layers: int, width: int, batch_size: int, length: int) -> None:
    """Swapped steps alternate with PyTorch's own, on a twin that the swap does not see."""
    import torch

    def build() -> torch.nn.Module:
        layer = torch.nn.TransformerEncoderLayer(width, 2, 4 * width, 0, batch_first=True)
        body = torch.nn.TransformerEncoder(layer, num_layers)
        return torch.nn.Sequential(torch.nn.Embedding(65, width), body, torch.nn.Linear(width, 65))

    def timed(model: torch.nn.Module, optimizer, backward, step) -> float:
        began = time.process_time()
        optimizer.zero_grad()
        backward(torch.nn.functional.cross_entropy(model(tokens).mT, tokens))
        step()
        return time.process_time() - began

    tokens, model, twin = torch.randint(65, (batch_size, length)), build(), build()
    init, backward = torch.optim.Optimizer.__init__, torch.autograd.backward
    torch.optim.Optimizer.__init__ = init.__wrapped__
    groups = [{"params": [p for p in twin[1:].parameters() if p.ndim == n]} for n in (1, 2)]
    groups.append({"params": twin[0].parameters(), "lr": 2e-3})  # The same three groups.
    plain = torch.optim.AdamW(groups, weight_decay=0.1)
    torch.optim.Optimizer.__init__ = init
    swapped = torch.optim.AdamW(model.parameters())
    pairs = [
        (
            timed(model, swapped, torch.autograd.backward, swapped.step),
            timed(twin, plain, backward, plain.step),
        )
        for _ in range(STEPS)
    ]
    added = statistics.median(ours - theirs for ours, theirs in pairs)
    step = statistics.median(theirs for _, theirs in pairs)
    print(json.dumps({"valid/loss": added / step, "step_secs": step, "first": pairs[0][0]}))


def run(folder: Path, workload: dict, hparams: dict, num_seeds: int) -> None:
    import benchharness as bh

    algorithms = {"a": {"hparam_overrides": hparams, "search_space": "none"}}
    study = {"workloads": {"w": workload}, "algorithms": algorithms, "num_seeds": 1}
    bh.run_study(study | {"num_studies": num_seeds}, folder, phase="tune", cpus_per_trial=1)


def main(folder: Path) -> None:
    import pandas as pd

    command = ["sh", "-c", """echo '{"valid/loss": {seed}}'"""]
    run(folder / "first", {"command": command, "num_train_steps": 1}, {}, 1)
    began = cpu_seconds()
    for _ in range(TRIALS):
        subprocess.run(command, stdout=subprocess.DEVNULL)
    between, wall = cpu_seconds(), time.perf_counter()
    run(folder / "trials", {"command": command, "num_train_steps": 1}, {}, TRIALS)
    added = (cpu_seconds() - 2 * between + began) / TRIALS
    wall = (time.perf_counter() - wall) / TRIALS
    print(f"A trial: {added:.3f} s more, and {wall:.3f} s by the clock")
    hparams = {"optimizer": "adamw", "lr_hparams.base_lr": 1e-3, "opt_hparams.weight_decay": 0.1}
    hparams |= {"weight_decay_exclude": ["role:bias", "role:scale"], "embedding_lr_ratio": 2}
    for name, sizes in MODELS.items():
        workload = {"command": [sys.executable, Path(__file__).resolve(), *sizes]}
        run(folder / name, workload | {"num_train_steps": STEPS}, hparams, 1)
        row = pd.read_csv(next((folder / name).glob("trials/w/a/*/measurements.csv"))).iloc[-1]
        print(
            f"A step of {1000 * row['step_secs']:.1f} ms ({name}): {row['valid/loss']:+.1%}. The "
            f"first, which builds the replacement: {row['first']:.2f} s"
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        as_the_script(*map(int, sys.argv[1:]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
