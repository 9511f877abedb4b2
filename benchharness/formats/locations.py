"""Tells local paths from URLs."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, NewType

from benchharness.errors import InputError

if TYPE_CHECKING:
    PathOrBucket = Path
else:
    PathOrBucket = NewType("PathOrBucket", Path)
    """The kind of a value that may also be in a bucket. `storage.buckets.folders` opens it."""

# One slash is enough, since `Path("gs://bucket")` has already become `gs:/bucket`.
_SCHEME = re.compile(r"\s*[A-Za-z][\w+.-]*:/")
_BUCKET = re.compile(r"(gs|s3):/+")


def is_in_bucket(path: str | os.PathLike[str]) -> bool:
    return bool(_BUCKET.match(os.fspath(path)))


def as_url(path: str | os.PathLike[str]) -> str:
    """With both slashes again. A local path stays as it is."""
    text = os.fspath(path)
    return _BUCKET.sub(r"\1://", text, count=1) if is_in_bucket(text) else text


def beside(base: Path, path: Path) -> Path:
    """`path` as a file in `base` means it."""
    return path if is_in_bucket(path) else base / path


def bucket_path(url: str | os.PathLike[str], key: str) -> Path:
    """Its errors do not repeat the URL, which may hold a secret."""
    _, bucket, *folders = (*Path(url).parts, "")
    if ":" in bucket or "@" in bucket or "?" in os.fspath(url):
        raise InputError(
            f"{key} must be a plain gs://BUCKET/PATH or s3://BUCKET/PATH, without credentials, a "
            "port or a query. Credentials and the server's address come from the environment."
        )
    if not re.fullmatch(r"\w[\w.-]*", bucket, re.ASCII) or ".." in folders:
        raise InputError(f"{key} must name a bucket, and a path in it that has no `..`.")
    return Path(url)


def without_credentials(text: str) -> str:
    """Drops the user, the password and the query of each URL in `text`."""
    return re.sub(r"(:/+)(?:\S*@)?([^\s?]*)(?:\?\S*)?", r"\1\2", text)


def refuse_url(path: str | os.PathLike[str], key: str) -> None:
    if _SCHEME.match(os.fspath(path)):
        raise InputError(
            f"{key} is the URL {without_credentials(os.fspath(path)):.200}, but it must be a local "
            "path. Mount the bucket (with gcsfuse or s3fs, say) or copy the files. The directory "
            "of a trial or a study may be at gs:// or s3://."
        )
