"""The trials and studies that `release_check.py` has each release store.

To add a trial, call `add_trial` in the module for its subject. Its `write` gets an empty folder,
the trial's `data_dir`. With `plugin=NAME`, the module `NAME.py` is imported from there; each case
needs its own names. Under `--keep`, a case is stored again when its hparams or options change, but
not when its `write` does.
"""

from release_cases import components, images, studies, text_and_tables
from release_cases.adding import CASES

__all__ = ["CASES", "components", "images", "studies", "text_and_tables"]
