"""Adds the trial's seed to each that the script gives to PyTorch, NumPy or `random`."""

from __future__ import annotations

import functools
import numbers
import os
import sys
import threading
from typing import Any

_MAX_RANKS = 4096


def changes(seed: int) -> list[tuple[str, Any]]:
    """What to do to each module, by its name."""
    shift = _Shift(seed)
    return [("random", shift.python), ("numpy.random", shift.numpy), ("torch", shift.torch)]


class _Shift:
    def __init__(self, seed: int) -> None:
        self._seed, self._thread = seed, threading.local()

    def python(self, random: Any) -> None:
        self._start(random.seed)
        random.seed = self._shifting(random.seed, "a")
        random.Random.__init__ = self._shifting(random.Random.__init__, "x", 1)

    def numpy(self, random: Any) -> None:
        self._start(random.seed)
        random.seed, random.default_rng = map(self._shifting, (random.seed, random.default_rng))
        self._subclass(random, "RandomState", "__init__", "seed")

    def torch(self, torch: Any) -> None:
        self._start(torch.manual_seed)
        torch.manual_seed = torch.random.manual_seed = self._shifting(torch.manual_seed)
        for name in ("manual_seed", "manual_seed_all"):
            setattr(torch.cuda, name, self._shifting(getattr(torch.cuda, name)))
        self._subclass(torch, "Generator", "manual_seed")

    def _start(self, seed: Any) -> None:
        """For a script that sets none. Workers that it spawns must not all draw alike."""
        if "--multiprocessing-fork" not in getattr(sys, "orig_argv", sys.argv):
            ranks = (os.environ.get(name, "") for name in ("RANK", "SLURM_PROCID", "LOCAL_RANK"))
            seed((self._seed + 1_000_003 * int(next(filter(str.isdecimal, ranks), 0))) % 2**32)

    def _shifting(self, function: Any, keyword: str = "seed", place: int = 0) -> Any:
        @functools.wraps(function)
        def shifting(*arguments: Any, **keywords: Any) -> Any:
            if getattr(self._thread, "is_shifting", False):  # One function passes it to another.
                return function(*arguments, **keywords)
            given = [self._shifted(v) if i == place else v for i, v in enumerate(arguments)]
            named = {k: self._shifted(v) if k == keyword else v for k, v in keywords.items()}
            self._thread.is_shifting = True
            try:
                return function(*given, **named)
            finally:
                self._thread.is_shifting = False

        return shifting

    def _shifted(self, value: Any) -> Any:
        # The script may have been given the trial's own seed, and have added its rank.
        if not isinstance(value, numbers.Integral) or 0 <= int(value) - self._seed < _MAX_RANKS:
            return value
        return (int(value) + self._seed) % (2**32 if int(value) < 2**32 else 2**64)

    def _subclass(self, module: Any, name: str, *methods: str) -> None:
        """For a compiled class, whose methods cannot be replaced. It passes for that class."""
        base = getattr(module, name)

        class Passing(type(base)):  # type: ignore[misc]
            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, base)

        shifting = {each: self._shifting(getattr(base, each), place=1) for each in methods}
        # `pickle` looks a class up in its `__module__`.
        setattr(module, name, Passing(name, (base,), {"__module__": module.__name__, **shifting}))
