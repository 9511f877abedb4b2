"""Random models whose roles and fans are known from how they were built."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchharness.params.tracing.interpreter import trace_roles

VOCABULARY, LENGTH, WIDTH, HEADS, FEATURES = 11, 5, 12, 3, 7
KINDS = ("dense", "einsum", "transposed", "heads", "fused", "split", "flat", "conv", "experts")
MISLEADING = ("bias", "embed", "head", "query", "scale", "kernel", "Dense_9", "out", "cls")
NORMAL = nn.initializers.normal(0.3)


def roles_of(module, inputs):
    variables = dict(jax.eval_shape(lambda: module.init(jax.random.key(0), inputs, False)))
    params = variables.pop("params")
    return trace_roles(
        lambda p, state, x: module.apply({"params": p, **state}, x, False),
        params,
        variables,
        inputs,
    )


def summary(roles):
    return {path: (r.role, r.fan_in, r.fan_out, r.stack) for path, r in roles.items()}


class Block(nn.Module):
    """A norm, one kind of product, and a bias. The tensors are called `names`."""

    kind: str
    names: tuple
    boxed: bool

    @nn.compact
    def __call__(self, x, _=None):
        def param(number, *shape):
            init = nn.with_partitioning(NORMAL, (None,) * len(shape)) if self.boxed else NORMAL
            return self.param(self.names[number], init, shape)

        size = WIDTH // HEADS
        h = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1) * (1 + param(0, WIDTH))
        if self.kind == "dense":
            y = h @ param(1, WIDTH, WIDTH).astype(jnp.bfloat16).astype(h.dtype)
        elif self.kind == "einsum":
            y = jnp.einsum("kdh,bld->blhk", param(1, size, WIDTH, HEADS), h)
        elif self.kind == "transposed":
            y = (h @ param(1, 2 * WIDTH, WIDTH).T)[..., ::2]
        elif self.kind == "heads":
            w = param(1, WIDTH, WIDTH).reshape(HEADS, size, WIDTH)
            y = jnp.einsum("blhk,hkd->bld", h.reshape(*h.shape[:2], HEADS, size), w)
        elif self.kind == "fused":
            w = param(1, WIDTH, 3, WIDTH)
            y = (h @ w[:, 0]) * (h @ w[:, 1]) + h @ w[:, 2]
        elif self.kind == "split":
            gate, up = jnp.split(param(1, WIDTH, 2 * WIDTH), 2, axis=1)
            y = nn.silu(h @ gate) * (h @ up)
        elif self.kind == "flat":
            y = jax.jit(jnp.dot)(h, param(1, WIDTH * WIDTH).reshape(WIDTH, WIDTH))
        elif self.kind == "conv":
            w = param(1, WIDTH, WIDTH, 3)
            y = jax.lax.conv_general_dilated(h, w, (1,), "SAME", None, None, ("NWC", "OIW", "NWC"))
        else:
            w = param(1, HEADS * size, size).reshape(HEADS, size, size)
            y = jnp.einsum("blek,ekj->blej", h.reshape(*h.shape[:2], HEADS, size), w)
        return x + jnp.tanh(y.reshape(x.shape) + param(2, WIDTH)), None


FANS = {
    "transposed": (WIDTH, 2 * WIDTH, 1),
    "fused": (WIDTH, 3 * WIDTH, 1),
    "split": (WIDTH, 2 * WIDTH, 1),
    "conv": (3 * WIDTH, WIDTH, 1),
    "experts": (WIDTH // HEADS, WIDTH // HEADS, HEADS),
}


@dataclasses.dataclass(frozen=True)
class Stage:
    kind: str
    names: tuple
    boxed: bool = False
    remat: bool = False
    length: int = 0
    """Of its scan, if it has one."""
    axis: int = 0


class Model(nn.Module):
    stages: tuple
    start: str = "features"

    @nn.compact
    def __call__(self, x, train):
        if self.start == "features":
            x = x @ self.param("a", NORMAL, (FEATURES, WIDTH))
        else:
            table = self.param("a", NORMAL, (VOCABULARY, WIDTH))
            x = nn.one_hot(x, VOCABULARY) @ table if self.start == "one_hot" else table[x]
        x += self.param("b", NORMAL, (2 * LENGTH, WIDTH))[:LENGTH]
        for number, stage in enumerate(self.stages):
            block = nn.remat(Block) if stage.remat else Block
            if stage.length:
                block = nn.scan(
                    block,
                    variable_axes={"params": stage.axis},
                    split_rngs={"params": True},
                    length=stage.length,
                    metadata_params={nn.PARTITION_NAME: None},
                )
            x, _ = block(stage.kind, stage.names, stage.boxed, name=f"s{number}")(x, None)
        if self.start == "tied":
            return x @ table.T
        return x @ self.param("c", NORMAL, (WIDTH, VOCABULARY))

    def example(self):
        is_real = self.start == "features"
        return np.ones((2, LENGTH, FEATURES), "f") if is_real else np.ones((2, LENGTH), "i")

    def expected(self):
        first = ("input", FEATURES) if self.start == "features" else ("embedding", VOCABULARY)
        rows = {"/a": (*first, WIDTH, 1), "/b": ("embedding", 2 * LENGTH, WIDTH, 1)}
        if self.start != "tied":
            rows["/c"] = "head", WIDTH, VOCABULARY, 1
        for number, stage in enumerate(self.stages):
            layers, (fan_in, fan_out, own) = stage.length or 1, FANS.get(stage.kind, (12, 12, 1))
            paths = [f"/s{number}/{name}{'/value' if stage.boxed else ''}" for name in stage.names]
            rows[paths[0]] = "scale", 1, WIDTH, layers
            rows[paths[1]] = "hidden", fan_in, fan_out, layers * own
            rows[paths[2]] = "bias", 1, WIDTH, layers
        return rows


def random_model(seed):
    rng = np.random.default_rng(seed)
    stages = tuple(
        Stage(
            str(rng.choice(KINDS)),
            tuple(map(str, rng.choice(MISLEADING, 3, replace=False))),
            *(rng.random(2) < 0.3).tolist(),
            int(rng.choice([0, 0, 1, 4])),
            int(rng.integers(2)),
        )
        for _ in range(rng.integers(1, 4))
    )
    return Model(stages, str(rng.choice(["features", "tokens", "tied", "one_hot"])))
