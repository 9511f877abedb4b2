"""The optimizers of a plugin that does not register them, by the names `FILE` and `FILE:NAME`."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchharness.bridges.file_names import split_name
from benchharness.bridges.optax_functions import adapt_function
from benchharness.bridges.pytorch import classes
from benchharness.bridges.pytorch.standalone import finding
from benchharness.errors import InputError, suggestion
from benchharness.registry import plugins
from benchharness.registry.signature import read_schema


def find(name: str) -> Callable[..., Any] | None:
    """None if `name` is not of that form."""
    if not (parts := split_name(name)):
        return None
    file, member = parts
    if (module := plugins.loaded_file(file)) is None:
        raise InputError(f"the optimizer {name} is in a file that is not loaded. Pass --plugin.")
    found = finding.optimizers_in(module, _is_optimizer)
    if member and callable(chosen := vars(module).get(member)):
        return chosen
    if member:
        raise InputError(f"{file} does not define {member}.{suggestion(member, found)}")
    if len(found) > 1:
        raise InputError(several_in(file, list(found)))
    if not found:
        raise InputError(
            f"{file} has no optimizer: no subclass of torch.optim.Optimizer, no function of "
            "`learning_rate` or `lr` that returns an optax transformation, and no AlgoPerf "
            f"submission. If it is called otherwise, name it as {file}:NAME."
        )
    return next(iter(found.values()))


def module_of(name: str) -> str:
    parts = split_name(name)
    return getattr(parts and plugins.loaded_file(parts[0]), "__name__", "")


def several_in(file: str, names: list[str]) -> str:
    listed = ", ".join(sorted(names))
    return f"{file} has {len(names)} optimizers: {listed:.400}. Choose one, as {file}:NAME."


def _is_optimizer(value: Any) -> bool:
    value = finding.under_partials(value)
    if not inspect.isfunction(value) or finding.takes_tensors(value):
        return finding.is_builder(value)
    parameters, used = list(inspect.signature(value).parameters), finding.names_used(value.__code__)
    known = [value.__globals__.get(name) for name in used]
    origins = (getattr(each, "__module__", getattr(each, "__name__", "")) for each in known)
    uses_optax = any(str(origin).startswith("optax") for origin in origins) or "update" in used
    return uses_optax and bool(
        {*parameters[:1], *parameters[-1:]} & {*finding.RATE_NAMES} or "learning_rate" in parameters
    )


def is_traceable(function: Callable[..., Any]) -> bool:
    """Whether its steps are the same with tracers for its floats. Trials then share a program."""
    if classes.builds_torch_optimizer(function):
        return False
    build = adapt_function(function).build
    # Off their defaults, where a function may take a short cut.
    floats = {
        name: 0.9 * hparam.default or 0.01
        for name, hparam in read_schema(build).items()
        if type(hparam.default) is float
    }

    def steps(given: dict[str, Any]) -> Any:
        params = {"kernel": jnp.sin(jnp.arange(12.0)).reshape(3, 4), "bias": jnp.ones(4)}
        optimizer = build(0.1, **given)
        state = optimizer.init(params)
        for size in (3.0, -1.0, 0.3):
            grads = jax.tree.map(lambda x, size=size: size * jnp.cos(size * x), params)
            updates, state = optimizer.update(grads, state, params)
            params = jax.tree.map(jnp.add, params, updates)
        return [x for x in jax.tree.leaves((params, state)) if jnp.result_type(x) == jnp.float32]

    try:
        both = jax.jit(steps)(floats), jax.jit(lambda: steps(floats))()
    except Exception:  # If it fails without tracers too, the trial's check will say why.
        return False
    pairs = zip(*both, strict=False)
    return len(both[0]) == len(both[1]) and all(np.allclose(*pair, 1e-3, 1e-5) for pair in pairs)
