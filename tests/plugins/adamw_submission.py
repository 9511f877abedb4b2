"""AdamW as an AlgoPerf submission, with the harness's schedule `cosine_warmup`."""

import functools

import jax
import jax.numpy as jnp
import optax
from algoperf import jax_sharding_utils, spec


def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    peak, warmup = hyperparameters.learning_rate, getattr(hyperparameters, "warmup_steps", 0)

    def schedule(step):
        progress = (step - warmup) / max(workload.step_hint - warmup, 1)
        decayed = (1 + jnp.cos(jnp.pi * progress)) / 2
        return peak * jnp.where(step < warmup, step / max(warmup, 1), decayed)

    optimizer = optax.adamw(
        schedule,
        b1=getattr(hyperparameters, "beta1", 0.9),
        b2=getattr(hyperparameters, "beta2", 0.999),
        eps=getattr(hyperparameters, "epsilon", 1e-8),
        weight_decay=getattr(hyperparameters, "weight_decay", 0.0),
    )
    if hasattr(hyperparameters, "grad_clip") and hyperparameters.grad_clip:
        optimizer = optax.chain(optax.clip_by_global_norm(hyperparameters.grad_clip), optimizer)
    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape_tuple), workload.param_shapes)
    return optimizer.init(zeros), optimizer.update


@functools.partial(
    jax.jit,
    static_argnums=(0, 1),
    donate_argnums=(2, 3, 4),
    out_shardings=jax_sharding_utils.get_replicate_sharding(),
)
def train_step(workload, update, moments, params, model_state, batch, rng, dropout, smoothing):
    def mean_loss(params):
        logits, new_state = workload.model_fn(
            params, batch, model_state, spec.ForwardPassMode.TRAIN, rng, True, dropout
        )
        loss = workload.loss_fn(batch["targets"], logits, batch.get("weights"), smoothing)
        return loss["summed"] / loss["n_valid_examples"], new_state

    grads, new_state = jax.grad(mean_loss, has_aux=True)(params)
    updates, moments = update(grads, moments, params)
    return moments, optax.apply_updates(params, updates), new_state


def update_params(
    workload,
    current_param_container,
    current_params_types,
    model_state,
    hyperparameters,
    batch,
    loss_type,
    optimizer_state,
    eval_results,
    global_step,
    rng,
    train_state=None,
):
    moments, update = optimizer_state
    moments, params, model_state = train_step(
        workload,
        update,
        moments,
        current_param_container,
        model_state,
        batch,
        rng,
        getattr(hyperparameters, "dropout_rate", None),
        getattr(hyperparameters, "label_smoothing", 0.0),
    )
    return (moments, update), params, model_state


def get_batch_size(workload_name):
    return {"mnist": 64}[workload_name]


def data_selection(
    workload,
    input_queue,
    optimizer_state,
    current_param_container,
    model_state,
    hyperparameters,
    global_step,
    rng,
):
    return next(input_queue)
