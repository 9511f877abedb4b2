"""WMT from TFDS: trained on the data of 2017, and evaluated on that of 2014."""

from collections.abc import Iterator
from pathlib import Path

from benchharness.datasets.core.dataset import Dataset, Location
from benchharness.datasets.core.known_specs import KNOWN_SPECS
from benchharness.datasets.tfds.folder import open_tfds
from benchharness.datasets.tfds.record_files import Shards
from benchharness.datasets.tfds.tf_example import read_example
from benchharness.datasets.translation import assembly
from benchharness.datasets.translation.assembly import Language
from benchharness.datasets.translation.pairs import Corpus, Pair
from benchharness.errors import InputError
from benchharness.hyperparameters.bounds import PositiveInt
from benchharness.registry import datasets

_SPLITS = {
    "train": ("wmt17_translate", "train"),
    "valid": ("wmt14_translate", "validation"),
    "test": ("wmt14_translate", "test"),
}


@datasets.register("translate_wmt", suggests=assembly.SUGGESTIONS)
def translate_wmt(
    location: Location,
    *,
    source_language: Language = "de",
    target_language: Language = "en",
    tokenizer: str | Path = "unigram:32000",
    max_target_length: PositiveInt = 256,
    pack_examples: bool = True,
) -> Dataset:
    """TFDS's `wmt17_translate` for training, and `wmt14_translate` for `valid` and `test`.

    Args:
        source_language: The language to translate from.
        target_language: The language to translate to. One of the two is `en`.
        tokenizer: `unigram:N`, which is trained on both sides of the training split and has N
            pieces; or the path of a SentencePiece model.
        max_target_length: The tokens in a row, on each side. Longer pairs are left out.
        pack_examples: Whether a training row holds as many pairs as fit, or one.
    """
    assembly.check_languages(source_language, target_language)
    languages = source_language, target_language
    if "en" not in languages:
        raise InputError("in translate_wmt, source_language or target_language must be en.")
    (foreign,) = set(languages) - {"en"}
    expected = "TFDS's folder, with both wmt17_translate and wmt14_translate"
    corpora, origins = {}, []
    for split, (name, own_split) in _SPLITS.items():
        shards = open_tfds(location, f"{name}/{foreign}-en", expected).records(own_split)
        if not len(shards):
            raise InputError(f"the split {own_split} of {name} in {location.data_dir} is empty.")
        corpora[split] = _corpus(shards, languages)
        origins.append(f"{split}: {own_split} of {name}")
    return assembly.pair_dataset(
        corpora, location, tokenizer, max_target_length, pack_examples, "; ".join(origins)
    )


KNOWN_SPECS["translate_wmt"] = assembly.without_files


def _corpus(shards: Shards, languages: tuple[str, str]) -> Corpus:
    def read() -> Iterator[Pair]:
        for index in range(len(shards)):
            try:
                (source,), (target,) = read_example(shards, index, languages)
                pair = source.decode(), target.decode()
            except InputError:
                raise
            except (ValueError, AttributeError):
                raise InputError(
                    f"{shards.describe(index)} does not hold one UTF-8 text in each language."
                ) from None
            yield pair

    return Corpus(shards.paths, "-".join(languages), read)
