"""The registries, which map names to components.

There is one for each kind: `models`, `datasets`, `losses`, `metrics`, `initializers`, `optimizers`,
`schedules` and `callbacks`. Each has the methods `register`, `get`, `hparams` and `names`.
"""

from benchharness.registry.table import Registry

models = Registry("model", "models", "benchharness.models")
datasets = Registry("dataset", "datasets", "benchharness.datasets")
losses = Registry("loss", "losses", "benchharness.losses")
metrics = Registry("metric bundle", "metrics", "benchharness.metrics")
initializers = Registry("initializer", "initializers", "benchharness.initializers")
optimizers = Registry(
    "optimizer", "optimizers", "benchharness.optimizers", "benchharness.bridges.adapters"
)
schedules = Registry("schedule", "schedules", "benchharness.schedules")
callbacks = Registry(
    "callback",
    "callbacks",
    "benchharness.curvature.callback",
    "benchharness.quantization.activation_bounds",
)

TABLES = {
    table.plural: table
    for table in (models, datasets, losses, metrics, initializers, optimizers, schedules, callbacks)
}

__all__ = [
    "callbacks",
    "datasets",
    "initializers",
    "losses",
    "metrics",
    "models",
    "optimizers",
    "schedules",
]
