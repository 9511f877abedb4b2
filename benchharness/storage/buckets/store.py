"""The objects of one bucket, through fsspec."""

# fsspec documents its coroutines under names with an underscore. Only they can be cancelled.
# ruff: noqa: SLF001

import asyncio
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent import futures
from pathlib import Path
from typing import Any

from benchharness.errors import import_extra
from benchharness.formats.locations import without_credentials

_LIBRARIES = {
    "gs:": ("gcsfs.core", "GCSFileSystem", "mtime"),
    "s3:": ("s3fs", "S3FileSystem", "LastModified"),
}
_SECRET_VARIABLE = re.compile(r"(AWS|FSSPEC|GOOGLE)_.*(KEY|KEY_ID|SECRET|TOKEN)")
_NUM_AT_ONCE = 16

Request = Callable[[], Awaitable[Any]]


class StoreError(OSError):
    """A request failed. The message has no credentials, and no library's error is chained to it."""

    def __init__(self, message: str, *, is_missing: bool = False, is_denied: bool = False) -> None:
        super().__init__(message)
        self.is_missing, self.is_denied = is_missing, is_denied


def within(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() < end


class Store:
    """Each method but `run` only describes a request. A key is a path within the bucket."""

    def __init__(self, scheme: str, bucket: str) -> None:
        module, name, self._time_field = _LIBRARIES[scheme]
        file_system = getattr(import_extra(module, f"{scheme}//", "cloud"), name)
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs requests that fail.
        self._bucket = bucket
        try:
            self._files = file_system(use_listings_cache=False, skip_instance_cache=True)
        except Exception as error:
            raise _described(error) from None

    def run(
        self, requests: Iterable[Request], may_go_on: Callable[[], bool] = lambda: True
    ) -> list[Any]:
        """Their results. Once `may_go_on` is false they are cancelled, with their retries."""
        running = asyncio.run_coroutine_threadsafe(_together(list(requests)), self._files.loop)
        try:
            while not futures.wait([running], timeout=0.25).done:
                if not may_go_on():
                    raise StoreError("it does not answer")
        finally:
            running.cancel()
        if error := running.exception():
            raise _described(error)
        return running.result()

    def keys(self, folder: str) -> Request:
        """When each below `folder` was written. None stands for a folder or leads out of one."""

        async def request() -> dict[str, float]:
            found = await self._files._find(self._path(folder), detail=True)
            keys = {name.partition("/")[2]: about for name, about in found.items()}
            return {
                key: about[self._time_field].timestamp()
                for key, about in keys.items()
                if not {"", ".", ".."} & set(key.split("/")) and about["type"] == "file"
            }

        return request

    def has_bucket(self) -> Request:
        return lambda: self._files._exists(self._bucket)

    def read(self, key: str) -> Request:
        """None if it is not there."""

        async def request() -> bytes | None:
            try:
                return await self._files._cat_file(self._path(key))
            except FileNotFoundError:
                return None

        return request

    def download(self, key: str, file: Path, mtime: float) -> Request:
        """Leaves all of the file, or none. An object that has gone is passed over."""

        async def request() -> None:
            staged = file.with_name(f".{file.name}.tmp")
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                await self._files._get_file(self._path(key), str(staged))
            except FileNotFoundError:
                return
            os.utime(staged, (mtime, mtime))
            staged.replace(file)

        return request

    def write(self, key: str, content: bytes, *, only_if_new: bool = False) -> Request:
        mode = "create" if only_if_new else "overwrite"
        return lambda: self._files._pipe_file(self._path(key), content, mode=mode)

    def upload(self, key: str, file: Path) -> Request:
        """Its name gives it a content type, so that a browser shows a page."""
        return lambda: self._files._put_file(str(file), self._path(key))

    def delete(self, key: str) -> Request:
        async def request() -> None:
            try:
                await self._files._rm_file(self._path(key))
            except FileNotFoundError:
                return

        return request

    def _path(self, key: str) -> str:
        return f"{self._bucket}/{key}"


async def _together(requests: list[Request]) -> list[Any]:
    room = asyncio.Semaphore(_NUM_AT_ONCE)

    async def in_turn(request: Request) -> Any:
        async with room:
            return await request()

    async with asyncio.TaskGroup() as group:  # The first failure cancels the others.
        tasks = [group.create_task(in_turn(request)) for request in requests]
    return [task.result() for task in tasks]


def _described(error: BaseException) -> StoreError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = f"{type(error).__name__}: {error}".partition("\n")[0]
    is_denied = isinstance(error, PermissionError) or getattr(error, "code", None) == 401
    is_denied |= bool(re.match(r"\w*(Credential|Profile|Token|Refresh)|OSError: Forbidden", text))
    if is_denied:  # A server's reason may quote what it was sent.
        return StoreError("the credentials are missing, or give no access", is_denied=True)
    for name, value in os.environ.items():
        if value and _SECRET_VARIABLE.fullmatch(name):
            text = text.replace(value, "***")
    is_missing = isinstance(error, FileNotFoundError)
    return StoreError(without_credentials(text)[:200].rstrip("."), is_missing=is_missing)
