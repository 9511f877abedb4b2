"""Before a study's trials, a script is stopped at its first step, and asked what `auto` must know.

Its model exists only there, and so may the optimizer's package.
"""

import functools
import inspect
import json
import time
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from ..standalone.driver import Driver, off_stage, seeded, set_gradient
from ..standalone.failures import Refusal
from ..standalone.finding import RATE_NAMES, is_plain, under_partials
from ..standalone.groups import Trained
from ..standalone.rehearsal import Rehearsal
from ..standalone.wiring import check_wiring
from .channel import ANSWER, QUESTION, Channel, only_for_jax
from .choosing import Chosen, choose
from .layout import Layout
from .replacement import trained_of
from .roles import Tensor

_Json = dict[str, Any]
_chosen = functools.cache(choose)


class Answers:
    """Each public method but `serve` is a question."""

    def __init__(
        self,
        channel: Channel,
        tensors: Sequence[Tensor],
        models: Sequence[torch.nn.Module],
        clips: bool,
    ) -> None:
        self._channel, self._tensors, self._models, self._clips = channel, tensors, models, clips

    def serve(self) -> NoReturn:
        """Until the harness ends the process. Of several ranks, one takes each question."""
        folder = self._channel.folder
        while True:
            try:
                taken = (folder / QUESTION).rename(folder / f"{QUESTION}.taken")
            except FileNotFoundError:
                time.sleep(0.01)
                continue
            method, arguments = json.loads(taken.read_bytes())
            try:
                with off_stage(), seeded(0, torch.device("cpu")):
                    answer = {"value": getattr(self, method)(**arguments)}
            except Refusal as refusal:
                answer = {"error": str(refusal)}
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                cause = f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
                answer = {"error": f"in the script's Python, its optimizer failed with {cause}"}
            (folder / ANSWER).write_text(json.dumps(answer), "utf-8")
            self._channel.send(answered=True)

    def model(self) -> _Json:
        return {
            "name": type(self._models[0]).__name__ if self._models else "The model",
            "tensors": [[one.name, one.role, one.param.numel()] for one in self._tensors],
            "is_text": any(isinstance(each, torch.nn.Embedding) for each in self._models),
            "is_clipped": self._clips,
        }

    def signature(self, optimizer: _Json) -> _Json:
        chosen = _chosen(**optimizer)
        first = next(iter(inspect.signature(chosen.builder).parameters), "")
        if first in RATE_NAMES:
            raise Refusal(only_for_jax(chosen.name))
        bases = getattr(under_partials(chosen.builder), "__mro__", ())
        return {
            "options": [_described(option) for option in chosen.options.values()],
            "is_built_in": chosen.is_built_in,
            "is_muon": getattr(torch.optim, "Muon", None) in bases,
            "has_eval": hasattr(chosen.builder, "eval"),
            "search": repr(chosen.search),
        }

    def group_options(self, optimizer: _Json, hparams: _Json) -> _Json:
        driver = _on_a_layer(_chosen(**optimizer), hparams, torch.eye(8), torch.ones(8), 1.0)
        return {k: v for k, v in driver.optimizers[0].param_groups[0].items() if is_plain(v)}

    def takes_mask(self, optimizer: _Json, hparams: _Json) -> bool:
        return bool(_on_a_layer(_chosen(**optimizer), hparams, torch.eye(8), torch.ones(8), 1.0, 0))

    def path(self, optimizer: _Json, hparams: _Json, rate: float, file: str, width: int) -> bool:
        """Whether it is schedule-free.

        The file has a kernel with its bias as a last row, and then their gradients at each step. It
        is left with the kernel after each step.
        """
        place = self._channel.folder / file
        values = torch.frombuffer(bytearray(place.read_bytes()), dtype=torch.float32)
        start, *gradients = values.view(-1, width + 1, width)
        driver = _on_a_layer(_chosen(**optimizer), hparams, start[:-1], start[-1], rate)
        kernel = driver.params[0]
        for number, gradient in enumerate(gradients):

            def backward(_: str, gradient: torch.Tensor = gradient) -> torch.Tensor:
                set_gradient(driver.params, [gradient[:-1].clone(), gradient[-1].clone()])
                return torch.tensor(1.0)

            driver.step(number, rate, backward)
            gradient[:-1] = kernel.detach()
        place.write_bytes(_bytes_of(values))
        with driver.evaluating():
            return driver.is_schedule_free(not torch.equal(kernel, gradients[-1][:-1]))

    def vet(self, optimizer: _Json, hparams: _Json) -> None:
        """Refuses a class that would be another algorithm than its name says."""
        recipe = _chosen(**optimizer).recipe(hparams["opt_hparams"])
        trained = Layout(recipe, trained_of(self._tensors, hparams, {}), self._models).given
        try:
            rehearsal = Rehearsal.begun(recipe, trained, 1e-3, 3)
        except Refusal:
            if recipe.takes == "model":  # It hooks into the model, which only a trial has.
                return
            raise
        check_wiring(rehearsal or Rehearsal(recipe, trained, 1e-3, is_small=False))


def _on_a_layer(
    chosen: Chosen,
    hparams: _Json,
    kernel: torch.Tensor,
    bias: torch.Tensor,
    rate: float,
    bias_decay: float = 1.0,
) -> Driver:
    tensors = [
        Trained("layer.weight", torch.nn.Parameter(kernel.clone()), "hidden"),
        Trained("layer.bias", torch.nn.Parameter(bias.clone()), "bias", decay=bias_decay),
    ]
    return Driver(chosen.recipe(hparams), tensors, rate)


def _bytes_of(values: torch.Tensor) -> bytearray:
    """Without NumPy."""
    content = bytearray(4 * len(values))
    torch.frombuffer(content, dtype=torch.float32).copy_(values)
    return content


def _described(option: inspect.Parameter) -> _Json:
    annotation, default = option.annotation, option.default
    found: _Json = {
        "name": option.name,
        "takes_any": option.kind is option.VAR_KEYWORD,
        "annotation": "int" if annotation is int else str(annotation),
        "is_required": default is option.empty,
    }
    if is_plain(default):
        return found | {"default": repr(default)}
    return found
