"""Builds one config from the defaults, suggestions, a recipe and overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from benchharness import registry
from benchharness.errors import InputError, suggestion
from benchharness.formats.documents import PathLike, load_document, parse_json, shipped_folder
from benchharness.hyperparameters.config import nested, read_config, select
from benchharness.hyperparameters.merging import expand, merge
from benchharness.hyperparameters.values import convert
from benchharness.storage.migrations.trial import migrate_hparams

_DEFAULTS: dict[str, Any] = {
    "model": "fully_connected",
    "dataset": "digits",
    "loss": "cross_entropy",
    "metrics": "classification_metrics",
    "initializer": "noop",
    "optimizer": "momentum",
    "opt_hparams": {},
    "lr_hparams": {"schedule": "constant", "base_lr": 0.1},
}


def build_hparams(
    *,
    model: str | None = None,
    dataset: str | None = None,
    initializer: str | None = None,
    loss: str | None = None,
    metrics: str | None = None,
    hparam_file: PathLike | None = None,
    hparam_overrides: Mapping[str, Any] | str | None = None,
) -> ConfigDict:
    """Merges and checks the hparams of one trial.

    Later sources override earlier ones: the defaults, the suggestions of the dataset, the model
    and the optimizer, `hparam_file`, `hparam_overrides`, and the five component names.

    Args:
        model: A name in `registry.models`; `fully_connected` if no source gives one.
        dataset: A name in `registry.datasets`; `digits` if no source gives one.
        initializer: A name in `registry.initializers`; `noop` if no source gives one.
        loss: A name in `registry.losses`; `cross_entropy` if no source gives one.
        metrics: A name in `registry.metrics`; `classification_metrics` if no source gives one.
        hparam_file: The path of a JSON or YAML file, or the name of a shipped recipe.
        hparam_overrides: A mapping, or one written as JSON. The key "a.b" sets b inside a.

    Returns:
        A locked `ConfigDict` with every hparam filled in, ready for `train`.

    Raises:
        InputError: For an unknown name or key, a wrong type or an impossible value.

    Example:
        >>> overrides = {"optimizer": "adam", "opt_hparams.beta2": 0.99}
        >>> hps = bh.build_hparams(model="simple_cnn", hparam_overrides=overrides)
        >>> hps.opt_hparams.beta1, hps.opt_hparams.beta2
        (0.9, 0.99)
    """
    names = {
        "model": model,
        "dataset": dataset,
        "initializer": initializer,
        "loss": loss,
        "metrics": metrics,
    }
    if isinstance(hparam_overrides, str):
        hparam_overrides = parse_json(hparam_overrides.strip() or "{}", "hparam_overrides")
    from_user = [
        read_recipe(hparam_file) if hparam_file else {},
        expand({} if hparam_overrides is None else hparam_overrides, "hparam_overrides"),
        {key: name for key, name in names.items() if name is not None},
    ]
    return ConfigDict(read_config(_over_defaults(from_user)).to_dict()).lock()


def chosen_hparams(recipe: PathLike | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What `build_hparams` merges, before it is checked and the components' defaults are added."""
    return _over_defaults([read_recipe(recipe) if recipe else {}, expand(overrides, "hparams")])


def recipe_names() -> list[str]:
    return sorted(path.stem for path in shipped_folder("hparams").glob("*.json"))


def read_recipe(name_or_path: PathLike) -> dict[str, Any]:
    """The hparams in a file or shipped recipe, without its `description`."""
    path = convert(name_or_path, Path, "hparam_file")
    if not path.is_file() and str(path) in recipe_names():
        path = shipped_folder("hparams") / f"{path}.json"
    if not path.exists():
        raise InputError(
            f"hparam_file {path} is neither a file nor a recipe."
            f"{suggestion(path.stem, recipe_names())} (benchharness list recipes)"
        )
    recipe = expand(load_document(path), str(path))
    recipe.pop("description", None)
    is_of_a_trial = path.name == "hparams.json" and path.with_name("meta_data.json").is_file()
    return migrate_hparams(recipe) if is_of_a_trial else recipe


def _over_defaults(from_user: list[dict[str, Any]]) -> dict[str, Any]:
    chosen = _stack([_DEFAULTS, *from_user])
    suggested = [
        expand(select(table, chosen[key], key).suggests, f"the suggestions of {chosen[key]}")
        for key, table in (
            ("dataset", registry.datasets),
            ("model", registry.models),
            ("optimizer", registry.optimizers),
        )
    ]
    if suggests := select(registry.optimizers, chosen["optimizer"], "optimizer").adapted.suggests:
        suggested.append(dict(suggests(chosen)))
    # A suggested base is for muP alone, and a part of it would not suit the user's own.
    scales = _stack([_DEFAULTS, *suggested, *from_user]).get("parameterization", "standard")
    if scales == "standard" or chosen.get("base_hparams"):
        suggested = [{k: v for k, v in one.items() if k != "base_hparams"} for one in suggested]
    merged = _stack([_DEFAULTS, *suggested, *from_user])
    _drop_suggested_decay(merged, from_user)
    return merged


def _stack(layers: list[dict[str, Any]]) -> dict[str, Any]:
    """Merges layers. Naming another optimizer or schedule discards the old one's hparams."""
    merged = layers[0]
    for layer in layers[1:]:
        if layer.get("optimizer", merged["optimizer"]) != merged["optimizer"]:
            merged = merged | {"opt_hparams": {}}
        rates = nested(merged, "lr_hparams")
        schedule = nested(layer, "lr_hparams").get("schedule", rates["schedule"])
        if schedule != rates["schedule"]:
            # Keep the learning rate's scale: it depends on the model and optimizer.
            kept = {"scale_by_batch_size"}
            kept |= {"base_lr"} & set(select(registry.schedules, schedule, "schedule").schema)
            merged = merged | {"lr_hparams": {key: rates[key] for key in kept & set(rates)}}
        merged = merge(merged, layer)
    return merged


def _drop_suggested_decay(merged: dict[str, Any], from_user: list[dict[str, Any]]) -> None:
    """If the user sets L2 or weight decay, turns off the other one where it was only suggested."""
    opt_hparams = merged["opt_hparams"] = nested(merged, "opt_hparams")
    user_set_l2 = any("l2_decay_factor" in layer for layer in from_user)
    user_set_decay = "weight_decay" in opt_hparams and any(
        "weight_decay" in nested(layer, "opt_hparams") for layer in from_user
    )
    # Some optimizers decay by default, as torch.optim.AdamW does.
    chosen = select(registry.optimizers, merged["optimizer"], "optimizer")
    own = "weight_decay" not in chosen.adapted.implicit and chosen.schema.get("weight_decay")
    decays_by_default = own and own.default and "weight_decay" not in opt_hparams
    if (user_set_decay or decays_by_default) and not user_set_l2:
        merged["l2_decay_factor"] = None
    if user_set_l2 and not user_set_decay and "weight_decay" in opt_hparams:
        opt_hparams["weight_decay"] = 0.0
