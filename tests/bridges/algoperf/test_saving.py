"""A submission's state through JSON and arrays."""

import collections
import json
import random
import sys

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import benchharness as bh
from benchharness.bridges.algoperf.saving import StateCodec

Pair = collections.namedtuple("Pair", "first second")


@flax.struct.dataclass
class Counted:
    value: object
    count: int = flax.struct.field(pytree_node=False)


def codec(fresh):
    return StateCodec(fresh, sys.modules[__name__])


def through_a_checkpoint(state, fresh):
    layout, arrays = codec(fresh).encode(state)
    return codec(fresh).decode(json.loads(json.dumps(layout)), arrays)


def test_values_and_types_survive_though_the_structure_has_changed():
    state = {
        "function": len,
        "late": Pair(jnp.asarray(0.1), np.float64(0.1)),
        "node": Counted([jnp.ones(2, jnp.bfloat16), np.zeros((0, 3))], 1),
        "a/b": {1: float("inf"), "1": 2**80, (2, "x"): None},
        "a.b": collections.deque([jax.random.key(3)], 4),
    }
    restored = through_a_checkpoint(state, {"function": len, "node": Counted(None, 1)})
    assert repr(restored) == repr(state)


@pytest.mark.parametrize("fresh", [lambda: 0, random.Random(0)])
def test_what_cannot_be_saved_gets_a_warning(fresh):
    changed = (lambda: 1) if callable(fresh) else fresh
    with pytest.warns(UserWarning, match="cannot hold the .* at /optimizer_state/state/0"):
        codec([fresh]).encode([changed])


def test_a_changed_static_field_is_refused():
    with pytest.raises(bh.InputError, match="it has a Counted"):
        through_a_checkpoint(Counted(1.0, 2), Counted(1.0, 1))


def test_a_checkpoint_cannot_name_a_class_to_import():
    layout = {"kind": "object", "type": "subprocess.Popen", "children": [], "keys": []}
    with pytest.raises(bh.InputError, match="cannot be restored"):
        codec(None).decode(layout, {})
