"""SGD as an AlgoPerf submission that keeps every kind of state, and uses every optional part."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
from algoperf import spec


class History:
    def __init__(self):
        self.params = collections.deque(maxlen=3)
        self.preparations = []


def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    initial = jax.tree.map(jnp.copy, model_params)
    return {
        "pull": lambda params: jax.tree.map(lambda w, w0: w + 0.1 * (w0 - w), params, initial),
        "history": History(),
        "generator": np.random.default_rng(np.asarray(rng)),
        "held": None,
        "rate": hyperparameters.rate,
    }


@functools.partial(jax.jit, static_argnums=0)
def descend(workload, params, model_state, batch, rng, rate):
    def loss(params):
        logits, new_state = workload.model_fn(
            params, batch, model_state, spec.ForwardPassMode.TRAIN, rng, update_batch_norm=True
        )
        return workload.loss_fn(batch["targets"], logits)["per_example"].mean(), new_state

    grads, new_state = jax.grad(loss, has_aux=True)(params)
    return jax.tree.map(lambda w, g: w - rate * g, params, grads), new_state


def update_params(
    workload, current_param_container, model_state, batch, optimizer_state, eval_results, rng, **_
):
    state = optimizer_state
    params, state["held"] = state["held"] or current_param_container, None
    latest_error = eval_results[-1][1]["validation/error_rate"] if eval_results else 1.0
    rate = state["rate"] * state["generator"].uniform(0.5, 1) * latest_error
    params, model_state = descend(workload, state["pull"](params), model_state, batch, rng, rate)
    state["history"].params.append(params)
    return state, params, model_state


def prepare_for_eval(current_param_container, model_state, optimizer_state, global_step, **_):
    """A second call in a row would hold the average in place of the trained parameters."""
    history, optimizer_state["held"] = optimizer_state["history"], current_param_container
    history.preparations.append(np.int32(global_step))
    mean = jax.tree.map(lambda *ws: sum(ws) / len(ws), *history.params)
    return optimizer_state, mean, model_state


def data_selection(workload, input_queue, state, params, model_state, hparams, global_step, rng):
    if global_step % 2:
        next(input_queue)
    return next(input_queue)
