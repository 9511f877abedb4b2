"""Where converted data and compiled programs are kept."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """It may be unwritable, so callers must also work without a cache."""
    try:
        return platformdirs.user_cache_path("benchharness")
    except RuntimeError:  # A user without a home folder, as in some containers.
        return Path(os.devnull)
