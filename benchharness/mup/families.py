"""Which rule of muP an optimizer follows."""

from benchharness.errors import InputError
from benchharness.hyperparameters.config import Choice
from benchharness.optimizers.shampoo.grafting import GraftingType
from benchharness.registry.table import Family

_COUPLED_DECAY = tuple(
    f"torch.optim.{name}" for name in ("Adagrad", "Adam", "Adamax", "NAdam", "RMSprop")
)
"""They add the decay to the gradient before normalizing it, unless told otherwise."""

_MEMBERS: dict[Family, tuple[str, ...]] = {
    "sgd": ("sgd", "momentum", "nesterov", "schedule_free_sgd", "optax.sgd", "torch.optim.SGD"),
    "adam": (
        *("adam", "nadamw", "adabelief", "ademamix", "lion", "rmsprop", "adagrad"),
        *("schedule_free_adamw", "distributed_shampoo"),
        *("optax.adam", "optax.adamw", "optax.nadam", "optax.nadamw", "optax.adabelief"),
        *("optax.adamax", "optax.adamaxw", "optax.amsgrad", "optax.lion", "optax.rmsprop"),
        *("optax.adagrad", "torch.optim.AdamW", *_COUPLED_DECAY),
    ),
    "muon": ("muon", "normuon", "torch.optim.Muon"),
    "soap": ("soap",),
}
_ADAM_GRAFTS = (GraftingType.RMSPROP, GraftingType.ADAGRAD, GraftingType.SQRT_N)


def family_of(optimizer: Choice, parameterization: str) -> str:
    """Refuses an optimizer whose rule is unknown, since a wrong one would handicap it quietly."""
    name, hparams, component = optimizer.name, optimizer.hparams, optimizer.component
    family = component.family or next((key for key in _MEMBERS if name in _MEMBERS[key]), None)
    if family is None and component.is_built_in:
        known = [member for members in _MEMBERS.values() for member in members if "." not in member]
        raise InputError(
            f"{parameterization} has no rule for the optimizer {name}. Use the parameterization "
            f"standard, or one of {', '.join(sorted(known))}."
        )
    if family is None:
        raise InputError(
            f"{parameterization} must know how the steps of the optimizer {name} scale with the "
            'model. Register it with its family, as in register("mine", family="adam"). The '
            f"families are {', '.join(_MEMBERS)}."
        )
    if name == "distributed_shampoo" and hparams["graft_type"] not in _ADAM_GRAFTS:
        raise InputError(
            f"{parameterization} has no rule for Shampoo with the graft_type "
            f"{hparams['graft_type'].name}. Set opt_hparams.graft_type to one of "
            f"{', '.join(graft.name for graft in _ADAM_GRAFTS)}."
        )
    is_coupled = name in _COUPLED_DECAY and not hparams.get("decoupled_weight_decay")
    if is_coupled and hparams["weight_decay"]:
        raise InputError(
            f"{name} adds its weight_decay to the gradient, and {parameterization} has no rule for "
            "that. Use torch.optim.AdamW, or a weight_decay of 0."
        )
    return family
