"""Run by the tests of layouts as a child process, alone or as one of several.

Its argument is JSON: `trials` maps each directory to its hparams, and `options` are those of all.
The callback `shares` reports the largest share of the state that a device holds.
"""

import collections
import json
import sys
from pathlib import Path

import jax

import benchharness as bh
from benchharness.registry.plugins import load_plugins
from benchharness.runtime import devices


@bh.registry.callbacks.register("shares")
def shares(trial):
    def measure(snapshot):
        leaves = jax.tree.leaves(snapshot.state)
        held = collections.Counter()
        for leaf in leaves:
            held.update({shard.device: shard.data.nbytes for shard in leaf.addressable_shards})
        return {"device": max(held.values()) / sum(leaf.nbytes for leaf in leaves)}

    return measure


def refuse_to_gather(array):
    # The top eigenvector, which is the size of the parameters, is the only thing gathered.
    assert array.is_fully_replicated or array.ndim == 1, f"gathered {array.shape}"
    return to_host(array)


to_host = devices.to_host
request = json.loads(sys.argv[1])
load_plugins([Path(__file__).parents[1] / "plugins" / "noisy.py"])
for directory, overrides in request["trials"].items():
    devices.to_host = to_host if overrides.get("initializer") == "lsuv" else refuse_to_gather
    hparams = bh.build_hparams(hparam_overrides=overrides)
    list(bh.train(hparams, Path(directory), **request["options"]))
