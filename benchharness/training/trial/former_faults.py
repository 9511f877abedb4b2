"""Tells whether a trial of format 1 or 2 ran under a fault that has since been corrected.

Going on with it would join two computations in one curve. Data that was misread and is now refused
needs nothing here, since its reader names the fault.
"""

from pathlib import Path

import jax

from benchharness.datasets.core.splits import Records, Split, whole_of
from benchharness.datasets.tfds.classification import ClassificationRecords
from benchharness.datasets.vision.preprocessing.decoding import needs_conversion
from benchharness.datasets.vision.preprocessing.stream import EncodedImages, ImageStream
from benchharness.errors import InputError
from benchharness.optimizers.core.assembly import assemble
from benchharness.params.names import roles_from_names
from benchharness.params.paths import Tree
from benchharness.params.roles import Roles, TensorRole
from benchharness.registry.plugins import plugins_defining
from benchharness.storage.trial import Metadata
from benchharness.training.setup import TrialSetup
from benchharness.training.steppers.protocol import stepper_for
from benchharness.training.workload.roles import find_roles

_SPLITS = "held-out files or folders with unusual names were trained on or left out"
_MISREADINGS = {
    "text": f"{_SPLITS}, and headers, notes or JSON syntax were read as tokens",
    "criteo1tb": f"{_SPLITS}, and so were parts of days and .xz logs",
    "image_folder": _SPLITS,
    "imagenet": _SPLITS,
    "tfds": f"{_SPLITS}, and images with transparency or wide values were misread",
    "table": "a column of text could decide the decimal mark",
}
_COPIES = "equal examples could fall in different splits"
_MISREADINGS_UP_TO_FORMAT_2 = {
    "aligned_text": f"a stray carriage return ended a line, and {_COPIES}",
    "molecules": _COPIES,
    "table": _COPIES,
    "text": (
        "a README or a licence beside train.txt was trained on, a .txt.gz beside its .txt was read "
        "too, and a .txt.xz counted as another kind of file"
    ),
}
_INITIALIZERS_WITH_ROLES = ("lsuv", "orthogonal", "sparse_init", "variance_scaling")
_ADVICE = "Its results still open, but it cannot go on. Train it again in another directory."


def check_data_was_read_alike(path: Path, stored: Metadata, setup: TrialSetup) -> None:
    """The fingerprint cannot tell other files from another reading of the same ones."""
    version, dataset = stored.get("format_version"), setup.config.dataset
    if version not in (1, 2) or stored["data_fingerprint"] == setup.dataset.fingerprint:
        return
    is_own = plugins_defining([dataset.component.function])  # It may use `from_arrays`.
    faults = [
        _MISREADINGS.get(dataset.name) if version == 1 else None,
        _COPIES if is_own else _MISREADINGS_UP_TO_FORMAT_2.get(dataset.name),
    ]
    if fault := "; or ".join(filter(None, faults)):
        raise InputError(
            f"{path} holds a trial that was trained on other data. If the files are the same, it "
            f"ran under a fault that is now corrected: {fault}. {_ADVICE}"
        )


def check_ran_without(path: Path, stored: Metadata, setup: TrialSetup) -> None:
    """Refuses a trial that ran under a fault which leaves no trace in its data's fingerprint."""
    finders = {
        1: (_sums_in_16_bits, _guessed_roles, _misread_pixels, _wrong_steps),
        2: (_missed_roles, _wrong_steps),
    }
    for find in finders.get(stored.get("format_version", 0), ()):
        if fault := find(setup):
            raise InputError(f"{path} ran under a fault that is now corrected: {fault}. {_ADVICE}")


def _wrong_steps(setup: TrialSetup) -> str | None:
    return stepper_for(setup).former_fault()


def _sums_in_16_bits(setup: TrialSetup) -> str | None:
    teacher = setup.workload.teacher
    networks = [setup.workload.network, *([teacher.network] if teacher else [])]
    if all(network.training.model_dtype == "float32" for network in networks):
        return None
    return "sums over a batch were taken in 16 bits, which spoils gradients"


def _guessed_roles(setup: TrialSetup) -> str | None:
    if setup.config.training.param_roles:
        return None
    traced, guessed = setup.workload.roles, roles_from_names(setup.workload.abstract_model.params)
    wrong = [path for path in traced if _treatment(traced[path]) != _treatment(guessed[path])]
    if wrong and _trains_otherwise(setup, guessed):
        return f"the role and layers of {wrong[0]} were guessed from its name, and wrongly"
    return None


def _missed_roles(setup: TrialSetup) -> str | None:
    workload, training = setup.workload, setup.config.training
    model = workload.module, workload.abstract_inputs, training.param_roles
    former = find_roles(*model, by_products_alone=True).traced
    wrong = [path for path, role in workload.roles.items() if role != former[path]]
    # These two read roles outside the optimizer.
    has_other_readers = training.parameterization != "standard" or training.l2_decay_factor
    if wrong and (has_other_readers or _trains_otherwise(setup, former)):
        return f"experts and resized position tables got wrong roles, as {wrong[0]} did"
    return None


def _trains_otherwise(setup: TrialSetup, former: Roles) -> bool:
    return bool(
        setup.config.initializer.name in _INITIALIZERS_WITH_ROLES
        or setup.config.optimizer.component.bridge
        or _update_program(setup, former) != _update_program(setup, setup.workload.roles)
    )


def _treatment(tensor: TensorRole) -> Tree:
    """All that optimizers and initializers read of a role."""
    layout = tensor.is_kernel and [factor.part for factor in tensor.factors]
    return layout, tensor.stack, tensor.role == "head", tensor.role in ("input", "hidden")


def _update_program(setup: TrialSetup, roles: Roles) -> str:
    """It is the same for any roles if the optimizer and its modifiers do not read them."""

    def first_update(params: Tree) -> Tree:
        choice = setup.config.optimizer.replace(**setup.floats["optimizer"])
        optimizer = assemble(choice, 1.0, setup.config.training, roles)
        return optimizer.update(params, optimizer.init(params), params)

    return str(jax.make_jaxpr(first_update)(setup.workload.abstract_model.params))


def _misread_pixels(setup: TrialSetup) -> str | None:
    """Reads each image's header. A trial that passes gets the present format, so only once."""
    for split in dict.fromkeys(map(whole_of, setup.dataset.splits.values())):
        if (images := _opaque_images(split)) is None:
            continue
        for index in range(len(images)):
            if needs_conversion(images.encoded(index)[0], name := images.describe(index)):
                return f"images' transparency or range of values was ignored, as in {name}"
    return None


def _opaque_images(split: Split) -> EncodedImages | None:
    if isinstance(split, ImageStream):
        return split.images
    if isinstance(split, Records) and isinstance(source := split.source, ClassificationRecords):
        is_opaque = source.input.kind == "image" and source.input.shape[-1] in (1, 3)
        return source if is_opaque else None
    return None
