"""Prints docs/reference/components.md from the registries."""

import inspect
import json

from benchharness import registry
from benchharness.hyperparameters.values import to_plain
from benchharness.registry.signature import REQUIRED
from benchharness.registry.table import Component

INTRODUCTION = """\
# Components

Every built-in name, with its hparams and their defaults. `benchharness list KIND NAME` shows one
component in full, including one from a plugin. `docs/components.py` generates this page."""

NOTES = {
    "models": "[Workloads](workloads.md) says which data each takes.",
    "datasets": "[Workloads](workloads.md) describes their files.",
    "losses": "Each is a weighted mean over examples, tokens or labels.",
    "metrics": "Each bundle gives these columns for every split.",
    "initializers": "See [initializers](initializers.md).",
    "optimizers": "Keys go under `opt_hparams`. [Optimizers](optimizers.md) has the formulas.",
    "schedules": "Keys go under `lr_hparams`, where `base_lr` is 0.1 unless the model or the "
    "optimizer suggests "
    "another. Each also exists as `NAME_warmup`. [Hparams](hparams.md#schedules) has the formulas.",
    "callbacks": "Keys go beside `callback_name` in `--callback_configs`.",
}


def row(component: Component) -> str:
    summary = (inspect.getdoc(component.function) or "").split("\n\n")[0].replace("\n", " ")
    hparams = ", ".join(
        f"`{key}`" + ("" if h.default is REQUIRED else f" {json.dumps(to_plain(h.default))}")
        for key, h in component.schema.items()
    )
    cells = (cell.replace("|", r"\|") for cell in (f"`{component.name}`", summary, hparams))
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print(INTRODUCTION)
    for kind, table in registry.TABLES.items():
        print(f"\n## {kind.title()}\n\n{NOTES[kind]}\n")
        print("| Name | What it is | Hparams |\n|---|---|---|")
        for name in table.names():
            if not name.endswith("_warmup"):
                print(row(table.component(name)))
