"""A training script with every habit that the swap must survive, each behind a word."""

import argparse
import contextlib
import copy
import io
import json
import os
import random
from pathlib import Path

import torch
from torch import nn
from torch.optim import AdamW

parser = argparse.ArgumentParser()
parser.add_argument("steps", type=int)
parser.add_argument("habits", nargs="*")
flags = parser.parse_args()
steps, habits = flags.steps, set(flags.habits)
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(1)
random.seed(2 + rank)
batches = torch.Generator().manual_seed(3 + rank)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, 11)  # The head is not the last to be defined.
        self.table, self.pos = nn.Embedding(11, 8), nn.Parameter(torch.zeros(4, 8))
        self.conv, self.norm = nn.Conv1d(8, 8, 1), nn.LayerNorm(8)
        self.mix = copy.deepcopy(nn.Linear(8, 8))
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        if "tied" in habits:
            self.out.weight = self.table.weight

    def forward(self, tokens):
        x = self.conv((self.table(tokens) + self.pos).mT).mT
        return self.out(self.norm(x + self.mix(self.frozen(x)).tanh()))


class Foreign(torch.optim.SGD):
    pass


model = net = Net()
frozen = net.frozen.weight.clone()
if world > 1 or "fsdp" in habits:
    torch.distributed.init_process_group("gloo")
    if "fsdp" in habits:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(net, mesh=init_device_mesh("cpu", (world,)))
    else:
        model = nn.parallel.DistributedDataParallel(net)
params = list(model.parameters())
if "explicit" in habits:
    from benchharness import script

    optimizer = script.optimizer(model)
else:
    kind, more = Foreign if "foreign" in habits else AdamW, {"fused": "fused" in habits or None}
    optimizer = kind(params[:2] if "two" in habits else params, lr=0.02, weight_decay=0.1, **more)
optimizer.param_groups[0]["maximize"] = "ascends" in habits
others = [torch.optim.SGD(params[2:], lr=0)] if "two" in habits else []
scheduler = None
if "hook" in habits:
    optimizer.register_step_post_hook(lambda *_: net.mix.bias.data.mul_(0.5))
if "one_cycle" in habits:
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.05, total_steps=5, cycle_momentum=False
    )
scaler = torch.amp.GradScaler("cpu", enabled="scaler" in habits)
if "compile" in habits:
    model = torch.compile(model, backend="aot_eager")
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")


def loss_of(tokens):
    return nn.functional.cross_entropy(model(tokens).mT, (tokens + 1) % 11)


def evaluate():
    with contextlib.nullcontext() if "no_eval" in habits else torch.no_grad():
        loss = loss_of(torch.arange(44).view(11, 4) % 11).item()
    if rank == 0:
        print(json.dumps({"valid/loss": loss, "draw": random.random()}))


def gradient(tokens, step):
    optimizer.zero_grad()
    for part in tokens.chunk(2 if "accumulate" in habits else 1):
        loss = loss_of(part) * (float("inf") if "scaler" in habits and step == 2 else 1)
        scaler.scale(loss).backward()
    return loss


start = 0
if "resume" in habits and Path("last.pt").exists():
    start, state = torch.load("last.pt")
    optimizer.load_state_dict(state)
for step in range(start, 0 if "idle" in habits else steps + ("one_more" in habits)):
    if step == steps:
        evaluate()
    if "writes_lr" in habits:
        optimizer.param_groups[0]["lr"] = 0.02 / (1 + step)
    tokens = torch.randint(11, (6, 4), generator=batches)
    if "closure" in habits:
        optimizer.step(lambda tokens=tokens, step=step: gradient(tokens, step))
    else:
        gradient(tokens, step)
        scaler.step(optimizer)
        scaler.update()
    for other in others:
        other.step()
    if scheduler:
        scheduler.step()
    if "rolls_back" in habits and step in (3, 6):
        if step == 3:
            torch.save(optimizer.state_dict(), saved := io.BytesIO())
        else:
            optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    if "unfreezes" in habits:
        net.frozen.requires_grad_(True)
    if "gives_up" in habits and not net.mix.weight.isfinite().all():
        raise SystemExit
if "one_more" not in habits:
    evaluate()
if "resume" in habits:
    torch.save((steps // 2, optimizer.state_dict()), "last.pt")
assert torch.equal(frozen, net.frozen.weight)
if world > 1:
    torch.distributed.all_gather(
        both := [torch.zeros(8, 8), torch.zeros(8, 8)], net.mix.weight.data
    )
    assert torch.equal(*both)
    torch.distributed.destroy_process_group()
