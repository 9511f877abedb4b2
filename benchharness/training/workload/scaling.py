"""Compares a model with its base model, by tracing both."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

import jax

from benchharness.datasets.core.dataset import DataSpec
from benchharness.errors import InputError
from benchharness.hyperparameters.config import Choice, base_model
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.mup.branches import depth_of, find_branches, sites_to_scale
from benchharness.mup.dataflow import Dataflow
from benchharness.mup.multipliers import Site
from benchharness.mup.ratios import Ratios
from benchharness.params.paths import Tree
from benchharness.params.roles import Roles
from benchharness.training.workload.network import Network
from benchharness.training.workload.roles import find_roles


@dataclasses.dataclass(frozen=True)
class MupScaling:
    """Empty under `standard`.

    Attributes:
        multipliers: For the outputs of residual branches and of tied output layers.
        narrow: The model with the base's widths and its own depth.
        doubts: What muP may be unable to correct in this model.
        faults: What makes muP wrong for it. Such a model can be evaluated, but not trained.
    """

    ratios: Mapping[str, Ratios] = dataclasses.field(default_factory=dict)
    multipliers: Mapping[Site, float] = dataclasses.field(default_factory=dict)
    narrow: Choice | None = None
    doubts: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class _Traced:
    model: Choice
    data: DataSpec
    inputs: Tree

    def with_hparams_of(self, other: "_Traced", keys: list[str]) -> "_Traced":
        model = self.model.replace(**{key: other.model.hparams[key] for key in keys})
        return dataclasses.replace(self, model=model)

    def roles(self, training: TrainingHparams) -> Roles:
        return find_roles(self.model(self.data), self.inputs, training.param_roles).traced

    @functools.cached_property
    def _network(self) -> Network:
        return Network(self.model(self.data), TrainingHparams(), has_cpu_layers=False)

    @functools.cached_property
    def variables(self) -> tuple[Tree, Tree]:
        return jax.eval_shape(lambda x: self._network.init(jax.random.key(0), x), self.inputs)

    @property
    def structure(self) -> Tree:
        return jax.tree.structure(self.variables[0])

    @property
    def shapes(self) -> set[tuple[int, ...]]:
        return {tensor.shape for tensor in jax.tree.leaves(self.variables[0])}

    @functools.cached_property
    def flow(self) -> Dataflow:
        apply = self._network.apply
        return Dataflow(lambda p, s, x: apply(p, s, x, 0)[0], *self.variables, self.inputs)


def find_scaling(
    model: Choice, training: TrainingHparams, data: DataSpec, inputs: Tree
) -> MupScaling:
    if training.parameterization == "standard":
        return MupScaling()
    own, base = (_Traced(choice, data, inputs) for choice in (model, base_model(model, training)))
    roles = own.roles(training)
    with _blaming_base():
        narrow = _at_own_depth(base, own)
        base_roles = narrow.roles(training)
    ratios = {path: Ratios(tensor, base_roles[path]) for path, tensor in roles.items()}
    for path, tensor in roles.items():
        if tensor.role == "other" and tensor.layer_shape != base_roles[path].layer_shape:
            raise InputError(
                f"{training.parameterization} cannot scale {path}, whose role is unclear. Set it "
                f'with param_roles, as in [["{path}", "hidden"]]. (benchharness params)'
            )
    multipliers = _of_tied_outputs(own.flow, ratios)
    if training.parameterization == "completep":
        branches, base_branches = find_branches(own.flow), find_branches(base.flow)
        if not (branches and base_branches):
            raise InputError(
                f"completep scales residual branches, such as f in x + f(x), and found none in "
                f"{'the base of ' if branches else ''}the model {model.name}. Use mup."
            )
        depth = depth_of(branches) / depth_of(base_branches)
        sites = sites_to_scale(own.flow, branches)
        if depth != 1:
            multipliers |= dict.fromkeys(sites, 1 / depth)
        for path in {path for branch in branches for path in branch.paths}:
            ratios[path] = dataclasses.replace(ratios[path], depth=depth)
    doubts = _doubts_of_attention(own.flow, narrow.flow)
    faults = _faults_of_logits(own.flow, narrow.flow)
    return MupScaling(ratios, multipliers, narrow.model, doubts, faults)


@contextlib.contextmanager
def _blaming_base() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"in the model of base_hparams, {error}") from None


def _at_own_depth(base: _Traced, own: _Traced) -> _Traced:
    """The base with the model's own value of each hparam that adds or removes tensors."""
    if base.structure == own.structure:
        return base
    changed = [key for key, value in own.model.hparams.items() if value != base.model.hparams[key]]
    depth_keys = []
    for key in changed:
        with contextlib.suppress(InputError):  # A width may be invalid without the others.
            if base.with_hparams_of(own, [key]).structure != base.structure:
                depth_keys.append(key)
    narrow = base.with_hparams_of(own, depth_keys)
    keeps_widths = base.shapes <= narrow.shapes or narrow.shapes <= base.shapes
    if narrow.structure != own.structure or not keeps_widths:
        raise InputError(
            f"{', '.join(depth_keys or changed)} changes both the number of tensors and their "
            "sizes, so they cannot be paired with the model's. Give the base as many layers as "
            "the model has."
        )
    return narrow


def _of_tied_outputs(flow: Dataflow, ratios: Mapping[str, Ratios]) -> dict[Site, float]:
    """One tensor cannot have the variance and rate of both roles, so its logits are divided."""
    multipliers, sites = {}, {node.site for node in flow.nodes}
    for path, own in ratios.items():
        if own.tensor.is_tied:
            site = path.removesuffix("/value").rpartition("/")[0] or "/", "attend"
            if site not in sites:
                raise InputError(
                    f"{path} is both an embedding and a kernel, so muP must scale its product. "
                    "Compute that with the method attend of nn.Embed, or untie the two."
                )
            if own.fan_out != 1:
                multipliers[site] = 1 / own.fan_out
    return multipliers


def _doubts_of_attention(own: Dataflow, narrow: Dataflow) -> tuple[str, ...]:
    sizes, base_sizes = ({node.summed for node in flow.nodes} - {None} for flow in (own, narrow))
    if sizes == base_sizes:
        return ()
    return (
        "the size of attention's heads seems to differ from the base model's. muP then needs the "
        "scores divided by that size, and not by its root, which the harness cannot do for the "
        "model. Keep the size of the heads, and scale their number.",
    )


def _faults_of_logits(own: Dataflow, narrow: Dataflow) -> tuple[str, ...]:
    return tuple(
        f"the model multiplies its logits by {factor:.3g}, but the base model by {base:.3g}. muP "
        "scales the logits itself, so they are scaled twice. Use one number for all widths, as "
        "with encoder_decoder's logit_scale."
        for factor, base in zip(own.output_factors(), narrow.output_factors(), strict=False)
        if not math.isclose(factor, base, rel_tol=1e-6)
    )
