"""For a PyTorch script whose author prefers to say where the harness comes in.

In a trial, it can be imported whether or not the harness is installed in the script's environment.
"""

from __future__ import annotations

import json
import os
from typing import Any

__all__ = ["optimizer", "report"]


def optimizer(model: Any, **defaults: Any) -> Any:
    """Returns the `torch.optim.Optimizer` that a trial replaces. Any others are left alone.

    Args:
        model: The `torch.nn.Module` whose parameters it trains.
        **defaults: The arguments of `torch.optim.AdamW`, which it is unless a trial names another.

    Example:
        >>> import torch
        >>> from benchharness import script
        >>> script.optimizer(torch.nn.Linear(2, 1), lr=0.01).param_groups[0]["lr"]
        0.01
    """
    import torch

    built = torch.optim.AdamW(model.parameters(), **defaults)
    vars(built)["is_for_benchharness"] = True
    return built


def report(step: int, **metrics: Any) -> None:
    """Prints the metrics as a line of JSON. Of several processes, only the first prints.

    Args:
        step: How many steps the optimizer has taken.
        **metrics: Numbers or scalar tensors. `valid_loss` stands for `valid/loss`.

    Example:
        >>> from benchharness import script
        >>> script.report(100, valid_loss=2.5)
        {"step": 100, "valid_loss": 2.5}
    """
    if os.environ.get("RANK", "0") == "0":
        values = {name: float(value) for name, value in metrics.items()}
        print(json.dumps({"step": int(step), **values}), flush=True)
