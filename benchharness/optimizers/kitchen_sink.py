"""An optimizer written in JSON, as a chain of optax's transformations."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import optax

from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.bounds import BelowOne, NonNegative, Positive
from benchharness.hyperparameters.values import convert, convert_all
from benchharness.optimizers.core.rates import Rate
from benchharness.optimizers.core.roles import layer_by_layer, role_finder
from benchharness.params.patterns import Mask, mask_of, matching
from benchharness.params.roles import Roles
from benchharness.registry import optimizers
from benchharness.registry.signature import REQUIRED, Hparam

_DECAY = "add_decayed_weights"
_PER_TENSOR = ("centralize", "clip_by_block_rms", "scale_by_trust_ratio")
_BETA1, _BETA2 = Hparam(BelowOne, 0.9), Hparam(BelowOne, 0.999)
_EPSILON, _LIMIT = Hparam(NonNegative, 1e-8), Hparam(Positive, 1.0)
_ADAM = {"beta1": _BETA1, "beta2": _BETA2, "epsilon": _EPSILON}

# Name -> (optax function, its hparams in the order of its positional arguments).
TRANSFORMS: dict[str, tuple[Callable[..., Any], dict[str, Hparam]]] = {
    _DECAY: (optax.add_decayed_weights, {}),
    "centralize": (optax.centralize, {}),
    "clip": (optax.clip, {"limit": _LIMIT}),
    "clip_by_block_rms": (optax.clip_by_block_rms, {"limit": _LIMIT}),
    "clip_by_global_norm": (optax.clip_by_global_norm, {"limit": _LIMIT}),
    "ema": (optax.ema, {"beta1": _BETA1, "debias": Hparam(bool, True)}),
    "scale": (optax.scale, {"factor": Hparam(float, REQUIRED)}),
    "scale_by_adam": (optax.scale_by_adam, _ADAM),
    "scale_by_amsgrad": (optax.scale_by_amsgrad, _ADAM),
    "scale_by_lion": (optax.scale_by_lion, {"beta1": _BETA1, "beta2": Hparam(BelowOne, 0.99)}),
    "scale_by_rms": (optax.scale_by_rms, {"beta2": Hparam(BelowOne, 0.9), "epsilon": _EPSILON}),
    "scale_by_rss": (
        optax.scale_by_rss,
        {
            "initial_accumulator_value": Hparam(NonNegative, 0.1),
            "epsilon": Hparam(NonNegative, 1e-7),
        },
    ),
    "scale_by_sign": (optax.scale_by_sign, {}),
    "scale_by_trust_ratio": (optax.scale_by_trust_ratio, {}),
    "trace": (optax.trace, {"momentum": Hparam(BelowOne, 0.9), "nesterov": Hparam(bool, False)}),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Link:
    """One item of the chain, applied to the tensors that match `include` and not `exclude`."""

    name: str
    hparams: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.name not in TRANSFORMS:
            hint = suggestion(self.name, TRANSFORMS) or f" It has {', '.join(TRANSFORMS)}."
            raise InputError(f"kitchen_sink has no transformation named {self.name!r}.{hint}")
        _, schema = TRANSFORMS[self.name]
        object.__setattr__(self, "hparams", convert_all(self.hparams, schema, self.name))

    def paths(self, roles: Roles) -> set[str]:
        included = matching(self.include, roles, f"the include of {self.name}")
        return included - matching(self.exclude, roles, f"the exclude of {self.name}")


_JUST_ADAM = (Link(name="scale_by_adam"),)


@optimizers.register("kitchen_sink", traceable=True)
def kitchen_sink(
    learning_rate: Rate,
    decay_mask: Mask = None,
    *,
    transforms: tuple[Link, ...] = _JUST_ADAM,
    weight_decay: NonNegative = 0.0,
) -> optax.GradientTransformation:
    """Applies a chain of optax transformations, and then the learning rate.

    Args:
        learning_rate: A number or an optax schedule.
        decay_mask: An optax mask of the tensors to decay; all of them by default.
        transforms: The chain. Each item has a `name`, and optionally `hparams` and the lists of
            path patterns `include` and `exclude`.
        weight_decay: Applied at the end of the chain, or where it has `add_decayed_weights`.

    Example:
        >>> optimizer = bh.registry.optimizers.get("kitchen_sink")(0.1, weight_decay=0.01)
        >>> state = optimizer.init({"kernel": jnp.ones((3, 2))})
    """
    links = convert(transforms, tuple[Link, ...], "transforms")
    if all(link.name != _DECAY for link in links):
        links = (*links, Link(name=_DECAY))

    roles_of = role_finder()

    def build(link: Link) -> optax.GradientTransformation:
        function, _ = TRANSFORMS[link.name]
        arguments = (weight_decay, decay_mask) if link.name == _DECAY else link.hparams.values()
        step = function(*arguments)
        return optax.masked(
            layer_by_layer(step) if link.name in _PER_TENSOR else step,
            lambda params: mask_of(link.paths(roles_of(params)))(params),
        )

    return optax.chain(*map(build, links), optax.scale_by_learning_rate(learning_rate))
