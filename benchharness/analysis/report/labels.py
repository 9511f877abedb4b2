"""The words for a metric's or an hparam's key, as an axis in a paper would have them."""

import math
import re

from benchharness.plan.dimension import is_rate
from benchharness.results.formatting import format_value

_SPLITS = {"train": "training", "valid": "validation"}
_WORDS = {
    "ce_loss": "cross-entropy",
    "train_cost": "training loss",
    "auc_roc": "area under the ROC curve",
    "wer": "word error rate",
    "cer": "character error rate",
    "max_eig_hess": "sharpness",
    "max_eig_precond": "preconditioned sharpness",
    "warmup_steps": "warm-up",
    "grad_clip": "gradient clipping",
    "l2_decay_factor": "L2 penalty",
    "hid_sizes": "hidden sizes",
    "lr_ratio": "rate factor",
    "lr": "learning rate",
    "num": "number of",
    "adam": "Adam",
    **{name: name.upper() for name in ("bleu", "ssim", "psnr", "ctc", "mse", "mlp")},
}
_WORD = re.compile(rf"(?<![^_./])({'|'.join(_WORDS)})(?![^_./])")
_BETA = re.compile(r"(?<![^_.])(?:b(?:eta)?_?([123])|betas\.([012]))$")


def metric_label(key: str) -> str:
    """`validation cross-entropy`"""
    split, _, name = key.rpartition("/")
    return _in_words(f"{_SPLITS.get(split, split)}/{name}" if split else name)


def hparam_label(key: str) -> str:
    """`learning rate`"""
    name = re.sub(r"\b(opt|lr|group)_hparams\.", "", key).replace("1 - ", "1 \N{MINUS SIGN} ")
    if is_rate(name):
        return _in_words(f"{name.rpartition('.')[0]}.lr")
    beta = _BETA.search(name) or _BETA.search(name.replace(" ", "_"))
    if beta:
        index = int(beta[1] or int(beta[2]) + 1)
        name = f"{name[: beta.start()]}\N{GREEK SMALL LETTER BETA}{chr(0x2080 + index)}"
    return _in_words(name)


def abbreviated(number: float) -> str:
    """`130M`"""
    power = min(max(int(math.log10(max(number, 1)) + 1e-9) // 3, 0), 4)
    return format_value(number / 1000**power) + ("", "k", "M", "B", "T")[power]


def _in_words(name: str) -> str:
    return re.sub(r"[_./]+", " ", _WORD.sub(lambda match: _WORDS[match[1]], name)).strip()
