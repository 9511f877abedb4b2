"""A trial as an engine has resolved it, and the identity by which finished work is found again."""

import dataclasses
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from benchharness.hyperparameters.values import to_plain
from benchharness.plan.manifest import digest


class Packing(NamedTuple):
    """Tuning trials with the same `program` can run together, up to `width` at a time."""

    program: str
    width: int


class DataSizes(NamedTuple):
    """What turns a budget in data into steps. Each is 0 if it is not known."""

    examples_per_step: int
    tokens_per_example: int = 0
    steps_per_epoch: Fraction = Fraction(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrialSpec:
    """
    Attributes:
        hparams: All of them, with every default filled in, and `rng_seed`.
        options: Any other settings that change what the trial computes or reports.
        fingerprint: By name, a hash of each thing outside the settings that the result depends on:
            the `data`, the `code` and the initial `weights`.
        revision: The engine's. Raise it when the same trial would give another result.
    """

    hparams: Mapping[str, Any]
    num_steps: int
    examples_per_step: int = 1
    tokens_per_example: int = 0
    num_params: int = 0
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fingerprint: Mapping[str, str] = dataclasses.field(default_factory=dict)
    revision: int = 0
    packing: Packing | None = None

    @property
    def id(self) -> str:
        """The same for every seed. A trial's folder is named by both."""
        settings = {**self.hparams, "rng_seed": 0}, self.options, self.num_steps
        return digest(to_plain([settings, self.fingerprint, self.revision]))[:12]

    def with_seed(self, seed: int) -> "TrialSpec":
        return dataclasses.replace(self, hparams={**self.hparams, "rng_seed": seed})
