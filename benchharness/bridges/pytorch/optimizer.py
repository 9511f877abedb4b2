"""A live PyTorch optimizer over its own copy of the parameters, stepped with JAX's gradients."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import torch

from benchharness.bridges.pytorch import saving
from benchharness.bridges.pytorch.layout import Tensors, torch_names
from benchharness.bridges.pytorch.standalone.driver import Driver, off_stage, seeded, set_gradient
from benchharness.bridges.pytorch.standalone.failures import Refusal
from benchharness.bridges.pytorch.standalone.groups import Trained
from benchharness.bridges.pytorch.standalone.rehearsal import Rehearsal
from benchharness.bridges.pytorch.vetting import vet
from benchharness.errors import InputError, blaming
from benchharness.hyperparameters.config import Choice
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.core.assembly import parameter_groups
from benchharness.optimizers.core.factors import Factors
from benchharness.optimizers.core.role_rates import rate_ratios
from benchharness.params.roles import Roles

Gradient = tuple[Any, Tensors]
"""The loss, and the gradient in PyTorch's layout."""

_SIZE_FOR_THREADS = 512 * 512


class TorchOptimizer:
    """
    Args:
        tensors: The parameters to start from, which are copied.
        rate: A typical learning rate, to build the class with.
        factors: Those of muP. The gradients already have that of epsilon.
        rename: Gives a path the name by which the model is known in PyTorch, if it has one.
    """

    def __init__(
        self,
        choice: Choice,
        training: TrainingHparams,
        roles: Roles,
        tensors: Tensors,
        rate: float,
        factors: Mapping[str, Factors] | None = None,
        rename: Callable[[str], str] | None = None,
    ) -> None:
        recipe = choice(rate).recipe(f"the optimizer {choice.name}")
        self._culprit, self._seed, self._rate = recipe.name, training.rng_seed, float(rate) or 1.0
        groups = parameter_groups(choice, training, roles, factors=factors)
        trained, ratios = (
            {p for paths in groups.values() for p in paths},
            rate_ratios(training, roles),
        )
        self._params = {
            path: [torch.nn.Parameter(_to_torch(layer).clone()) for layer in tensors[path]]
            for path in roles
            if path in trained
        }
        self._flat = [param for layers in self._params.values() for param in layers]
        self._trained = [
            Trained(name, param, roles[path].role, kind.rate, kind.decay, ratios.get(path, 1.0))
            for kind, paths in groups.items()
            for path in paths
            for name, param in zip(
                [rename(path)] if rename else torch_names(path, roles[path]),
                self._params[path],
                strict=True,
            )
        ]
        with self._running(-1):
            self.driver = Driver(recipe, self._trained, self._rate)

    def vet(self, resumption: bool = True, wiring: bool = True) -> None:
        """Refuses a class that would be another algorithm than its name says, or not resume."""
        with self._running(-1):
            vet(self.driver.recipe, self._trained, self._rate, resumption, wiring)

    def keeps_state_on_params(self) -> bool:
        with self._running(-1), off_stage():
            rehearsal = Rehearsal.begun(self.driver.recipe, self._trained, self._rate, 2)
        return bool(rehearsal and any(map(vars, rehearsal.driver.params)))

    def step(
        self, number: int, rate: float, gradient: Callable[[str], Gradient], num_labels: float = 1
    ) -> None:
        """`gradient` is asked as a `Backward` is."""

        def backward(kind: str) -> torch.Tensor:
            loss, grads = gradient(kind)
            set_gradient(self._flat, [_to_torch(g) for path in self._params for g in grads[path]])
            return torch.tensor(float(loss))

        with self._running(number):
            self.driver.step(number, rate, backward, num_labels)

    def tensors(self) -> Tensors:
        """The trained parameters. They share memory with PyTorch's, which the next step changes."""
        return {path: list(map(_from_torch, layers)) for path, layers in self._params.items()}

    def set_tensors(self, tensors: Tensors) -> None:
        with torch.no_grad():
            for path, layers in self._params.items():
                for param, layer in zip(layers, tensors[path], strict=True):
                    param.copy_(_to_torch(layer))

    @contextlib.contextmanager
    def evaluating(self, number: int) -> Iterator[bool]:
        """Inside, the parameters are those of the class's `eval()`. Yields whether it has one."""
        with self._running(number), self.driver.evaluating() as has_own:
            yield has_own

    def to_arrays(self) -> dict[str, np.ndarray]:
        return saving.to_arrays(self.driver.optimizers, self._flat)

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        with blaming(f"restoring {self._culprit}"):
            saving.restore(self.driver.optimizers, self._flat, arrays)

    @contextlib.contextmanager
    def _running(self, number: int) -> Iterator[None]:
        """The global generators follow the trial's seed and the step."""
        seed = int(np.random.SeedSequence([self._seed, number + 1]).generate_state(1)[0])
        with seeded(seed, self._flat[0].device), _threads_for(self._flat), blaming(self._culprit):
            try:
                yield
            except Refusal as refusal:
                raise InputError(str(refusal)) from None


@contextlib.contextmanager
def _threads_for(params: list[torch.nn.Parameter]) -> Iterator[None]:
    """On small tensors, PyTorch's threads mostly wait for each other, on cores that XLA needs."""
    before = torch.get_num_threads()
    if "OMP_NUM_THREADS" in os.environ or any(p.numel() >= _SIZE_FOR_THREADS for p in params):
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _to_torch(array: Any) -> torch.Tensor:
    platform = jax.default_backend()
    if isinstance(array, jax.Array) and (
        platform == "cpu" or (platform == "gpu" and torch.cuda.is_available())
    ):
        return torch.from_dlpack(array.addressable_data(0))
    return torch.from_numpy(np.array(array))


def _from_torch(tensor: torch.Tensor) -> Any:
    if tensor.is_cpu or jax.device_count() > 1:
        return tensor.detach().cpu().numpy()
    return jax.dlpack.from_dlpack(tensor.detach())
