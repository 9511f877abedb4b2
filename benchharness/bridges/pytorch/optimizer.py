"""A live PyTorch optimizer over its own copy of the parameters, stepped with JAX's gradients."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import torch

from benchharness.bridges.pytorch import saving
from benchharness.bridges.pytorch.classes import TorchClass
from benchharness.bridges.pytorch.layout import Tensors, torch_names
from benchharness.errors import InputError, blaming
from benchharness.hyperparameters.config import Choice
from benchharness.hyperparameters.schema import TrainingHparams
from benchharness.optimizers.core.assembly import GroupKind, parameter_groups
from benchharness.optimizers.core.factors import Factors
from benchharness.optimizers.core.role_rates import rate_ratios
from benchharness.params.roles import Roles

Gradient = tuple[Any, Tensors]
"""The loss, and the gradient in PyTorch's layout."""

_Groups = dict[GroupKind, list[str]]


class TorchOptimizer:
    """The chosen class, and AdamW for the roles that it is not given.

    Args:
        tensors: The parameters to start from, which are copied.
        rate: A typical learning rate, to build the class with.
        factors: Those of muP. The gradients already have that of epsilon.
    """

    def __init__(
        self,
        choice: Choice,
        training: TrainingHparams,
        roles: Roles,
        tensors: Tensors,
        rate: float,
        factors: Mapping[str, Factors] | None = None,
    ) -> None:
        self._chosen: TorchClass = choice(rate)
        self._culprit, self._seed = f"the optimizer {choice.name}", training.rng_seed
        self._roles, self._rate = roles, float(rate) or 1.0
        self._groups = parameter_groups(choice, training, roles, factors=factors)
        trained = {path for paths in self._groups.values() for path in paths}
        self._params = {
            path: [torch.nn.Parameter(_to_torch(layer).clone()) for layer in tensors[path]]
            for path in roles
            if path in trained
        }
        self._flat = [param for layers in self._params.values() for param in layers]
        ratios = rate_ratios(training, roles)
        self._stretched = {path: ratios[path] for path in self._params if path in ratios}
        if self._stretched and self._takes_group_rates():
            self._groups, self._stretched = _split(self._groups, self._stretched), {}
        self._optimizers = self._build()
        self._shares = [
            [
                float(group["lr"]) / self._rate if group.get("lr") else 0.0
                for group in one.param_groups
            ]
            for one in self._optimizers
        ]
        self._before = [param.detach().clone() for param in self._flat]

    @property
    def has_rate(self) -> bool:
        return any(self._shares[0])

    @property
    def took_rate(self) -> bool:
        """False if the class has a rate of its own, and no `lr` or one that `**kwargs` drops."""
        chosen = self._chosen
        is_passed_on = chosen.rate_name and 1.0 in self._shares[0]
        return bool(chosen.declares_rate or chosen.bridge.group_flag or is_passed_on)

    @property
    def has_eval(self) -> bool:
        return self._chosen.has_eval

    def step(
        self, number: int, rate: float, gradient: Gradient, recompute: Callable[[], Gradient]
    ) -> None:
        """`recompute` gives the gradient at the present parameters, on the same batch."""
        known = self._flatten(gradient[1])
        self._set_gradient([grad.clone() for grad in known])  # The class may overwrite them.
        unused = [gradient[0]]

        def closure() -> torch.Tensor:
            # Most classes call it at once, where the gradient is already known.
            if unused and all(map(torch.equal, self._flat, self._before)):
                self._set_gradient(known)
                return torch.tensor(float(unused.pop()))
            loss, grads = recompute()
            self._set_gradient(self._flatten(grads))
            return torch.tensor(float(loss))

        self._remember_params()
        with self._running(number), self._stretching():
            for index, optimizer in enumerate(self._optimizers):
                for group, share in zip(optimizer.param_groups, self._shares[index], strict=True):
                    if share:
                        group["lr"] = share * rate
                takes_closure = index == 0 and inspect.signature(optimizer.step).parameters
                optimizer.step(closure) if takes_closure else optimizer.step()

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
        optimizer = self._optimizers[0]
        if not self.has_eval:
            yield False
            return
        self._remember_params()
        try:
            with self._running(number):
                optimizer.eval()
            yield True
        finally:
            with self._running(number):
                optimizer.train()
            # `train()` undoes `eval()` only to rounding, and reports must not change training.
            with torch.no_grad():
                for param, before in zip(self._flat, self._before, strict=True):
                    param.copy_(before)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return saving.to_arrays(self._optimizers, self._flat)

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        with blaming(f"restoring {self._culprit}"):
            saving.restore(self._optimizers, self._flat, arrays)

    def _takes_group_rates(self) -> bool:
        """Some classes ignore the rates of all groups but one, or refuse them when they step."""
        chosen = self._chosen
        if chosen.makes_groups or not chosen.rate_name:
            return False
        if chosen.bridge.only_roles or chosen.has_eval:
            return True
        params = [torch.nn.Parameter(torch.eye(2)) for _ in range(2)]
        groups = [{"params": params[:1]}, {"params": params[1:], "lr": 2 * self._rate}]

        def closure() -> torch.Tensor:
            for param in params:
                param.grad = torch.eye(2)
            return torch.tensor(1.0)

        try:
            with self._running(-1):
                optimizer = chosen.cls(groups, **{chosen.rate_name: self._rate}, **chosen.arguments)
                closure()
                takes_closure = inspect.signature(optimizer.step).parameters
                optimizer.step(closure) if takes_closure else optimizer.step()
        except InputError:
            return False
        return not torch.equal(*params)

    @contextlib.contextmanager
    def _stretching(self) -> Iterator[None]:
        """Multiplies the step of each tensor whose ratio the class cannot take in a group."""
        starts = [
            (param, param.detach().clone(), ratio)
            for path, ratio in self._stretched.items()
            for param in self._params[path]
        ]
        yield
        for param, start, ratio in starts:
            param.data.copy_(start.lerp(param.data, ratio))

    def _build(self) -> list[Any]:
        chosen, roles = self._chosen, self._roles
        own, rest = (
            {
                kind: kept
                for kind, paths in self._groups.items()
                if (kept := [path for path in paths if chosen.takes(roles, path) == is_own])
            }
            for is_own in (True, False)
        )
        if not own:
            raise InputError(
                f"opt_hparams.only_roles leaves {self._culprit} no tensor to train. "
                "(benchharness params lists the roles)"
            )
        flag = chosen.bridge.group_flag
        with self._running(-1):
            built = [self._make(chosen, own, self._rate, rest if flag else None)]
            if rest and not flag:
                decay = {"weight_decay": chosen.hparams.get("weight_decay") or 0.0}
                hparams = decay | dict(chosen.bridge.rest_hparams or {})
                adamw = TorchClass(torch.optim.AdamW, hparams, chosen.bridge)
                built.append(self._make(adamw, rest, self._rate * chosen.bridge.rest_lr_ratio))
            if hasattr(built[0], "train"):
                built[0].train()
        return built

    def _make(
        self, chosen: TorchClass, groups: _Groups, rate: float, unflagged: _Groups | None = None
    ) -> Any:
        names = {
            param: name
            for paths in (*groups.values(), *(unflagged or {}).values())
            for path in paths
            for param, name in zip(
                self._params[path], torch_names(path, self._roles[path]), strict=True
            )
        }
        first: Any = list(names)  # A plain list where possible, since some classes insist on one.
        if unflagged is not None:
            bridge, rest_rate = chosen.bridge, rate * chosen.bridge.rest_lr_ratio
            flag = str(bridge.group_flag)
            rest = {**(bridge.rest_hparams or {}), flag: False, "lr": rest_rate}
            first = self._param_groups(chosen, groups, rate, {flag: True, "lr": rate})
            first += self._param_groups(chosen, unflagged, rest_rate, rest)
        elif list(groups) != [GroupKind()]:
            first = self._param_groups(chosen, groups, rate, {})
        if chosen.makes_groups:
            if isinstance(first[0], dict):
                raise InputError(
                    f"{self._culprit} makes its own parameter groups, so lr_multipliers, "
                    "weight_decay_exclude and muP cannot apply."
                )
            first = _as_module(names)
            first = first if chosen.first_parameter == "model" else first.named_parameters()
        with_rate = {chosen.rate_name: rate} if chosen.rate_name else {}
        optimizer = chosen.cls(first, **with_rate, **chosen.arguments)
        if len({kind.decay for kind in groups}) > 1 and (
            chosen.hparams.get("weight_decay")
            and not any(group.get("weight_decay") for group in optimizer.param_groups)
        ):
            raise InputError(
                f"{self._culprit} does not keep weight_decay in its parameter groups, so "
                "weight_decay_exclude and hyperball cannot exempt a tensor from it, nor muP "
                "scale it."
            )
        for group in optimizer.param_groups:
            group.setdefault("param_names", [names.get(param, "") for param in group["params"]])
        return optimizer

    def _param_groups(
        self, chosen: TorchClass, groups: _Groups, rate: float, options: dict[str, Any]
    ) -> list[Any]:
        decay = options.get("weight_decay", chosen.hparams.get("weight_decay")) or 0.0
        return [
            {"params": [param for path in paths for param in self._params[path]], **options}
            | ({"lr": rate * multiplier} if multiplier != 1 else {})
            | ({"weight_decay": decay * decay_factor} if decay_factor != 1 else {})
            for (multiplier, decay_factor), paths in groups.items()
        ]

    def _flatten(self, tensors: Tensors) -> list[torch.Tensor]:
        return [_to_torch(layer) for path in self._params for layer in tensors[path]]

    def _set_gradient(self, grads: list[torch.Tensor]) -> None:
        for param, grad in zip(self._flat, grads, strict=True):
            param.grad = grad

    def _remember_params(self) -> None:
        for before, param in zip(self._before, self._flat, strict=True):
            before.copy_(param.detach())

    @contextlib.contextmanager
    def _running(self, number: int) -> Iterator[None]:
        """Seeds the global generators from the trial's seed and the step, and then resets them."""
        seed = int(np.random.SeedSequence([self._seed, number + 1]).generate_state(1)[0])
        python, numpy = random.getstate(), np.random.get_state()
        gpus = [] if self._flat[0].is_cpu else [self._flat[0].device]
        try:
            with torch.random.fork_rng(gpus), blaming(self._culprit):
                random.seed(seed)
                np.random.seed(seed)
                (torch.manual_seed if gpus else torch.default_generator.manual_seed)(seed)
                yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def _split(groups: _Groups, ratios: Mapping[str, float]) -> _Groups:
    """With each tensor in `ratios` moved to a group whose rate includes its ratio."""
    split: _Groups = {}
    for kind, paths in groups.items():
        for path in paths:
            split.setdefault(kind._replace(rate=kind.rate * ratios.get(path, 1)), []).append(path)
    return split


def _as_module(names: Mapping[torch.nn.Parameter, str]) -> torch.nn.Module:
    """It has `named_parameters`, and no `forward`."""
    root = torch.nn.Module()
    for param, name in names.items():
        module, (*parents, own) = root, name.split(".")
        for parent in parents:
            if parent not in dict(module.named_children()):
                module.add_module(parent, torch.nn.Module())
            module = module.get_submodule(parent)
        module.register_parameter(own, param)
    return root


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
