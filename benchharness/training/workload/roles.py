"""The table of roles of a workload's model: traced, then overridden by `param_roles`."""

import dataclasses
import glob
import warnings
from collections.abc import Callable

import flax.linen as nn
import jax

from benchharness.errors import InputError
from benchharness.hyperparameters.config import Config
from benchharness.hyperparameters.schema import Role, TrainingHparams
from benchharness.params.paths import Tree
from benchharness.params.patterns import ROLE_PREFIX, first_matches, matching
from benchharness.params.roles import PRODUCT_ROLES, Roles, TensorRole
from benchharness.params.tracing.interpreter import trace_roles
from benchharness.training.workload.network import Network

_RULE_DEPENDS_ON_ROLE = ("kl_shampoo", "mars", "muon", "normuon", "scion", "soap")


@dataclasses.dataclass(frozen=True)
class ModelRoles:
    """`unclear` has the matrices whose role neither the trace nor the user gave."""

    traced: Roles
    unclear: list[str]


def find_roles(
    module: nn.Module,
    inputs: Tree,
    rules: tuple[tuple[str, Role], ...],
    by_products_alone: bool = False,
) -> ModelRoles:
    # Without quantization, casts and the CPU's layers, which would only blur the products.
    network = Network(module, TrainingHparams(), has_cpu_layers=False)
    params, state = jax.eval_shape(lambda x: network.init(jax.random.key(0), x), inputs)
    roles = trace_roles(
        lambda p, s, x: network.apply(p, s, x, 0)[0], params, state, inputs, by_products_alone
    )
    if unknown := [p for p, role in roles.items() if role.role == "other"]:
        roles |= _roles_in_training(network, params, state, inputs, unknown)
    chosen = first_matches(rules, roles, "param_roles")
    for path, role in chosen.items():
        if role in PRODUCT_ROLES and not (roles[path].is_kernel or _is_matrix(roles[path])):
            raise InputError(
                f"param_roles gives {path} the role {role}, but it has the shape "
                f"{roles[path].shape}, so it is no matrix. Use a narrower pattern."
            )
        roles[path] = roles[path].as_role(role)
    unclear = [
        p for p, r in roles.items() if r.role == "other" and _is_matrix(r) and p not in chosen
    ]
    return ModelRoles(roles, unclear)


def _roles_in_training(
    network: Network, params: Tree, state: Tree, inputs: Tree, paths: list[str]
) -> dict[str, TensorRole]:
    """For tensors that evaluation does not use, such as an auxiliary head or a mask token."""
    try:
        roles = trace_roles(
            lambda p, s, x: network.apply(p, s, x, 0, jax.random.key(0))[0], params, state, inputs
        )
    except Exception:  # It may need several examples, or only be evaluated. The step's check tells.
        return {}
    return {path: roles[path] for path in paths}


def check_roles_are_clear(roles: ModelRoles, config: Config) -> None:
    """A hidden matrix that is taken for something else would not get the optimizer's own rule."""
    if roles.unclear and config.optimizer.name in _RULE_DEPENDS_ON_ROLE:
        raise InputError(_about_unclear(roles, config))


def warn_of_doubts(roles: ModelRoles, config: Config) -> None:
    if roles.unclear:
        warnings.warn(_about_unclear(roles, config))


def _about_unclear(roles: ModelRoles, config: Config) -> str:
    name = config.optimizer.name
    reader = name if name in _RULE_DEPENDS_ON_ROLE else "whatever goes by roles"
    return (
        f"the role of {', '.join(roles.unclear[:5])} is unclear, so {reader} would not treat it as "
        f'a matrix. Set it with param_roles, as in [["{roles.unclear[0]}", "hidden"]], or to other '
        "if it is none. (benchharness params)"
    )


def with_paths_for_roles(training: TrainingHparams, roles: Callable[[], Roles]) -> TrainingHparams:
    """Replaces each `role:` pattern of quantization by the layers whose kernels have that role."""
    settings = training.quantization

    def layers(pattern: str, key: str) -> list[str]:
        if not pattern.startswith(ROLE_PREFIX):
            return [pattern]
        paths = sorted(matching([pattern], roles(), f"quantization.{key}"))
        return [glob.escape(path.removesuffix("/kernel") or "/") for path in paths]

    patterns = *settings.unsigned, *(rule.layers for rule in settings.exceptions)
    if not any(pattern.startswith(ROLE_PREFIX) for pattern in patterns):
        return training
    exceptions = tuple(
        dataclasses.replace(rule, layers=layer)
        for rule in settings.exceptions
        for layer in layers(rule.layers, "exceptions")
    )
    unsigned = tuple(
        layer for pattern in settings.unsigned for layer in layers(pattern, "unsigned")
    )
    settings = dataclasses.replace(settings, exceptions=exceptions, unsigned=unsigned)
    return dataclasses.replace(training, quantization=settings)


def _is_matrix(tensor: TensorRole) -> bool:
    return sum(size > 1 for size in tensor.layer_shape) > 1
