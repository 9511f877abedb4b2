"""The baseline in PyTorch: the work of `plain_loop.py`, in eager mode and without evaluation.

Its data is already in memory as tensors, and its first step is not timed.
"""

import json
import time

import torch
from loop_data import L2, MOMENTUM, Examples, read_arguments, shuffled_batches
from torch import nn


def fully_connected(hid_sizes: list[int]) -> nn.Module:
    first, second = hid_sizes
    hidden = nn.Linear(784, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(second, 10))


def simple_cnn() -> nn.Module:
    hidden = nn.Conv2d(1, 20, 3, padding=1), nn.ReLU(), nn.Conv2d(20, 10, 3, padding=1), nn.ReLU()
    return nn.Sequential(*hidden, nn.Flatten(), nn.Linear(7840, 10))


def conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def activated(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())


class WideBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.before = activated(inputs)
        self.projection = conv(inputs, width, 1, stride) if inputs != width else None
        self.branch = nn.Sequential(
            conv(inputs, width, 3, stride), activated(width), conv(width, width, 3)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.before(x)
        return (self.projection(y) if self.projection else x) + self.branch(y)


def wide_resnet(blocks_per_group: int, channel_multiplier: int) -> nn.Module:
    layers, inputs = [conv(1, 16, 3)], 16
    for group, base_width in enumerate((16, 32, 64)):
        for block in range(blocks_per_group):
            width = base_width * channel_multiplier
            layers.append(WideBlock(inputs, width, 2 if group and not block else 1))
            inputs = width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10)
    return nn.Sequential(*layers, activated(inputs), *head)


class Transformer(nn.Module):
    def __init__(
        self, emb_dim: int, qkv_dim: int, mlp_dim: int, num_heads: int, num_layers: int
    ) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(256, emb_dim), nn.Linear(emb_dim, 256)
        layer = nn.TransformerEncoderLayer(
            qkv_dim, num_heads, mlp_dim, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(layer, num_layers, nn.LayerNorm(emb_dim), False)
        angles = torch.arange(1024)[:, None] * 1e4 ** -torch.arange(0, 1, 2 / emb_dim)
        self.positions = torch.cat([angles.sin(), angles.cos()], -1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        x = self.embed(tokens) + self.positions[:length]
        return self.head(self.blocks(x, mask, is_causal=True))


MODELS = {f.__name__.lower(): f for f in (fully_connected, simple_cnn, wide_resnet, Transformer)}


def main(settings: dict, training: Examples) -> None:
    model = MODELS[settings["model"]](**settings["model_hparams"])
    inputs, labels = torch.tensor(training[0]), torch.tensor(training[1]).long()
    if inputs.dtype == torch.uint8:
        inputs = inputs.permute(0, 3, 1, 2) / 255
        model = model.to(memory_format=torch.channels_last)  # As PyTorch advises for a CPU.
    tensors = list(model.parameters())
    groups = [
        {"params": [tensor for tensor in tensors if tensor.ndim > 1], "weight_decay": L2},
        {"params": [tensor for tensor in tensors if tensor.ndim == 1]},
    ]
    optimizer = torch.optim.SGD(groups, settings["rate"], MOMENTUM)

    def step(indices: torch.Tensor) -> None:
        optimizer.zero_grad()
        logits = model(inputs[indices]).flatten(0, -2)
        nn.functional.cross_entropy(logits, labels[indices].flatten()).backward()
        optimizer.step()

    batches = torch.tensor(shuffled_batches(settings, len(inputs))).long()
    step(batches[0])
    began = time.perf_counter()
    for indices in batches:
        step(indices)
    rate = len(batches) / (time.perf_counter() - began)
    print(json.dumps({"steps_per_sec": rate, "num_params": sum(t.numel() for t in tensors)}))


if __name__ == "__main__":
    main(*read_arguments()[:2])
