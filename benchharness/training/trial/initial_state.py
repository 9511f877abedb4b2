"""The state that a trial starts from: initialized, or taken from a checkpoint."""

import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchharness.errors import InputError, suggestion
from benchharness.initializers.context import InitContext
from benchharness.models.torch_resnet import read_torch_resnet
from benchharness.params.paths import Tree, by_path, map_with_path
from benchharness.quantization.activation_bounds import with_bounds_for
from benchharness.runtime import compiler, devices
from benchharness.storage.checkpoints import Checkpoint, find_checkpoint
from benchharness.training.options import TrainingMetrics
from benchharness.training.step.keys import Purpose, key_for
from benchharness.training.step.state import TrainState, from_arrays, shardings_of, with_shardings
from benchharness.training.step.update import fresh_state
from benchharness.training.workload.description import Workload

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class StateBuilder:
    """Builds states on the mesh. `rate` is only for the optimizer's `init`."""

    workload: Workload
    metrics: TrainingMetrics
    rate: np.float32

    def initialized(self) -> tuple[TrainState, list[Row]]:
        """The state at step 0, and the rows of `init_measurements.csv`."""
        params, model_state, rows = initialize(self.workload)
        return self.around(params, model_state), rows

    def restored(self, checkpoint: Checkpoint) -> TrainState:
        """The state that this same trial saved."""
        # These are the one part whose shape the run options decide.
        prefix = "/tally/layer_norms"
        norms = by_path(self.template.tally.layer_norms)
        arrays = {k: v for k, v in checkpoint.arrays.items() if not k.startswith(prefix)}
        for path in norms:
            arrays[prefix + path] = checkpoint.arrays.get(prefix + path, np.array(np.nan))
        return self._required(dataclasses.replace(checkpoint, arrays=arrays), self.template, "")

    def external(self, path: Path) -> TrainState:
        """Continues another trial from its step. What does not fit, but the model, starts anew."""
        checkpoint = self._imported(path) if path.is_file() else find_checkpoint(path)
        arrays = with_bounds_for(self.template, checkpoint.arrays)
        checkpoint = dataclasses.replace(checkpoint, arrays=arrays)
        state = self.around(
            self._required(checkpoint, self.template.params, "/params"),
            self._required(checkpoint, self.template.model_state, "/model_state"),
        )
        taken = {"step": devices.place(np.int32(checkpoint.step))}
        for part in ("optimizer_state", "average", "loss_scale"):
            if (template := getattr(self.template, part)) is None or path.is_file():
                continue
            try:
                taken[part] = from_arrays(template, checkpoint.arrays, f"/{part}")
            except InputError as misfit:
                warnings.warn(f"the {part} of {path} is not used, as {misfit}.", stacklevel=1)
        return dataclasses.replace(state, **taken)

    def around(self, params: Tree, model_state: Tree) -> TrainState:
        """A state at step 0 with these variables."""
        arguments = self._arguments(params, model_state)
        build = self._shared(
            "fresh state",
            lambda: self.workload.compile(
                self._fresh_state, *arguments, out_shardings=shardings_of(self.template)
            ),
        )
        return build(*arguments)

    @functools.cached_property
    def template(self) -> TrainState:
        """The state's shapes and shardings."""

        def trace() -> TrainState:
            outline, floats = self.workload.outline, self.workload.floats
            arguments = outline.params, outline.model_state, floats, self.rate
            with jax.set_mesh(devices.mesh()):
                return with_shardings(jax.eval_shape(self._fresh_state, *arguments))

        return self._shared("state template", trace)

    def _imported(self, file: Path) -> Checkpoint:
        """A file of PyTorch's weights, as a checkpoint at step 0 that holds only the model."""
        variables = {"params": self.template.params, **self.template.model_state}
        params, batch_stats = read_torch_resnet(file, self.workload.config.model.name, variables)
        state = {"step": np.int32(0), "params": params, "model_state": {"batch_stats": batch_stats}}
        return Checkpoint(by_path(state), {}, file)

    def _fresh_state(self, *arguments: Any) -> TrainState:
        return fresh_state(self.workload, self.metrics, *arguments)

    def _arguments(self, *variables: Tree) -> Tree:
        return devices.place((*variables, self.workload.floats, self.rate))

    def _shared(self, name: str, build: Any) -> Any:
        return self.workload.shared((name, self.workload.optimizer_key, self.metrics), build)

    def _required(self, checkpoint: Checkpoint, template: Tree, prefix: str) -> Tree:
        try:
            return from_arrays(template, checkpoint.arrays, prefix)
        except InputError as misfit:
            raise InputError(
                f"the checkpoint {checkpoint.path} does not fit these hparams: {misfit}."
            ) from None


def initialize(workload: Workload) -> tuple[Tree, Tree, list[Row]]:
    """The model's own variables, rescaled, then given to the initializer.

    Each process does this alone on one device, so the result is the same on any mesh.
    """
    config = workload.config
    arguments = workload.seed, workload.example
    init = workload.shared(
        "init", lambda: jax.jit(workload.init).lower(*arguments).compile(_options_for_one_call())
    )
    own_params, model_state = init(*arguments)
    params = _rescaled(own_params, config.training.layer_rescale_factors)
    rows: list[Row] = []
    params = config.initializer(params, _context(workload, model_state, rows))
    if compiler.shapes(params) != compiler.shapes(own_params):
        raise InputError(
            f"the initializer {config.initializer.name} must return parameters with the same "
            "structure, shapes and dtypes as it was given."
        )
    if params is not own_params:
        before, after = by_path(own_params), by_path(params)
        rows += [
            {"path": path, "norm_before": _norm(before[path]), "norm_after": _norm(after[path])}
            for path in before
        ]
    return params, model_state, rows


def _options_for_one_call() -> dict[str, Any]:
    """On CPU, random draws then compile in a third of the time, and run about as fast."""
    return {"xla_backend_optimization_level": 1} if jax.default_backend() == "cpu" else {}


def _rescaled(params: Tree, factors: Any) -> Tree:
    paths = by_path(params)
    for path in factors:
        if path not in paths:
            raise InputError(
                f"layer_rescale_factors names {path}, which the model does not have."
                + (suggestion(path, paths) or f" Its paths look like {next(iter(paths))}.")
            )
    if not factors:
        return params
    return map_with_path(lambda path, w: w * factors[path] if path in factors else w, params)


def _context(workload: Workload, model_state: Tree, rows: list[Row]) -> InitContext:
    objective, seed = workload.objective(), workload.seed
    parts = workload.config.training.batches_per_step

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
        batch=lambda step: workload.prepare_for_training(
            jax.device_put(workload.read_training_batch(step * parts)), seed, step
        ),
        record=record,
    )


def _norm(array: jax.Array) -> float:
    return float(np.linalg.norm(np.asarray(array, np.float64).ravel()))
