"""Distillation: another trial's frozen model supplies the training targets."""

import dataclasses
from pathlib import Path

import jax

from benchharness.datasets.core.dataset import DataSpec, TargetKind
from benchharness.datasets.core.splits import checksum
from benchharness.errors import InputError
from benchharness.hyperparameters.config import read_config
from benchharness.params.paths import Tree, by_path, map_with_path
from benchharness.storage.buckets import folders
from benchharness.storage.checkpoints import find_checkpoint
from benchharness.storage.trial import TrialDirectory
from benchharness.training.workload.network import Network
from benchharness.training.workload.roles import find_roles, with_paths_for_roles
from benchharness.training.workload.scaling import find_scaling


@dataclasses.dataclass(frozen=True, eq=False)
class Teacher:
    """Its variables are host arrays, which become constants of the student's compiled step."""

    network: Network
    params: Tree
    model_state: Tree
    step: int
    target_kind: TargetKind

    @classmethod
    def load(cls, path: Path, data: DataSpec, inputs: Tree) -> "Teacher":
        """The model of the trial or checkpoint at `path`, for `inputs` of the student's shapes."""
        try:
            with folders.reading(path) as local:
                checkpoint = find_checkpoint(local)
                config = read_config(TrialDirectory.containing(local).read_hparams())
            module, rules = config.model(data), config.training.param_roles
            training = with_paths_for_roles(
                config.training, lambda: find_roles(module, inputs, rules).traced
            )
            multipliers = find_scaling(config.model, training, data, inputs).multipliers
            network = Network(module, training, multipliers=multipliers)
            params, model_state = jax.eval_shape(network.init, jax.random.key(0), inputs)
            template = {"params": params, "model_state": model_state}
            for name, wanted in by_path(template).items():
                shape = getattr(checkpoint.arrays.get(name), "shape", None)
                if shape != wanted.shape:
                    raise InputError(
                        f"its {name} has the shape {shape}, but this dataset needs {wanted.shape}."
                    )
        except InputError as error:
            raise InputError(f"cannot use teacher_checkpoint: {error}") from None
        variables = map_with_path(lambda name, _: checkpoint.arrays[name], template)
        return cls(network, step=checkpoint.step, target_kind=data.target_kind, **variables)

    @property
    def fingerprint(self) -> str:
        return checksum((self.params, self.model_state))

    def targets(self, inputs: Tree) -> jax.Array:
        """Its predictions in evaluation mode: probabilities, or real values."""
        variables = jax.tree.map(jax.numpy.asarray, (self.params, self.model_state))
        # Without the barrier, XLA spends long at compile time on arithmetic with the constants.
        params, model_state = jax.lax.optimization_barrier(variables)
        outputs = jax.lax.stop_gradient(
            self.network.apply(params, model_state, inputs, self.step)[0]
        )
        if self.target_kind == "values":
            return outputs
        return jax.nn.sigmoid(outputs) if self.target_kind == "binary" else jax.nn.softmax(outputs)
