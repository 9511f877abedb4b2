"""An optimizer in a file is named `FILE` or `FILE:NAME`."""

import re

_NAME = re.compile(r"(?P<file>.+\.py)(:(?P<member>[^:/]+))?", re.IGNORECASE)


def split_name(name: str) -> tuple[str, str | None] | None:
    """The file and the member, if `name` is of that form."""
    match = _NAME.fullmatch(name)
    return (match["file"], match["member"]) if match else None
