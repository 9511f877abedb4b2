"""Stands in for `algoperf.jax_sharding_utils`, on the harness's mesh."""

from benchharness.params.paths import Tree
from benchharness.runtime import devices

get_replicate_sharding = devices.replicated
get_batch_dim_sharding = devices.sharded
replicate = devices.place


def shard_along_batch_dim(tree: Tree) -> Tree:
    return devices.place(tree, devices.sharded())
