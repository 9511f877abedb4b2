"""The state that a trial starts from: initialized, or taken from a checkpoint."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from benchharness.datasets.core.splits import Batch
from benchharness.errors import InputError, suggestion
from benchharness.hyperparameters.config import Choice, base_model
from benchharness.initializers.context import InitContext
from benchharness.models.parts.dot_product import unfused
from benchharness.models.pretrained.importing import import_variables
from benchharness.mup.initialization import Drawn, depth_factors, initial_factors
from benchharness.optimizers.core.modifiers import check_start
from benchharness.params.paths import Tree, by_path, map_with_path
from benchharness.params.patterns import ROLE_PREFIX, matching
from benchharness.params.roles import Roles
from benchharness.quantization.activation_bounds import with_bounds_for
from benchharness.runtime import compiler, devices
from benchharness.runtime.layout import Layout
from benchharness.storage.buckets import folders
from benchharness.storage.checkpoints import Checkpoint, find_checkpoint
from benchharness.training.setup import TrialSetup
from benchharness.training.step import batches
from benchharness.training.step.keys import Purpose, key_for
from benchharness.training.step.objective import Objective
from benchharness.training.step.state import TrainState, from_arrays, shardings_of, with_shardings
from benchharness.training.step.update import StepSpec, fresh_state
from benchharness.training.workload.description import Workload

InitRow = dict[str, Any]
"""A row of `init_measurements.csv`."""


def state_template(setup: TrialSetup) -> TrainState:
    """The shapes and shardings of the trial's state."""
    return compiler.cached(_trace_state, setup.step_spec, compiler.abstract(setup.floats))


def state_at_step_0(setup: TrialSetup, params: Tree, model_state: Tree) -> TrainState:
    program = compiler.Program(
        fresh_state,
        setup.step_spec,
        out_shardings=shardings_of(state_template(setup)),
        compiler_options=setup.workload.compiler_options,
    )
    numbers = setup.floats, setup.rates.typical(), setup.seed
    return program(*setup.workload.layout.place((params, model_state)), *devices.place(numbers))


def restored_state(setup: TrialSetup, checkpoint: Checkpoint) -> TrainState:
    """The state that this same trial saved."""
    # The run options decide which layer norms there are, and may change between runs.
    template, prefix = state_template(setup), "/tally/layer_norms"
    # Behind a bridge, the stepper restores the optimizer's state.
    skipped = (prefix, "/optimizer_state/") if setup.config.optimizer.component.bridge else prefix
    arrays = {k: v for k, v in checkpoint.arrays.items() if not k.startswith(skipped)}
    for path in by_path(template.tally.layer_norms):
        arrays[prefix + path] = checkpoint.arrays.get(prefix + path, np.array(np.nan))
    return _required(dataclasses.replace(checkpoint, arrays=arrays), template, "")


def external_state(setup: TrialSetup, path: Path) -> TrainState:
    """Continues another trial from its step. The model must fit; other parts may start anew."""
    template, layout = state_template(setup), setup.workload.layout
    with folders.reading(path) as local:
        is_file = local.is_file()
        checkpoint = _from_torch(setup, local) if is_file else find_checkpoint(local, layout=layout)
    checkpoint = dataclasses.replace(
        checkpoint, arrays=with_bounds_for(template, checkpoint.arrays)
    )
    state = state_at_step_0(
        setup,
        _required(checkpoint, template.params, "/params"),
        _required(checkpoint, template.model_state, "/model_state"),
    )
    check_start(state.params, setup.config.training, setup.workload.roles)
    taken = {"step": devices.place(np.int32(checkpoint.step))}
    for part in ("optimizer_state", "average", "loss_scale"):
        if getattr(template, part) is None or is_file:
            continue
        try:
            taken[part] = from_arrays(getattr(template, part), checkpoint.arrays, f"/{part}")
        except InputError as misfit:
            warnings.warn(f"the {part} of {path} is not used, as {misfit}.")
    return dataclasses.replace(state, **taken)


def initialize(setup: TrialSetup) -> tuple[Tree, Tree, list[InitRow]]:
    """The model's own variables, rescaled, given to the initializer, and scaled for muP.

    Each process does this alone on one device, unless the parameters are sharded. Random draws
    do not depend on the layout.
    """
    config, workload = setup.config, setup.workload
    own_params, model_state = compiler.cached(_compile_init, workload)(setup.seed, workload.example)
    params = _rescaled(own_params, config.training.layer_rescale_factors, workload.roles)
    rows: list[InitRow] = []
    with unfused():  # MetaInit takes second derivatives.
        params = config.initializer(params, _context(setup, model_state, rows))
    if compiler.shapes(params) != compiler.shapes(own_params):
        raise InputError(
            f"the initializer {config.initializer.name} must return parameters with the same "
            "structure, shapes and dtypes as it was given."
        )
    params = _rescaled(params, _mup_factors(setup, params), workload.roles)
    check_start(params, config.training, workload.roles)
    if params is not own_params:
        before, after = by_path(own_params), by_path(params)
        rows += [
            {"path": path, "norm_before": _norm(before[path]), "norm_after": _norm(after[path])}
            for path in before
        ]
    return params, model_state, rows


def _mup_factors(setup: TrialSetup, params: Tree) -> dict[str, float]:
    """Initializes the base model in the same way, to see how large its tensors start."""
    config, scaling, factors = setup.config, setup.workload.scaling, {}

    def drawn(model: Choice, **changes: Any) -> dict[str, Drawn]:
        plain = config.with_training(parameterization="standard", base_hparams={}, **changes)
        other = dataclasses.replace(setup, config=dataclasses.replace(plain, model=model))
        return _sizes(initialize(other)[0], other.workload.roles)

    if scaling.narrow is None:
        return {}
    if any(own.tensor.layer_shape != own.base.layer_shape for own in scaling.ratios.values()):
        own = _sizes(params, setup.workload.roles)
        factors = initial_factors(scaling.ratios, own, drawn(scaling.narrow))
    if deeper := [path for path, own in scaling.ratios.items() if own.depth != 1]:
        # These may name layers that the base lacks.
        unnamed: Any = {"layer_rescale_factors": {}, "param_roles": (), "l2_decay_params": ()}
        base = drawn(base_model(config.model, config.training), **unnamed)
        by_depth = depth_factors(drawn(scaling.narrow, **unnamed), base)
        factors |= {path: factors.get(path, 1.0) * by_depth.get(path, 1.0) for path in deeper}
    return {path: factor for path, factor in factors.items() if factor != 1}


def _sizes(params: Tree, roles: Roles) -> dict[str, Drawn]:
    return {
        path: Drawn(roles[path].layer_shape, _norm(tensor) / math.sqrt(tensor.size or 1))
        for path, tensor in by_path(params).items()
    }


def _trace_state(spec: StepSpec, floats: Tree) -> TrainState:
    model, build = spec.workload.abstract_model, functools.partial(fresh_state, spec)
    with spec.workload.layout.in_use():
        state = jax.eval_shape(
            build, model.params, model.model_state, floats, np.float32(1), np.uint32(0)
        )
    return with_shardings(state, spec.workload.layout)


def _from_torch(setup: TrialSetup, file: Path) -> Checkpoint:
    """A file of PyTorch's weights, as a checkpoint at step 0 that holds only the model."""
    model = setup.workload.abstract_model
    template = {"params": model.params, **model.model_state}
    variables = import_variables(file, setup.config.model.name, setup.workload.module, template)
    state = {"step": np.int32(0), "params": variables.pop("params"), "model_state": variables}
    return Checkpoint(by_path(state), {}, file)


def _required(checkpoint: Checkpoint, template: Tree, prefix: str) -> Tree:
    try:
        return from_arrays(template, checkpoint.arrays, prefix)
    except InputError as misfit:
        raise InputError(
            f"the checkpoint {checkpoint.path} does not fit these hparams: {misfit}."
        ) from None


def _compile_init(workload: Workload) -> Any:
    def init(seed: jax.Array, stored: Batch) -> tuple[Tree, Tree]:
        inputs = workload.prepare(stored)["inputs"]
        return workload.network.init(key_for(Purpose.PARAMETERS, seed), inputs)

    # On a CPU, random draws then compile in a third of the time, and run about as fast.
    level = "xla_backend_optimization_level"
    is_ours = jax.default_backend() == "cpu" and level not in os.environ.get("XLA_FLAGS", "")
    options: Any = {level: 1} if is_ours else {}
    model, layout = workload.abstract_model, workload.layout
    shardings = layout.shardings((model.params, model.model_state)) if layout.shards > 1 else None
    return (
        jax.jit(init, out_shardings=shardings)
        .lower(np.uint32(0), workload.example)
        .compile(options)
    )


def _rescaled(params: Tree, given: Mapping[str, float], paths: Roles) -> Tree:
    factors = {key: factor for key, factor in given.items() if not key.startswith(ROLE_PREFIX)}
    for key in given.keys() - factors.keys():
        factors = (
            dict.fromkeys(matching([key], paths, "layer_rescale_factors"), given[key]) | factors
        )
    for path in factors:
        if path not in paths:
            raise InputError(
                f"layer_rescale_factors names {path}, which the model does not have."
                + (suggestion(path, paths) or f" Its paths look like {next(iter(paths))}.")
            )
    if not factors:
        return params
    return map_with_path(lambda path, w: w * factors[path] if path in factors else w, params)


def _context(setup: TrialSetup, model_state: Tree, rows: list[InitRow]) -> InitContext:
    workload, seed = setup.workload, setup.seed
    objective = Objective(workload, setup.config.training)

    def batch(step: int) -> Batch:
        stored = batches.read_batch(workload, seed, step * workload.training.batches_per_step)
        return batches.augmented(workload, jax.device_put(stored), seed, step)

    def dropout_key() -> jax.Array:
        return key_for(Purpose.DROPOUT, seed, 0, 0)

    def record(**values: Any) -> None:
        rows.append({key: np.asarray(value).item() for key, value in values.items()})

    return InitContext(
        key=key_for(Purpose.INITIALIZER, seed),
        model=workload.network.module,
        data=workload.dataset.spec,
        apply=lambda p, inputs: workload.network.apply(p, model_state, inputs, 0, dropout_key())[0],
        objective=lambda p, batch: objective(p, model_state, batch, 0, dropout_key())[0],
        batch=batch,
        roles=workload.roles,
        record=record,
    )


def _norm(array: jax.Array) -> float:
    if Layout.holding(array).shards > 1:
        return float(optax.tree.norm(array))
    return float(np.linalg.norm(np.asarray(array, np.float64).ravel()))
