"""What a trial records about how it was made."""

import dataclasses
import datetime
import functools
import importlib.metadata
import platform
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchharness.errors import InputError
from benchharness.hyperparameters.values import to_plain
from benchharness.params.paths import Tree
from benchharness.registry.plugins import Plugin, plugins_defining, plugins_named
from benchharness.runtime import devices, matmul
from benchharness.storage.trial import FORMAT_VERSION, Metadata
from benchharness.training.setup import TrialSetup
from benchharness.training.step.rates import Rates
from benchharness.training.step.state import TrainState
from benchharness.training.trial.callbacks import choose_callbacks
from benchharness.training.workload.traced_hparams import follows_run_length

_LIBRARIES = ("benchharness", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclasses.dataclass(frozen=True)
class PluginHashes:
    sources: dict[str, str]
    imports: dict[str, str]
    """Of the user's own modules that the plugins import."""


def plugin_hashes(loaded: Iterable[Plugin], setup: TrialSetup) -> PluginHashes:
    """Hashes the plugins that the user named, and the installed ones that the trial uses."""
    choices = [*setup.config.choices, *choose_callbacks(setup.options.callback_configs).values()]
    used = plugins_defining(choice.component.function for choice in choices)
    # A file may only import its optimizer, or bind some of its hparams.
    components = (choice.component for choice in choices)
    used += plugins_named(each.plugin for each in components if not each.is_built_in)
    plugins = [*loaded, *used]
    return PluginHashes(
        _by_name((plugin.name, plugin.source_hash) for plugin in plugins),
        _by_name((file.name, file.source_hash) for plugin in plugins for file in plugin.imports),
    )


def _by_name(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    hashes: dict[str, set[str]] = {}
    for name, source_hash in pairs:
        hashes.setdefault(name, set()).add(source_hash)
    return {name: " ".join(sorted(found)) for name, found in hashes.items()}


def describe_run(
    stored: Metadata | None,
    directory: Path,
    setup: TrialSetup,
    plugins: PluginHashes,
    state: TrainState,
    pack_width: int | None,
) -> Metadata:
    """The metadata of a run that starts now; `stored` is that of the run before."""
    training = setup.config.training
    now: Metadata = {
        "format_version": FORMAT_VERSION,
        "status": "incomplete",
        "stop_reason": None,
        "global_step": None,
        "run_options": to_plain(setup.options),
        "versions": _versions(setup.config.optimizer.component.bridge),
        "devices": devices.describe(),
        # On a CPU, it decides how sums are split among threads, and so how they round.
        "cores": devices.available_cores() if devices.platform() == "cpu" else None,
        "layout": {"param_shards": setup.workload.layout.shards, "remat": training.remat},
        "matmul_precision": matmul.format_in_use(training.matmul_precision),
    }
    if pack_width:  # It stays if the trial goes on alone, since its times stay those of a lane.
        now["pack"] = pack_width
    teacher = setup.workload.teacher.fingerprint if setup.workload.teacher else None
    if stored is None:
        return now | {
            "worker_id": int(directory.name) if directory.name.isdecimal() else 1,
            "timestamp": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "preemption_count": 0,
            "data_fingerprint": setup.dataset.fingerprint,
            "teacher_fingerprint": teacher,
            "plugins": plugins.sources,
            "plugin_imports": plugins.imports,
            "num_params": sum(leaf.size for leaf in jax.tree.leaves(state.params)),
            "optimizer_state_bytes": _size_in_bytes(state.optimizer_state),
            "bridge": setup.config.optimizer.component.bridge,
            "schedule_changes": [],
        }
    if stored["teacher_fingerprint"] != teacher:
        raise InputError(
            f"teacher_checkpoint holds other weights than when {directory} began. Put those "
            "back, or use another directory."
        )
    if not int(state.step):  # It starts again, so no time of an earlier pack remains.
        stored = {key: value for key, value in stored.items() if key != "pack"}
    changed = [key for key in ("versions", "devices") if stored[key] != now[key]]
    before = stored.get("layout", {"param_shards": 1, "remat": "none"})
    changed += [key for key, value in now["layout"].items() if before[key] != value]
    if stored.get("matmul_precision", now["matmul_precision"]) != now["matmul_precision"]:
        changed.append("matmul_precision")
    if stored.get("cores") and now["cores"] and stored["cores"] != now["cores"]:
        changed.append(f"cores ({now['cores']}, not {stored['cores']})")
    if int(state.step) and stored.get("pack") != pack_width:
        changed.append(f"lanes ({pack_width or 1}, not {stored.get('pack', 1)})")
    if changed:
        warnings.warn(
            f"{directory} goes on with other {' and '.join(changed)}, so it may round differently "
            "from an unbroken run."
        )
    origin = "external_checkpoint_path"
    now["run_options"][origin] = stored["run_options"][origin]
    return {
        **stored,
        **now,
        "preemption_count": stored["preemption_count"] + 1,
        "plugins": stored["plugins"] | plugins.sources,
        "plugin_imports": stored.get("plugin_imports", {}) | plugins.imports,
        "schedule_changes": stored["schedule_changes"]
        + _schedule_changes(stored, setup, int(state.step)),
    }


def _schedule_changes(stored: Metadata, setup: TrialSetup, step: int) -> list[dict[str, Any]]:
    before, after = stored["run_options"]["num_train_steps"], setup.num_steps
    if before == after or step == 0:
        return []
    size = setup.dataset.spec.train_size
    old, new = (Rates(setup.config, n, size).sample(step) for n in (before, after))
    if np.array_equal(old, new) and not follows_run_length(setup.config.optimizer):
        return []
    warnings.warn(
        f"the first {step} steps followed the schedule for {before} steps, so this trial differs "
        f"from one that was {after} steps long from the start."
    )
    return [{"global_step": step, "from_num_train_steps": before, "to_num_train_steps": after}]


def _size_in_bytes(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@functools.cache
def _versions(bridge: str | None) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in (*_LIBRARIES, "torch") if bridge == "PyTorch" else _LIBRARIES:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:  # Run from a checkout.
            found[name] = "unknown"
    return found
