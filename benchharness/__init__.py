"""Is training algorithm A better than B, fairly tuned, and why?

The names in `__all__` are the public API; everything else is internal. Each is imported on first
use, so that `import benchharness` does not start JAX.
"""

import importlib
from typing import Any

_MODULE_OF = {
    "CorpusMetric": "metrics.protocol",
    "DataSpec": "datasets.core.dataset",
    "Dataset": "datasets.core.dataset",
    "InputError": "errors",
    "TrainingDivergedError": "errors",
    "build_hparams": "hyperparameters.building",
    "compare": "comparing.running",
    "eval_checkpoints": "curvature.checkpoints",
    "lanczos": "curvature.iteration",
    "load_checkpoint": "storage.checkpoints",
    "load_measurements": "results.loading",
    "run_study": "studies.sweep",
    "train": "training.trainer",
}

__all__ = ["registry"]
__all__ += sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name == "registry":
        return importlib.import_module(f"{__name__}.registry")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
