"""The trials of `packs.py` with no harness: only their steps and evaluations, and no file.

python benchmarks/plain_search.py jax|torch TRIALS CACHE_DIR
"""

import importlib.util
import itertools
import sys
from pathlib import Path

import numpy as np

SIZES, BATCH, STEPS, EVERY, WARM_UP = (64, 64, 64, 10), 64, 200, 4, 10
# Read as the harness reads it, without importing scikit-learn.
_FILE = Path(importlib.util.find_spec("sklearn").origin).parent / "datasets/data/digits.csv.gz"
_TABLE, TRAIN_SIZE = np.loadtxt(_FILE, delimiter=","), 1197
PIXELS, LABELS = (_TABLE[:, :-1] / 16).astype(np.float32), _TABLE[:, -1].astype(np.int64)
EVALUATED = slice(0, 300), slice(1197, 1497), slice(1497, 1797)


def with_jax(count: int) -> float:
    """One compiled program for a whole trial."""
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_compilation_cache_dir", sys.argv[3])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

    def measure(params, x, y):
        for kernel, bias in params[:-1]:
            x = jax.nn.relu(x @ kernel + bias)
        logits = x @ params[-1][0] + params[-1][1]
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        return loss, (logits.argmax(-1) != y).mean()

    @jax.jit
    def trial(seed, rate, decay, x, y):
        *keys, order = jax.random.split(jax.random.key(seed), len(SIZES))
        shapes = zip(keys, itertools.pairwise(SIZES), strict=True)
        params = [(jax.random.normal(k, s) / s[0] ** 0.5, jnp.zeros(s[1])) for k, s in shapes]
        cosine = optax.warmup_cosine_decay_schedule(0, 1, WARM_UP, STEPS)
        optimizer = optax.adamw(lambda step: rate * cosine(step), weight_decay=decay)

        def step(state, rows):
            grads, _ = jax.grad(measure, has_aux=True)(state[0], x[rows], y[rows])
            updates, moments = optimizer.update(grads, state[1], state[0])
            return (optax.apply_updates(state[0], updates), moments), None

        def report(state, batches):
            state, _ = jax.lax.scan(step, state, batches)
            return state, jnp.array([measure(state[0], x[rows], y[rows]) for rows in EVALUATED])

        batches = jax.random.randint(order, (STEPS // EVERY, EVERY, BATCH), 0, TRAIN_SIZE)
        return jax.lax.scan(report, (params, optimizer.init(params)), batches)[1]

    data = jax.device_put((PIXELS, LABELS))
    points = 10 ** np.random.default_rng(0).uniform((-3.5, -3), (-0.5, 0), (count, 2))
    return min(
        np.asarray(trial(seed, *point, *data))[-1, 1, 1] for seed, point in enumerate(points)
    )


def with_torch(count: int) -> float:
    import optuna
    import torch
    from torch import nn

    x, y = torch.from_numpy(PIXELS), torch.from_numpy(LABELS)

    def objective(trial: optuna.Trial) -> float:
        layers = [(nn.Linear(*shape), nn.ReLU()) for shape in itertools.pairwise(SIZES)]
        model = nn.Sequential(*list(itertools.chain(*layers))[:-1])
        rate = trial.suggest_float("rate", 3e-4, 0.3, log=True)
        decay = trial.suggest_float("decay", 1e-3, 1, log=True)
        optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        for step in range(1, STEPS + 1):
            rows = torch.randint(TRAIN_SIZE, (BATCH,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
            if step % EVERY == 0:
                with torch.no_grad():
                    outputs = [(model(x[part]), y[part]) for part in EVALUATED]
                    report = [
                        (nn.functional.cross_entropy(z, t).item(), (z.argmax(-1) != t).sum().item())
                        for z, t in outputs
                    ]
        return report[1][1] / 300

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(objective, count)
    return study.best_value


if __name__ == "__main__":
    print({"jax": with_jax, "torch": with_torch}[sys.argv[1]](int(sys.argv[2])))
