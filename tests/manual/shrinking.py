"""Makes the manual's commands and studies small, and leaves the rest of them as written."""

import json
from pathlib import Path

import yaml

from benchharness.formats.documents import load_document
from tests.support import ROOT

_SEARCH = {"num_trials": 2, "num_studies": 1, "num_seeds": 2}
_STEPS = 8
_HPARAMS = {
    "llama_tiny": {"tokenizer": "bytes", "max_target_length": 16, "batch_size": 2},
    "translation_small": {"tokenizer": "unigram:48", "max_target_length": 24, "num_layers": 1},
    "speech_small": {"max_clip_seconds": 1, "width": 8, "batch_size": 2},
    "mri_small": {"image_size": 16, "num_levels": 1},
    "image_folder": {"image_size": 32, "num_filters": 4, "batch_size": 2},
}


def flags_in(words):
    return dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))


def small_command(words):
    """Of a flag that is given twice, the later counts."""
    end = words.index("--") if "--" in words else len(words)
    name, given, added = words[0], flags_in(words[:end]), {}
    if name == "compare":
        added = _SEARCH | {"num_train_steps": _STEPS}
    elif name == "train" and "data_dir" in given:
        added = {"num_train_steps": 2, "eval_num_batches": 1}
    if sizes := _HPARAMS.get(given.get("hparam_file") or given.get("dataset")):
        overrides = json.loads(given.get("hparam_overrides", "{}"))
        added["hparam_overrides"] = json.dumps(sizes | overrides)
    return [*words[:end], *(f"--{key}={value}" for key, value in added.items()), *words[end:]]


def small_study(name):
    """Writes it to the working directory, under the same stem. Returns that file's name."""
    path = Path(name if name.endswith(".yaml") else f"{name}.yaml")
    if path.parts[0] == "runs":  # `compare` wrote it, at a small size.
        return name
    study = load_document(path if path.exists() else ROOT / "experiments" / path) | _SEARCH
    study.pop("max_trials", None)
    for workload in study.setdefault("workloads", {"digits": {}}).values():
        if "budgets" not in workload:
            workload["num_train_steps"] = 2 * _STEPS
        elif isinstance(workload["budgets"][0], int):
            workload["budgets"] = [_STEPS]
        if sizes := _HPARAMS.get(workload.get("hparam_file")):
            workload["hparam_overrides"] = sizes | workload.get("hparam_overrides", {})
            workload |= {"eval_num_batches": 1, "eval_frequency": _STEPS}
    path.write_text(yaml.safe_dump(study, sort_keys=False))
    return path.name
