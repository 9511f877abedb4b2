"""Times Shampoo's update against Google's, on the parameters of a small transformer.

pip install --no-deps --target runs/google_shampoo precondition-opt chex toolz
PYTHONPATH=runs/google_shampoo python benchmarks/shampoo.py [eigh newton google google_eigh]
"""

import statistics
import sys
import time

import jax
import numpy as np

from benchharness import registry

LAYERS, WIDTH, VOCABULARY = 4, 128, 256
CYCLE = 10
TIMED_CYCLES = 3
HPARAMS = {"block_size": 128, "preconditioning_compute_steps": CYCLE}


def transformer_shaped(rng):
    def tensor(*shape):
        return jax.numpy.asarray(rng.normal(size=shape), np.float32)

    def dense(inputs, outputs):
        return {"kernel": tensor(inputs, outputs), "bias": tensor(outputs)}

    def norm():
        return {"scale": tensor(WIDTH), "bias": tensor(WIDTH)}

    def layer():
        attention = {name: dense(WIDTH, WIDTH) for name in ("query", "key", "value", "out")}
        mlp = {"up": dense(WIDTH, 4 * WIDTH), "down": dense(4 * WIDTH, WIDTH)}
        return attention | mlp | {"attention_norm": norm(), "mlp_norm": norm()}

    return {
        "embedding": tensor(VOCABULARY, WIDTH),
        "layers": [layer() for _ in range(LAYERS)],
        "norm": norm(),
        "head": dense(WIDTH, VOCABULARY),
    }


def ours(root_method):
    return registry.optimizers.get("distributed_shampoo")(0.1, root_method=root_method, **HPARAMS)


def googles(eigh):
    # Its last release uses names that JAX has since removed.
    for name in ("map", "flatten", "unflatten"):
        setattr(jax, f"tree_{name}", getattr(jax.tree, name))
    from precondition.distributed_shampoo import distributed_shampoo

    return distributed_shampoo(0.1, eigh=eigh, **HPARAMS)


CONTENDERS = {
    "eigh": lambda: ours("eigh"),
    "newton": lambda: ours("newton"),
    "google": lambda: googles(eigh=False),
    "google_eigh": lambda: googles(eigh=True),
}


def measure(optimizer):
    """Seconds to trace and compile the update, and the median seconds of one cycle."""
    rng = np.random.default_rng(0)
    params = transformer_shaped(rng)
    gradients = [transformer_shaped(rng) for _ in range(CYCLE)]
    state = jax.block_until_ready(optimizer.init(params))

    start = time.perf_counter()
    update = jax.jit(optimizer.update).lower(gradients[0], state, params).compile()
    compile_time = time.perf_counter() - start

    cycles = []
    for _ in range(1 + TIMED_CYCLES):
        start = time.perf_counter()
        for grads in gradients:
            _, state = jax.block_until_ready(update(grads, state, params))
        cycles.append(time.perf_counter() - start)
    return compile_time, statistics.median(cycles[1:])


if __name__ == "__main__":
    jax.jit(jax.numpy.linalg.eigh)(np.eye(2))  # So that the first contender pays for no imports.
    print(f"{'':12} {'compile (s)':>12} {f'{CYCLE} steps (s)':>13}")
    for contender in sys.argv[1:] or CONTENDERS:
        compile_time, cycle_time = measure(CONTENDERS[contender]())
        print(f"{contender:12} {compile_time:12.2f} {cycle_time:13.2f}", flush=True)
