"""AdamW that ignores every other batch, and so needs exactly twice the data."""

import optax


def wasteful(learning_rate, beta1=0.9, beta2=0.999, weight_decay=0.0, mask=None):
    adamw = optax.adamw(learning_rate, beta1, beta2, weight_decay=weight_decay, mask=mask)
    return optax.conditionally_mask(adamw, lambda step: step % 2 == 0)
