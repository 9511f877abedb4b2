"""The baseline in PyTorch: the work of `plain_loop.py`, in eager mode and without evaluation.

Its data is already in memory as tensors, and its first step is not timed.
"""

import json
import math
import time

import torch
from loop_data import L2, MOMENTUM, Examples, read_arguments, shuffled_batches
from torch import nn

HEAD_DIM = 64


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


class LlamaLayer(nn.Module):
    def __init__(self, width: int, mlp_dim: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate, self.up = (nn.Linear(width, mlp_dim, bias=False) for _ in range(2))
        self.down = nn.Linear(mlp_dim, width, bias=False)

    def forward(self, x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        # Rotating neighbours as complex numbers is PyTorch's cheapest form of the same work.
        pairs = (torch.view_as_complex(y.unflatten(-1, (-1, 2))) for y in (q, k))
        q, k = (torch.view_as_real(y * turns).flatten(-2) for y in pairs)
        heads = (y.transpose(1, 2) for y in (q, k, v))
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        y = self.mlp_norm(x)
        return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    def __init__(self, width: int, num_layers: int, tie_embeddings: bool, vocab_size: int) -> None:
        super().__init__()
        mlp_dim = 64 * math.ceil(8 * width / (3 * 64))
        self.embed, self.norm = nn.Embedding(vocab_size, width), nn.RMSNorm(width, 1e-5)
        self.layers = nn.ModuleList(LlamaLayer(width, mlp_dim) for _ in range(num_layers))
        self.head = nn.Linear(width, vocab_size, bias=False)
        if tie_embeddings:
            self.head.weight = self.embed.weight
        for tensor in self.parameters():
            if tensor.ndim > 1:
                nn.init.normal_(tensor, std=0.02)
        angles = torch.arange(1024)[:, None, None] * 1e4 ** -torch.arange(0, 1, 2 / HEAD_DIM)
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, self.turns[: tokens.shape[1]])
        return self.head(self.norm(x))


MODELS = {
    f.__name__.lower(): f for f in (fully_connected, simple_cnn, wide_resnet, Transformer, Llama)
}


def main(settings: dict, training: Examples) -> None:
    adamw = settings["adamw"]
    vocabulary = {"vocab_size": settings["vocab_size"]} if settings["model"] == "llama" else {}
    model = MODELS[settings["model"]](**settings["model_hparams"], **vocabulary)
    inputs, labels = torch.tensor(training[0]), torch.tensor(training[1]).long()
    if inputs.dtype == torch.uint8:
        inputs = inputs.permute(0, 3, 1, 2) / 255
        model = model.to(memory_format=torch.channels_last)  # As PyTorch advises for a CPU.
    tensors = list(model.parameters())
    decay = adamw["weight_decay"] if adamw else L2
    groups = [
        {"params": [tensor for tensor in tensors if tensor.ndim > 1], "weight_decay": decay},
        {"params": [tensor for tensor in tensors if tensor.ndim == 1], "weight_decay": 0},
    ]
    if adamw:
        optimizer = torch.optim.AdamW(groups, settings["rate"], (0.9, adamw["beta2"]), fused=True)
    else:
        optimizer = torch.optim.SGD(groups, settings["rate"], MOMENTUM)

    def step(indices: torch.Tensor) -> None:
        optimizer.zero_grad()
        logits = model(inputs[indices]).flatten(0, -2)
        nn.functional.cross_entropy(logits, labels[indices].flatten()).backward()
        if adamw:
            nn.utils.clip_grad_norm_(tensors, adamw["grad_clip"])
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
