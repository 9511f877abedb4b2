"""The optimizers of optax that need more than a learning rate to be right in the harness.

Each function takes optax's factory and what the harness supplies. Its keyword-only parameters
are hparams, which replace the factory's parameters of the same name. `own` has the others.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import BelowOne, NonNegative, Positive, PositiveInt
from benchharness.hyperparameters.config import Choice
from benchharness.hyperparameters.values import convert_all
from benchharness.optimizers.core.extra_args import ExtraPasses
from benchharness.optimizers.core.foreign import blaming_optimizer, guarded
from benchharness.optimizers.core.protocol import Optimizer, as_optimizer, is_off
from benchharness.optimizers.core.rates import Rate, scaled
from benchharness.optimizers.core.roles import layer_by_layer, role_finder
from benchharness.params.layers import Layers, is_layers
from benchharness.params.paths import Tree, map_with_path
from benchharness.params.patterns import Mask
from benchharness.params.roles import Roles, TensorRole
from benchharness.registry import optimizers

Factory = Callable[..., Any]
Hparams = Mapping[str, Any]

_NONE: Hparams = {}


@dataclasses.dataclass(frozen=True)
class Supplied:
    rate: Rate
    key: jax.Array
    roles: Roles
    decay_mask: Mask


def plain(factory: Factory, given: Supplied, **own: Any) -> Any:
    return factory(given.rate, **own)


def layerwise(factory: Factory, given: Supplied, **own: Any) -> Any:
    return layer_by_layer(factory(given.rate, **own))


def noisy_sgd(factory: Factory, given: Supplied, **own: Any) -> Any:
    return factory(given.rate, key=given.key, **own)


def averaged(factory: Factory, given: Supplied, **own: Any) -> Any:
    optimizer = factory(given.rate, **own)
    return as_optimizer(optimizer, eval_params=optax.contrib.schedule_free_eval_params)


def muon(factory: Factory, given: Supplied, *, adam_lr_ratio: NonNegative = 1.0, **own: Any) -> Any:
    if given.decay_mask and not is_off(own["adam_weight_decay"]):
        raise InputError(
            "optax.contrib.muon has no mask for adam_weight_decay, so it cannot follow "
            "weight_decay_exclude. The built-in muon can."
        )
    adam_rate = scaled(given.rate, adam_lr_ratio)
    return _on_kernels(factory(given.rate, adam_learning_rate=adam_rate, **own), "muon")


def galore(factory: Factory, given: Supplied, **own: Any) -> Any:
    return _on_kernels(factory(given.rate, **own), "galore")


def sophia(factory: Factory, given: Supplied, **own: Any) -> Any:
    estimator = optax.contrib.hutchinson_estimator_diag_hessian(given.key)

    def passes(state: Tree, step: jax.Array) -> tuple[Any, Any]:
        # A Hessian-vector product takes values and tangents each way.
        count = 2 * (step % own["update_interval"] == 0)
        return count, count

    return _counting(factory(given.rate, hessian_diagonal_fn=estimator, **own), passes)


def lbfgs(
    factory: Factory,
    given: Supplied,
    *,
    linesearch: Literal["zoom", "backtracking"] | None = "zoom",
    linesearch_hparams: Hparams = _NONE,
    **own: Any,
) -> Any:
    if linesearch is None:
        return factory(given.rate, linesearch=None, **own)
    if linesearch == "zoom":
        defaults = {"max_linesearch_steps": 20, "initial_guess_strategy": "one"}
        search = optax.scale_by_zoom_linesearch(**{**defaults, **linesearch_hparams})
    else:
        defaults = {"max_backtracking_steps": 20}
        search = optax.scale_by_backtracking_linesearch(**{**defaults, **linesearch_hparams})

    def passes(state: Tree, step: jax.Array) -> tuple[Any, Any]:
        tries = optax.tree.get(state, "num_linesearch_steps")
        return tries, tries if linesearch == "zoom" else linesearch_hparams.get("store_grad", 0)

    return _counting(factory(given.rate, linesearch=search, **own), passes)


def sam(
    factory: Factory,
    given: Supplied,
    *,
    optimizer: str = "optax.sgd",
    optimizer_hparams: Hparams = _NONE,
    adv_optimizer: str = "optax.sgd",
    adv_optimizer_hparams: Hparams = _NONE,
    rho: Positive = 0.05,
    **own: Any,
) -> Any:
    outer = _inner("optimizer", optimizer, optimizer_hparams, given)
    uphill = dataclasses.replace(given, rate=rho, decay_mask=None)
    adversary = optax.chain(
        optax.normalize_by_update_norm(eps=1e-12),  # `contrib.normalize` would divide 0 by 0.
        _inner("adv_optimizer", adv_optimizer, adv_optimizer_hparams, uphill),
    )
    # In the other mode every second step goes uphill, and reports would evaluate the model there.
    return factory(outer, adversary, opaque_mode=True, **own)


def mechanize(
    factory: Factory,
    given: Supplied,
    *,
    base_optimizer: str = "optax.adam",
    base_optimizer_hparams: Hparams = _NONE,
    **own: Any,
) -> Any:
    return factory(_inner("base_optimizer", base_optimizer, base_optimizer_hparams, given), **own)


def schedule_free(
    factory: Factory,
    given: Supplied,
    *,
    base_optimizer: str = "optax.sgd",
    base_optimizer_hparams: Hparams = _NONE,
    **own: Any,
) -> Any:
    base = _inner("base_optimizer", base_optimizer, base_optimizer_hparams, given)
    return averaged(lambda rate: factory(base, rate, **own), given)


def lookahead(
    factory: Factory,
    given: Supplied,
    *,
    fast_optimizer: str = "optax.sgd",
    fast_optimizer_hparams: Hparams = _NONE,
    sync_period: PositiveInt = 5,
    slow_step_size: BelowOne = 0.5,
    **own: Any,
) -> Any:
    """Optax wants both copies in the parameters. Here the slow one is in the state."""
    fast = _inner("fast_optimizer", fast_optimizer, fast_optimizer_hparams, given)
    inner = factory(fast, sync_period, slow_step_size, **own)

    def init(params: Tree) -> Tree:
        return {"inner": inner.init(optax.LookaheadParams(params, params)), "slow": params}

    def update(grads: Tree, state: Tree, params: Tree) -> Tree:
        both = optax.LookaheadParams(params, state["slow"])
        updates, inner_state = inner.update(grads, state["inner"], both)
        slow = optax.apply_updates(both.slow, updates.slow)
        return updates.fast, {"inner": inner_state, "slow": slow}

    transformation = optax.GradientTransformation(init, update)
    return as_optimizer(transformation, eval_params=lambda state, params: state["slow"])


def _inner(key: str, name: str, hparams: Hparams, given: Supplied) -> Optimizer:
    """The optimizer that a wrapper's hparam `key` names."""
    component = optimizers.component(name)
    if component.bridge:
        raise InputError(f"opt_hparams.{key} must be written for optax, not {component.bridge}.")
    prefix = f"opt_hparams.{key}_hparams."
    choice = Choice(component, convert_all(hparams, component.schema, name, prefix=prefix))
    takes = inspect.signature(component.adapted.build).parameters.keys() - component.schema.keys()
    if given.decay_mask and "decay_mask" not in takes:
        raise InputError(f"weight_decay_exclude is set, but {name} takes no mask for weight decay.")
    supplied = {k: getattr(given, k) for k in takes & {"key", "roles", "decay_mask"}}
    with blaming_optimizer(name):
        built = choice(given.rate, **supplied)
    if getattr(built, "eval_params", None):
        raise InputError(
            f"opt_hparams.{key} cannot be {name}, which is evaluated at an average that the "
            "wrapper would hide."
        )
    return guarded(as_optimizer(built), name)


def _counting(inner: Any, passes: Callable[[Tree, jax.Array], tuple[Any, Any]]) -> Optimizer:
    """Sums `passes(state, step)`, the extra forward and backward passes of the step just taken."""

    def init(params: Tree) -> Tree:
        return inner.init(params), ExtraPasses(*jnp.zeros(3, jnp.int32))

    def update(grads: Tree, state: Tree, params: Tree = None, **extra: Any) -> Tree:
        updates, own = inner.update(grads, state[0], params, **extra)
        counts = ExtraPasses(*passes(own, state[1].steps), jnp.int32(1))
        return updates, (own, optax.tree.add(state[1], counts))

    return Optimizer(init, update)


def _on_kernels(inner: optax.GradientTransformation, rule: str) -> Optimizer:
    """Shows `inner` each input or hidden kernel as matrices, and every other tensor as a vector.

    Optax applies `rule` to whatever has two axes. That would include embeddings and the head, and
    leave out convolutions, attention and stacked layers.
    """
    roles_of = role_finder()

    def follows_rule(role: TensorRole) -> bool:
        return role.role in ("input", "hidden") and len(role.layer_shape) > 1

    def show(role: TensorRole, tensor: jax.Array) -> Tree:
        if not follows_rule(role):
            return tensor.ravel()
        matrices = jnp.unstack(role.to_matrices(tensor))
        return Layers(matrices) if len(matrices) > 1 else matrices[0]

    def restore(role: TensorRole, shown: Tree) -> jax.Array:
        if not follows_rule(role):
            return shown.reshape(role.shape)
        return role.from_matrices(jnp.stack(shown.layers) if is_layers(shown) else shown)

    def update(grads: Tree, state: Tree, params: Tree = None, **extra: Any) -> Tree:
        roles = roles_of(grads)
        shown, state = inner.update(roles.map(show, grads), state, roles.map(show, params))
        return map_with_path(lambda at, u: restore(roles[at], u), shown, is_leaf=is_layers), state

    optimizer = Optimizer(lambda params: inner.init(roles_of(params).map(show, params)), update)
    optimizer.group_names = lambda params: {
        path: rule if follows_rule(role) else "adam" for path, role in roles_of(params).items()
    }
    return optimizer
