"""The baseline in JAX: a hand-written jitted loop, with momentum and L2 or AdamW, and evaluation.

It keeps no checkpoints or measurements, and does not watch for divergence. It prints one JSON
object. `training_speed.py` runs it.
"""

import json
import time
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from loop_data import L2, MOMENTUM, Examples, read_arguments, shuffled_batches


class Dense(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(nn.Dense(256)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.relu(nn.Dense(256)(x)))


def build_model(settings: dict, input_shape: tuple[int, ...]) -> nn.Module:
    name, hparams, size = settings["model"], settings["model_hparams"], settings["vocab_size"]
    if name == "fully_connected":
        return Dense()
    import benchharness as bh  # Only for the Flax module, so that both sides train the same one.

    kind = {"output_shape": (10,)}
    if size:
        kind = {"output_shape": (*input_shape, size), "input_kind": "tokens"}
    return bh.registry.models.get(name)(bh.DataSpec(input_shape=input_shape, **kind), **hparams)


def build_optimizer(settings: dict) -> optax.GradientTransformation:
    if not (adamw := settings["adamw"]):
        return optax.sgd(settings["rate"], MOMENTUM)
    matrices = partial(jax.tree.map, lambda w: w.ndim > 1)
    decay = {"weight_decay": adamw["weight_decay"], "mask": matrices}
    update = optax.adamw(settings["rate"], b2=adamw["beta2"], **decay)
    return optax.chain(optax.clip_by_global_norm(adamw["grad_clip"]), update)


def prepared(stored: jax.Array) -> jax.Array:
    return stored / 255 if stored.dtype == np.uint8 else stored


def main(settings: dict, training: Examples, held_out: list[Examples]) -> None:
    inputs, labels = map(jnp.asarray, training)
    model, optimizer = build_model(settings, inputs.shape[1:]), build_optimizer(settings)

    @partial(jax.jit, donate_argnums=0)
    def step(state, inputs, labels, indices):
        params, stats, optimizer_state = state

        def objective(params):
            variables = {"params": params, **stats}
            logits, new = model.apply(variables, prepared(inputs[indices]), True, mutable=[*stats])
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels[indices]).mean()
            if settings["adamw"]:
                return loss, new
            squares = sum(jnp.sum(w**2) for w in jax.tree.leaves(params) if w.ndim > 1)
            return loss + 0.5 * L2 * squares, new

        (cost, stats), grads = jax.value_and_grad(objective, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
        return (optax.apply_updates(params, updates), stats, optimizer_state), cost

    @jax.jit
    def measure(params, stats, images, labels):
        logits = model.apply({"params": params, **stats}, prepared(images), False)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return jnp.stack([(logits.argmax(-1) != labels).sum(), losses.sum()])

    stats = jax.jit(partial(model.init, train=False))(jax.random.key(0), prepared(training[0][:1]))
    params = stats.pop("params")
    result = {"num_params": sum(tensor.size for tensor in jax.tree.leaves(params))}
    state = params, stats, optimizer.init(params)
    batches = shuffled_batches(settings, len(inputs))
    compiled = step.lower(state, inputs, labels, batches[0]).compile()

    seconds = 0.0
    for quarter in np.array_split(batches, 4):
        began = time.perf_counter()
        for indices in quarter:
            state, _ = compiled(state, inputs, labels, indices)
        jax.block_until_ready(state)
        seconds += time.perf_counter() - began
        for x, y in held_out:
            parts = zip(x.reshape(-1, 125, 28, 28, 1), y.reshape(-1, 125), strict=True)
            errors = np.sum([measure(*state[:2], *part) for part in parts], 0)[0].item()
            result["test/error_rate"] = errors / len(y)
    print(json.dumps(result | {"steps_per_sec": len(batches) / seconds}))


if __name__ == "__main__":
    main(*read_arguments())
