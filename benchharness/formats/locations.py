"""Tells local paths from URLs."""

import os
import re

from benchharness.errors import InputError

# One slash is enough, since `Path("gs://bucket")` has already become `gs:/bucket`.
_SCHEME = re.compile(r"\s*[A-Za-z][\w+.-]*:/")


def refuse_url(path: str | os.PathLike[str], key: str) -> None:
    if _SCHEME.match(os.fspath(path)):
        raise InputError(
            f"{key} is the URL {os.fspath(path):.200}, but only local paths work. Mount the bucket "
            "(with gcsfuse or s3fs, say) or copy the files, and give the local path."
        )
