"""Small parallel corpora, in the real formats."""

import numpy as np

from tests.datasets.written_data import prepare_from_catalog, write

WORDS = {"Hund": "dog", "läuft": "runs", "über": "over", "die": "the", "Straße": "road", "ein": "a"}
TINY_TRANSLATION = {
    "dataset": "aligned_text",
    "tokenizer": "unigram:48",
    "max_target_length": 24,
    "emb_dim": 8,
    "num_heads": 2,
    "num_layers": 1,
    "mlp_dim": 8,
    "dropout_rate": 0.1,
}


def pairs(count, seed=0, longest=5):
    """German words, and the same in English."""
    rng = np.random.default_rng(seed)
    sentences = [rng.choice(list(WORDS), rng.integers(1, longest + 1)) for _ in range(count)]
    return [(" ".join(words), " ".join(map(WORDS.get, words))) for words in sentences]


def write_pairs(folder, stem, written, encode=str.encode, suffix=""):
    for language, lines in zip(("de", "en"), zip(*written, strict=True), strict=True):
        write(folder / f"{stem}.{language}{suffix}", encode("".join(f"{s}\n" for s in lines)))
    return folder


def write_aligned(folder):
    write_pairs(folder, "train", pairs(200))
    return write_pairs(folder, "val", pairs(13, seed=1))


def write_wmt(folder):
    """Each split of each year has its own seed, and as many pairs as that."""
    for year, first in ((14, 20), (17, 60)):
        splits = {
            split: [{"de": de, "en": en} for de, en in pairs(seed, seed)]
            for seed, split in enumerate(("train", "validation", "test"), first)
        }
        prepare_from_catalog(f"wmt{year}_translate", folder, splits, config="de-en")
    return folder
