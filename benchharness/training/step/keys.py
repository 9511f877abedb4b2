"""Every random key of a trial comes from its seed, a purpose and the step."""

import enum

import jax


class Purpose(enum.IntEnum):
    """Separate streams, so that dropout, say, does not change what the augmentation draws."""

    PARAMETERS = 0
    INITIALIZER = 1
    AUGMENTATION = 2
    DROPOUT = 3
    OPTIMIZER = 4


def key_for(
    purpose: Purpose, seed: jax.typing.ArrayLike, *counters: jax.typing.ArrayLike
) -> jax.Array:
    key = jax.random.key(seed, impl="threefry2x32")
    for counter in (int(purpose), *counters):
        key = jax.random.fold_in(key, counter)
    return key
