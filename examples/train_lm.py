"""A small character model in plain PyTorch. It knows nothing of the harness.

It learns from the source of a few modules of Python's standard library, so it downloads nothing.
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from torch import nn

WINDOW, WIDTH, BATCH_SIZE = 8, 128, 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--lr", type=float, default=1e-3)
flags = parser.parse_args()

torch.manual_seed(1337)
files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py"))
text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
windows = text.unfold(0, WINDOW + 1, 1)
split = len(windows) * 9 // 10
train, valid = windows[:split], windows[split + WINDOW :: 16]

model = nn.Sequential(
    nn.Embedding(256, 16),
    nn.Flatten(),
    *(nn.Linear(16 * WINDOW, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()),
    *(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()),
    nn.Linear(WIDTH, 256),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=flags.lr)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.steps)


def loss_on(batch: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[:, :-1].long()), batch[:, -1].long())


for step in range(1, flags.steps + 1):
    optimizer.zero_grad()
    loss_on(train[torch.randint(len(train), (BATCH_SIZE,))]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    if step % 100 == 0 or step == flags.steps:
        with torch.no_grad():
            print(f"step {step}: val loss {loss_on(valid):.6f}")
