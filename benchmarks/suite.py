"""Trains the small recipes for translation, speech and MRI, and prints their figures.

    python benchmarks/suite.py DATA_DIR [translation] [translation_memory] [speech] [mri]

DATA_DIR has `multi30k/`, with train, val and test as `.de.gz` and `.en.gz`, and what
`speech_and_mri.py` needs. Needs the extra `dev`, and Linux.
"""

import argparse
import tempfile
from pathlib import Path

from measuring import run, show, train
from speech_and_mri import mri, speech

from benchharness import build_hparams, registry
from benchharness.datasets.core.dataset import Location

READ = """
import json, pathlib, sys
import numpy as np
from benchharness import registry
from benchharness.datasets.core.dataset import Location

load = registry.datasets.get("aligned_text")
train = load(Location(pathlib.Path(sys.argv[1])), tokenizer=sys.argv[2]).splits["train"]
for indices in np.array_split(np.arange(len(train)), len(train) // 16):
    train.read(indices, indices)
peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(json.dumps({"pairs": train.num_pairs, "peak": int(peak) / 1024}))
"""


def translation(data_dir: Path, scratch: Path) -> None:
    flags = "--eval_frequency=1000", "--eval_batch_size=64", "--eval_train_num_batches=0"
    report = train("translation_small", data_dir / "multi30k", *flags)
    for split in ("valid", "test"):
        print(f"  {split}: BLEU {report[f'{split}/bleu']:.1f}", flush=True)


def translation_memory(data_dir: Path, scratch: Path) -> None:
    """Converting and reading. The tokenizer is given, since its trainer has a limit of its own."""
    folder, results = data_dir / "multi30k", []
    tokenizer = build_hparams(hparam_file="translation_small").tokenizer
    dataset = registry.datasets.get("aligned_text")(Location(folder), tokenizer=tokenizer)
    (scratch / "model").write_bytes(*dataset.files.values())
    for copies in (10, 1):
        (root := scratch / str(copies)).mkdir()
        for language in ("de", "en"):
            for split, count in (("train", copies), ("val", 1)):
                name = f"{split}.{language}.gz"
                (root / name).write_bytes((folder / name).read_bytes() * count)
        results.append(run("-c", READ, root, scratch / "model").result)
    many, few = results
    title = f"peak MB to convert and read {many['pairs']:,} pairs against {few['pairs']:,}"
    show(title, [(many["peak"], few["peak"])])


if __name__ == "__main__":
    measures = {f.__name__: f for f in (translation, translation_memory, speech, mri)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("names", nargs="*", default=list(measures), help=", ".join(measures))
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(measures):
        parser.error(f"there is no measure named {min(unknown)}")
    for name in flags.names:
        with tempfile.TemporaryDirectory() as folder:
            measures[name](flags.data_dir.resolve(), Path(folder))
