"""A graph network with edge, node and global updates (Battaglia et al. 2018)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchharness.datasets.core.dataset import DataSpec
from benchharness.datasets.graphs.packing import unpack
from benchharness.hyperparameters.bounds import BelowOne, PositiveInt
from benchharness.models.parts import layers
from benchharness.registry import models


class Update(nn.Module):
    """A residual MLP update of `x`, given `context`. Padding rows stay 0."""

    hidden_dims: tuple[int, ...]
    normalizer: layers.Normalizer
    dropout_rate: float
    train: bool

    @nn.compact
    def __call__(self, x: jax.Array, context: list[jax.Array], real: jax.Array) -> jax.Array:
        def masked(rows: jax.Array) -> jax.Array:
            """Zeroes padding rows, also in inputs, so that quantization bounds ignore them."""
            return jnp.where(real[:, None], rows, 0)

        y = jnp.concatenate([x, *context], axis=-1)
        for width in self.hidden_dims:
            y = nn.Dense(width)(masked(y))
            if self.normalizer == "batch_norm":
                y = layers.BatchNorm(self.train)(y, real)
            else:
                y = layers.normalizer(self.normalizer, self.train)(y)
            y = nn.Dropout(self.dropout_rate, deterministic=not self.train)(nn.relu(y))
        # A small initial scale, since sums over nodes and edges grow with each message pass.
        small = nn.initializers.variance_scaling(0.01, "fan_in", "truncated_normal")
        return masked(x + nn.Dense(x.shape[-1], kernel_init=small)(masked(y)))


class GraphNetwork(nn.Module):
    data: DataSpec
    latent_dim: int
    hidden_dims: tuple[int, ...]
    num_steps: int
    normalizer: layers.Normalizer
    dropout_rate: float

    @nn.compact
    def __call__(self, packed: dict[str, jax.Array], train: bool) -> jax.Array:
        def update(name: str) -> Update:
            return Update(self.hidden_dims, self.normalizer, self.dropout_rate, train, name=name)

        def embed(features: jax.Array, sizes: tuple[int, ...], real: jax.Array) -> jax.Array:
            return layers.embed_columns(features, sizes, self.latent_dim).sum(1) * real[:, None]

        g, (per_node,), sizes = unpack(packed), self.data.input_shape, self.data.vocab_sizes
        nodes = embed(g.nodes, sizes[:per_node], g.real_nodes)
        edges = embed(g.edges, sizes[per_node:], g.real_edges)
        graphs = jnp.zeros((g.num_graphs, self.latent_dim), nodes.dtype)
        edge_graphs = g.node_graphs[g.senders]
        for step in range(self.num_steps):
            around = [nodes[g.senders], nodes[g.receivers], graphs[edge_graphs]]
            edges = update(f"edges_{step}")(edges, around, g.real_edges)
            around = [jax.ops.segment_sum(edges, g.receivers, len(nodes)), graphs[g.node_graphs]]
            nodes = update(f"nodes_{step}")(nodes, around, g.real_nodes)
            inside = [
                jax.ops.segment_sum(nodes, g.node_graphs, g.num_graphs),
                jax.ops.segment_sum(edges, edge_graphs, g.num_graphs),
            ]
            graphs = update(f"graphs_{step}")(graphs, inside, jnp.ones(g.num_graphs, bool))
        return nn.Dense(self.data.num_outputs, name="head")(graphs)


@models.register("gnn", suggests={"optimizer": "adam", "lr_hparams.base_lr": 1e-3})
def gnn(
    data: DataSpec,
    *,
    latent_dim: PositiveInt = 256,
    hidden_dims: tuple[PositiveInt, ...] = (256,),
    num_message_passing_steps: PositiveInt = 5,
    normalizer: layers.Normalizer = "layer_norm",
    dropout_rate: BelowOne = 0.1,
) -> nn.Module:
    """A message-passing graph network with residual updates, read out from the global vector."""
    data.require("gnn", "graphs")
    steps = num_message_passing_steps
    return GraphNetwork(data, latent_dim, hidden_dims, steps, normalizer, dropout_rate)
