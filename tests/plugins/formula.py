"""An engine whose trials are a formula, so that studies can be tested without training."""

import hashlib
import math
import random
import time
from pathlib import Path

from benchharness.engines.protocol import Engine
from benchharness.engines.table import ENGINES
from benchharness.plan.identity import TrialSpec


class Formula(Engine):
    """The best rate is 0.03, and a rate above 10 diverges. A step of `speed` 2 counts twice."""

    keys = ("num_train_steps", "data_file", "seconds", "luck", "tokens")

    def complete(self, fixed, point):
        return {"lr": 0.1, "speed": 1.0} | fixed | point

    def resolve(self, hparams):
        options, fingerprint = self.workload.options, {}
        if "data_file" in options:
            content = Path(options["data_file"]).read_bytes()
            fingerprint["data"] = hashlib.sha256(content).hexdigest()
        steps = options.get("num_train_steps", 12)
        sizes = {
            "examples_per_step": hparams.get("batch_size", 1),
            "num_params": hparams.get("size", 0),
        }
        sizes["tokens_per_example"] = options.get("tokens", 0)
        return TrialSpec(hparams=hparams, num_steps=steps, fingerprint=fingerprint, **sizes)

    def reports(self, spec):
        rate, rng = spec.hparams["lr"], random.Random(spec.hparams["rng_seed"])
        shortest, longest = self.workload.options.get("seconds", (0, 0))
        time.sleep(shortest and shortest * (longest / shortest) ** random.random())
        if "crashes_if" in spec.hparams and Path(spec.hparams["crashes_if"]).exists():
            raise MemoryError("as ordered")
        mistuning = math.log10(rate / 0.03) ** 2 if rate < 10 else math.nan
        # Unlike the seed's noise, this is drawn anew for each point and budget.
        own = random.Random(repr((sorted(spec.hparams.items()), spec.num_steps)))
        luck = own.gauss(0, self.workload.options.get("luck", 0))
        for step in sorted({-(-spec.num_steps * quarter // 4) for quarter in (1, 2, 3, 4)}):
            data = spec.hparams["speed"] * step * spec.examples_per_step
            loss = 1 + 5 / data**0.5 + 0.1 * mistuning + luck
            noisy = {f"{split}/loss": rng.gauss(loss, 0.005) for split in ("valid", "test")}
            yield {"global_step": step, **noisy}


ENGINES["formula"] = Formula
