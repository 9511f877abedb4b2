"""The baseline: a hand-written jitted loop on Fashion-MNIST, with momentum, L2 and evaluation.

It keeps no checkpoints or measurements, and does not watch for divergence. It prints one JSON
object. `training_speed.py` runs it.
"""

import argparse
import gzip
import json
import time
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

L2 = 5e-4


class Dense(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(nn.Dense(256)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.relu(nn.Dense(256)(x)))


def build_model(name: str, hparams: dict) -> nn.Module:
    if name == "fully_connected":
        return Dense()
    import benchharness as bh  # Only for the Flax module, so that both sides train the same one.

    data = bh.DataSpec(input_shape=(28, 28, 1), output_shape=(10,))
    return bh.registry.models.get(name)(data, **hparams)


def read(folder: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    def content(name: str, header: int) -> np.ndarray:
        packed = (folder / f"{prefix}-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    return content("images-idx3", 16).reshape(-1, 28, 28, 1), content("labels-idx1", 8).astype(int)


def main(data_dir: Path, settings: dict) -> None:
    model = build_model(settings["model"], settings["model_hparams"])
    batch_size, num_steps = settings["batch_size"], settings["steps"]
    images, labels = read(data_dir, "train")
    held_out = [(images[:5000], labels[:5000]), (images[45000:50000], labels[45000:50000])]
    held_out.append(read(data_dir, "t10k"))
    images, labels = jnp.asarray(images[:45000]), jnp.asarray(labels[:45000])
    optimizer = optax.sgd(settings["rate"], 0.9)

    @partial(jax.jit, donate_argnums=0)
    def step(state, images, labels, indices):
        params, stats, optimizer_state = state

        def objective(params):
            variables = {"params": params, **stats}
            logits, new = model.apply(variables, images[indices] / 255, True, mutable=list(stats))
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels[indices]).mean()
            squares = sum(jnp.sum(w**2) for w in jax.tree.leaves(params) if w.ndim > 1)
            return loss + 0.5 * L2 * squares, new

        (cost, stats), grads = jax.value_and_grad(objective, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return (optax.apply_updates(params, updates), stats, optimizer_state), cost

    @jax.jit
    def measure(params, stats, images, labels):
        logits = model.apply({"params": params, **stats}, images / 255, False)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return jnp.stack([(logits.argmax(-1) != labels).sum(), losses.sum()])

    stats = jax.jit(partial(model.init, train=False))(jax.random.key(0), np.ones((1, 28, 28, 1)))
    params = stats.pop("params")
    state = params, stats, optimizer.init(params)
    rng = np.random.default_rng(0)
    epochs = [rng.permutation(45000) for _ in range(num_steps * batch_size // 45000 + 1)]
    batches = np.concatenate(epochs)[: num_steps * batch_size].reshape(-1, batch_size).astype("i4")
    compiled = step.lower(state, images, labels, batches[0]).compile()

    seconds, error = 0.0, None
    for quarter in np.array_split(batches, 4):
        began = time.perf_counter()
        for indices in quarter:
            state, _ = compiled(state, images, labels, indices)
        jax.block_until_ready(state)
        seconds += time.perf_counter() - began
        for x, y in held_out if settings["evaluate"] else []:
            parts = zip(x.reshape(-1, 125, 28, 28, 1), y.reshape(-1, 125), strict=True)
            error = np.sum([measure(*state[:2], *part) for part in parts], 0)[0].item() / len(y)
    print(json.dumps({"steps_per_sec": num_steps / seconds, "test/error_rate": error}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("settings", type=json.loads)
    main(**vars(parser.parse_args()))
