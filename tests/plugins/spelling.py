"""A task with trees everywhere: read a word of 1 to 4 letters off 8 noisy frames, with CTC."""

import itertools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax

import benchharness as bh

SPEC = bh.DataSpec(input_shape=(8, 4), output_shape=(8, 4), target_kind="sequences")


def examples(count, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 5, count)
    letters = rng.integers(1, 4, (count, 4)) * (np.arange(4) < lengths[:, None])
    frames = np.eye(4)[np.stack([letters, 0 * letters], -1).reshape(count, 8)]
    inputs = {"frames": frames + rng.normal(0, 0.3, frames.shape), "lengths": 2 * lengths}
    return inputs, {"letters": letters, "lengths": lengths}, lengths


def to_text(ids):
    return "".join(" abc"[i] for i in ids if i)


class Source:
    def __init__(self, inputs, targets, weights):
        self.parts = inputs, targets, weights

    def __len__(self):
        return len(self.parts[2])

    def __getitem__(self, i):
        *trees, weights = self.parts
        return *({key: value[i] for key, value in tree.items()} for tree in trees), weights[i]


@bh.registry.datasets.register(
    "spelling", suggests={"loss": "spelling", "metrics": "spelling", "batch_size": 16}
)
def spelling(location, *, streamed: bool = False):
    splits = examples(64, 0), examples(21, 1), examples(5, 2)
    if streamed:
        return bh.Dataset.from_source(*(Source(*s) for s in splits), spec=SPEC, to_text=to_text)
    return bh.Dataset.from_arrays(*splits, spec=SPEC, to_text=to_text)


class Speller(nn.Module):
    def setup(self):
        self.first, self.middle, self.head = nn.Dense(6), nn.Dense(5), nn.Dense(4)

    def __call__(self, inputs, train):
        return {"logits": self.logits(inputs["frames"]), "lengths": inputs["lengths"]}

    def logits(self, frames):
        return self.head(jnp.tanh(self.middle(jnp.tanh(self.first(frames)))))


@bh.registry.models.register("speller")
def speller(data):
    return Speller()


@bh.registry.losses.register("spelling")
def loss(outputs, targets):
    paddings = jnp.arange(8) >= outputs["lengths"][:, None], targets["letters"] == 0
    nats = optax.ctc_loss(
        outputs["logits"], 1.0 * paddings[0], targets["letters"], 1.0 * paddings[1]
    )
    return nats / targets["lengths"]


@bh.registry.metrics.register("spelling")
def metrics(outputs, targets, evaluation):
    def count(best, length, targets):
        guess = evaluation.to_text([i for i, _ in itertools.groupby(best[:length])])
        return [guess == evaluation.to_text(targets["letters"]), 1]

    best = evaluation.apply("logits", evaluation.inputs["frames"]).argmax(-1)
    rows = best, outputs["lengths"], targets
    return {
        "loss": loss(outputs, targets),
        "right": bh.CorpusMetric(rows, count, lambda right, total: right / total),
        "words": bh.CorpusMetric(rows, count, lambda right, total: total),
        "longest": lambda outputs, targets, weights: targets["lengths"].max(),
    }
