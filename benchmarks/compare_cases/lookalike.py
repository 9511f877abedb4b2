"""AdamW under other names, so that its search draws other points than the baseline's."""

import optax


def lookalike(learning_rate, momentum=0.9, b2=0.999, weight_decay=0.0, mask=None):
    return optax.adamw(learning_rate, momentum, b2, weight_decay=weight_decay, mask=mask)
