"""Trains `speech_small` on AN4 and `mri_small` on a brain scan, and measures the readers' memory.

    python benchmarks/speech_and_mri.py DATA_DIR [speech] [mri] [memory]

DATA_DIR has `an4/` in LibriSpeech's layout, and `brain/mni152_t1.nii.gz`. That scan has only
magnitudes, so its k-space is simulated by an FFT. Needs the extra `dev`, and Linux.
"""

import argparse
import tempfile
from pathlib import Path

import h5py
import nibabel
import numpy as np
from measuring import run, show, train
from skimage.metrics import structural_similarity

from benchharness import build_hparams, registry
from benchharness.datasets.core.dataset import Location

# Neighbouring slices are nearly equal, so 5 mm are left out on each side of a held-out slab.
SLABS = {"val": [(50, 60), (100, 110)], "train": [(10, 45), (65, 95), (115, 150)]}

READ = """
import json, pathlib, sys
import numpy as np
from benchharness import build_hparams
from benchharness.datasets.core.dataset import Location
from benchharness.hyperparameters.config import read_config

dataset = read_config(build_hparams(hparam_file=sys.argv[1])).dataset
train = dataset(Location(pathlib.Path(sys.argv[2]))).splits["train"]
for indices in np.array_split(np.arange(len(train)), len(train) // 8):
    train.read(indices, indices)
peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(json.dumps({"examples": len(train), "peak": int(peak) / 1024}))
"""


def write_volumes(data_dir: Path, folder: Path) -> Path:
    """Slabs of axial slices, each as one volume in fastMRI's layout."""
    scan = nibabel.load(data_dir / "brain" / "mni152_t1.nii.gz").get_fdata(dtype=np.float32).T
    for split, slabs in SLABS.items():
        (folder / f"singlecoil_{split}").mkdir(parents=True)
        for start, stop in slabs:
            images = scan[start:stop]
            kspace = np.fft.fft2(np.fft.ifftshift(images, (1, 2)), norm="ortho")
            with h5py.File(folder / f"singlecoil_{split}" / f"slab_{start:03}.h5", "w") as file:
                file["kspace"] = np.fft.fftshift(kspace, (1, 2)).astype(np.complex64)
                file["reconstruction_esc"] = images
                file.attrs["max"] = images.max()
    return folder


def speech(data_dir: Path, scratch: Path) -> None:
    report = train("speech_small", data_dir / "an4")
    for split in ("valid", "test"):
        print(f"  {split}: word error rate {report[f'{split}/wer']:.3f}", flush=True)


def mri(data_dir: Path, scratch: Path) -> None:
    report = train("mri_small", write_volumes(data_dir, scratch))
    size = build_hparams(hparam_file="mri_small").image_size
    splits = registry.datasets.get("fastmri")(Location(scratch), image_size=size).splits
    for split in ("valid", "test"):
        batch, zero_filled = splits[split].read(np.arange(len(splits[split])), None), []
        for row, inputs in enumerate(batch["inputs"]):
            own = {key: array[row] for key, array in batch["targets"].items()}
            pair = (x[..., 0] * own["std"] + own["mean"] for x in (inputs, own["image"]))
            zero_filled.append(structural_similarity(*pair, data_range=own["max"]))
        print(
            f"  {split}: SSIM {report[f'{split}/ssim']:.3f}, against {np.mean(zero_filled):.3f} "
            f"for the zero-filled input, on {len(zero_filled)} slices",
            flush=True,
        )


def memory(data_dir: Path, scratch: Path) -> None:
    folders = {
        "speech_small": data_dir / "an4" / "train-clean-100",
        "mri_small": write_volumes(data_dir, scratch / "volumes") / "singlecoil_train",
    }
    for recipe, folder in folders.items():
        results = []
        for copies in (10, 1):
            root = scratch / f"{recipe}_{copies}"
            root.mkdir()
            for number in range(copies):
                (root / f"train-{number}").symlink_to(folder)
            results.append(run("-c", READ, recipe, root).result)
        many, few = results
        title = f"{recipe}, peak MB to read {many['examples']:,} examples against {few['examples']}"
        show(title, [(many["peak"], few["peak"])])


if __name__ == "__main__":
    measures = {"speech": speech, "mri": mri, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("names", nargs="*", default=list(measures), help="speech, mri or memory")
    flags = parser.parse_args()
    for name in flags.names:
        with tempfile.TemporaryDirectory() as folder:
            measures[name](flags.data_dir.resolve(), Path(folder))
