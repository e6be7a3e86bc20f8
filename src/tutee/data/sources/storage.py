"""A shard's bytes, on this machine or behind an address that fsspec reads."""

import functools
import io
import itertools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, TypeVar

from tutee.data.sources.blocks import Block
from tutee.data.sources.source import file_stamp
from tutee.system.errors import InputError, TrainingError, require, unknown
from tutee.system.urls import is_url, with_secrets

Value = TypeVar("Value")
BLOCK_BYTES, CONNECTIONS = 8 * 2**20, 16
_PAUSES = (0.05, 0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30)
_FETCHER = "fetch"
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
_VERSIONS = ("ETag", "etag", "generation", "Last-Modified", "LastModified")
_REFUSALS = {401: "access is denied", 403: "access is denied", 404: "it does not exist"}


class LocalFile:
    """A file that the operating system reads."""

    is_remote = False

    def __init__(self, path: str) -> None:
        self.path, self.stamp = path, file_stamp(path)

    @property
    def unchanged(self) -> bool:
        return bool(self.stamp) and file_stamp(self.path) == self.stamp

    def open(self, whole: bool) -> IO[bytes]:
        """`whole` says that all of it is about to be read."""
        return open(self.path, "rb")

    def read(self, start: int, size: int) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(start)
            return file.read(size)

    def prefetch(self, start: int, size: int) -> None:
        pass


def _file_system(url: str) -> Any:
    import fsspec

    if (scheme := url.partition("://")[0].lower()) not in _PACKAGES:
        raise unknown("kind of address", f"{scheme}://", (f"{known}://" for known in _PACKAGES))
    require(f"reading {scheme}://", _PACKAGES[scheme])
    if _PACKAGES[scheme] != "aiohttp":
        return fsspec.filesystem(scheme, use_listings_cache=False)
    return fsspec.filesystem(scheme, get_client=_http_client, encoded=True)  # A signed query must stay as it is.


async def _http_client(**options: Any) -> Any:
    """With the environment's proxies and .netrc, and a limit on silence rather than on a large block's whole time."""
    import aiohttp

    return aiohttp.ClientSession(
        trust_env=True, timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=60), **options
    )


def _refusal(error: BaseException) -> str | None:
    """Why asking again would not help. fsspec reports any failure to find a size as a missing file, with its cause."""
    cause = error.__cause__ or error
    if isinstance(status := getattr(cause, "status", None), int):
        return _REFUSALS.get(status)
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return "access is denied; see the credentials"
    missing = isinstance(error, FileNotFoundError) and (cause is error or hasattr(cause, "response"))
    return _REFUSALS[404] if missing else None


def patiently(url: str, ask: Callable[[Any], Value]) -> Value:
    """Ask the address's file system, again and again. No failure is an OSError, which would pass for a damaged image.

    The libraries' messages are never quoted, since they hold the address with its credentials.
    """
    system = _file_system(url)
    ahead = threading.current_thread().name.startswith(_FETCHER)  # Python waits for these threads at its exit.
    for pause in (*_PAUSES[: 3 if ahead else None], 0):
        try:
            return ask(system)
        except Exception as error:
            if reason := _refusal(error):
                raise InputError(f"cannot read {url}: {reason}") from None
            cause = error.__cause__ or error
            reason = f"status {cause.status}" if hasattr(cause, "status") else type(cause).__name__
        time.sleep(pause)
    raise TrainingError(f"cannot reach {url} in {len(_PAUSES) + 1} attempts ({reason}); give the same command again")


@functools.cache
def _fetchers(process: int) -> ThreadPoolExecutor:
    """Each process has its own, since a fork inherits no threads."""
    return ThreadPoolExecutor(CONNECTIONS, thread_name_prefix=_FETCHER)


_fetching: dict[tuple[int, str], Future[Any]] = {}


def in_background(block: Block, make: Callable[[], bytes]) -> None:
    """A failure here is dropped, and met again by whoever needs the block."""
    key = os.getpid(), block.file.name
    if key not in _fetching and not block.file.exists():
        _fetching[key] = future = _fetchers(key[0]).submit(block.read, 0, 1, make)
        future.add_done_callback(lambda _: _fetching.pop(key, None))


def _arrived(block: Block) -> Block:
    if future := _fetching.get((os.getpid(), block.file.name)):
        future.exception()
    return block


class RemoteFile(LocalFile):
    """What is about to be read in bulk comes in blocks, through the cache. Anything else is asked for by itself."""

    is_remote = True

    def __init__(self, url: str) -> None:
        self.path, self._address = url, with_secrets(url).replace(" ", "%20" if url.startswith("http") else " ")
        about = patiently(url, lambda system: system.info(self._address))
        if about.get("size") is None:
            raise InputError(f"the server does not tell the size of {url}")
        self.size: int = about["size"]
        self._blocks: dict[int, Block] = {}
        self.stamp = f"{url} {self.size} {next((about[name] for name in _VERSIONS if name in about), '')}"

    @property
    def unchanged(self) -> bool:
        return True

    def _block(self, number: int) -> Block:
        return self._blocks.get(number) or self._blocks.setdefault(
            number, Block(f"{self.stamp} {BLOCK_BYTES} {number}")
        )

    def _fetch(self, start: int, size: int) -> bytes:
        stop = min(start + size, self.size)

        def ask(system: Any) -> bytes:
            if len(content := system.cat_file(self._address, start=start, end=stop)) not in (stop - start, self.size):
                raise EOFError
            return content

        if len(content := patiently(self.path, ask)) == stop - start:
            return content
        for first in range(0, self.size, BLOCK_BYTES):  # The server knows no ranges, and has sent it all.
            self._block(first // BLOCK_BYTES).keep(content[first : first + BLOCK_BYTES])
        return content[start:stop]

    def _numbers(self, start: int, size: int) -> range:
        return range(start // BLOCK_BYTES, -(-min(start + size, self.size) // BLOCK_BYTES))

    def prefetch(self, start: int, size: int) -> None:
        for number in self._numbers(start, size):
            in_background(self._block(number), functools.partial(self._fetch, number * BLOCK_BYTES, BLOCK_BYTES))

    def read(self, start: int, size: int, whole: bool = False) -> bytes:
        stop, parts = min(start + size, self.size), []
        borders = [start, *(number * BLOCK_BYTES for number in self._numbers(start, size)[1:]), stop]
        for first, last in itertools.pairwise(borders) if start < stop else ():
            (number, offset), count = divmod(first, BLOCK_BYTES), last - first
            block, make = _arrived(self._block(number)), functools.partial(self._fetch, first - offset, BLOCK_BYTES)
            if (part := block.read(offset, count, make) if whole else block.stored(offset, count)) is None:
                return self._fetch(start, size)
            parts.append(part)
        return b"".join(parts)

    def open(self, whole: bool) -> IO[bytes]:
        return io.BufferedReader(_Cursor(self, whole), 2**16)


class _Cursor(io.RawIOBase):
    """A remote file for libraries that seek and read."""

    def __init__(self, file: RemoteFile, whole: bool) -> None:
        self.file, self.whole, self.place = file, whole, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.place = offset + (0, self.place, self.file.size)[whence]
        return self.place

    def readinto(self, buffer: Any) -> int:
        content = self.file.read(self.place, len(buffer), self.whole)
        buffer[: len(content)] = content
        self.place += len(content)
        return len(content)


def file_at(path: str) -> LocalFile:
    return RemoteFile(path) if is_url(path) else LocalFile(path)


def listed(pattern: str) -> list[str]:
    """The addresses in a bucket that fit a pattern."""
    found = patiently(pattern, lambda system: system.glob(pattern))
    return [f"{pattern.partition('://')[0]}://{path}" for path in sorted(found)]
