"""Optimizers as their authors write them, under names that say nothing."""

import optax

import benchharness as bh

register = bh.registry.optimizers.register


@register("own_adamw", traceable=True)
def own_adamw(learning_rate, b1=0.8, b2=0.95, eps=1e-8, weight_decay=0.0, mask=None):
    return optax.adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=mask)


@register("own_lion", traceable=True)
def own_lion(learning_rate, beta1=0.9, beta2=0.99, weight_decay=0.0, mask=None):
    return optax.lion(learning_rate, beta1, beta2, weight_decay=weight_decay, mask=mask)


@register("own_heavy_ball")
def own_heavy_ball(learning_rate, momentum=0.9, weight_decay=0.0, mask=None):
    return optax.chain(
        optax.add_decayed_weights(weight_decay, mask), optax.sgd(learning_rate, momentum)
    )


@register("own_averaged", traceable=True)
def own_averaged(learning_rate):
    return optax.contrib.schedule_free_sgd(learning_rate)


@register("own_normalized", traceable=True)
def own_normalized(learning_rate, weight_decay=0.0):
    """Its norm is over all tensors, and it takes no mask."""
    return optax.chain(
        optax.normalize_by_update_norm(),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def _powered(learning_rate, power):
    return optax.stateless_with_tree_map(
        lambda grad, _: -learning_rate * grad * (abs(grad) + 1e-8) ** (power - 1)
    )


@register("own_power", traceable=True)
def own_power(learning_rate, power=0.5, eps=1e-3, off=0.0, memory=0.99):
    return _powered(learning_rate, power)


@register("own_declared", traceable=True, search={"power": (0, 1), "form": ["x", "y"]})
def own_declared(learning_rate, power=0.5, other=2.0, form="x"):
    return _powered(learning_rate, power)


@register("own_many", traceable=True)
def own_many(learning_rate, power=0.5, a=2.0, b=-3.0, c=4.0):
    return _powered(learning_rate, power)


@register("own_misdeclared", search={"pover": (0, 1)})
def own_misdeclared(learning_rate, power=0.5):
    return _powered(learning_rate, power)
