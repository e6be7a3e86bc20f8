"""A shard's bytes, on this machine or behind an address that fsspec reads."""

import functools
import io
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, TypeVar

from tutee.data.sources.blocks import Block
from tutee.data.sources.source import file_stamp
from tutee.system.errors import InputError, TrainingError, require, unknown
from tutee.system.urls import is_url, split_url, with_secrets

Value = TypeVar("Value")

BLOCK_BYTES = 8 * 2**20
CONNECTIONS = 16
_PAUSES = (0.05, 0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30)  # The seconds between attempts, about a minute in all.
_BACKGROUND_ATTEMPTS = 4
_BACKGROUND_THREAD = "fetch"
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
_VERSION_KEYS = ("ETag", "etag", "generation", "Last-Modified", "LastModified")
_REFUSALS = {401: "access is denied", 403: "access is denied", 404: "it does not exist"}


def file_at(path: str) -> "LocalFile":
    """Return the reader of a path or an address."""
    return RemoteFile(path) if is_url(path) else LocalFile(path)


def list_bucket(pattern: str) -> list[str]:
    """Return the addresses in a bucket that fit a pattern, sorted."""
    scheme = split_url(pattern).scheme
    paths = _with_retries(pattern, lambda system: system.glob(pattern))
    return [f"{scheme}://{path}" for path in sorted(paths)]


class LocalFile:
    """A file that the operating system reads."""

    is_remote = False

    def __init__(self, path: str) -> None:
        self.path = path
        self.stamp = file_stamp(path)
        """Text that tells this version of the file from any other."""

    @property
    def unchanged(self) -> bool:
        """Whether the file is still the version that `stamp` stands for."""
        return bool(self.stamp) and file_stamp(self.path) == self.stamp

    def open(self, whole: bool) -> IO[bytes]:
        """Open the file. `whole` says that all of it is about to be read."""
        return open(self.path, "rb")

    def read(self, start: int, size: int) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(start)
            return file.read(size)

    def prefetch(self, start: int, size: int) -> None:
        """Start to fetch a part that is about to be read, if the file is remote."""


class RemoteFile(LocalFile):
    """A file behind an address.

    What is about to be read in bulk comes in blocks, through the cache. Anything else is asked for by itself.
    """

    is_remote = True

    def __init__(self, url: str) -> None:
        self.path = url
        self._address = with_secrets(url)
        if url.startswith("http"):
            self._address = self._address.replace(" ", "%20")
        about = _with_retries(url, lambda system: system.info(self._address))
        if about.get("size") is None:
            raise InputError(f"the server does not tell the size of {url}")
        self.size: int = about["size"]
        version = next((about[key] for key in _VERSION_KEYS if key in about), "")
        self.stamp = f"{url} {self.size} {version}"
        self._blocks: dict[int, Block] = {}

    @property
    def unchanged(self) -> bool:
        return True

    def open(self, whole: bool) -> IO[bytes]:
        return io.BufferedReader(_Cursor(self, whole), 2**16)

    def read(self, start: int, size: int, whole: bool = False) -> bytes:
        """Return a part of the file. The blocks that the cache lacks are fetched only if `whole` is to be read."""
        stop = min(start + size, self.size)
        if start >= stop:
            return b""
        parts = []
        for number in self._blocks_of(start, size):
            block_start = number * BLOCK_BYTES
            offset = max(start - block_start, 0)
            count = min(stop - block_start, BLOCK_BYTES) - offset
            part = self._from_block(number, offset, count, may_fetch=whole)
            if part is None:
                return self._fetch(start, size)
            parts.append(part)
        return b"".join(parts)

    def prefetch(self, start: int, size: int) -> None:
        for number in self._blocks_of(start, size):
            in_background(self._block(number), functools.partial(self._fetch_block, number))

    def _blocks_of(self, start: int, size: int) -> range:
        last = min(start + size, self.size) - 1
        return range(start // BLOCK_BYTES, last // BLOCK_BYTES + 1)

    def _block(self, number: int) -> Block:
        if number not in self._blocks:
            self._blocks[number] = Block(f"{self.stamp} {BLOCK_BYTES} {number}")
        return self._blocks[number]

    def _from_block(self, number: int, offset: int, count: int, may_fetch: bool) -> bytes | None:
        block = self._block(number)
        _wait_for_background(block)
        if may_fetch:
            return block.read(offset, count, functools.partial(self._fetch_block, number))
        return block.stored(offset, count)

    def _fetch_block(self, number: int) -> bytes:
        return self._fetch(number * BLOCK_BYTES, BLOCK_BYTES)

    def _fetch(self, start: int, size: int) -> bytes:
        stop = min(start + size, self.size)

        def request(system: Any) -> bytes:
            content = system.cat_file(self._address, start=start, end=stop)
            if len(content) not in (stop - start, self.size):
                raise EOFError
            return content

        content = _with_retries(self.path, request)
        if len(content) == stop - start:
            return content
        # The server knows no ranges, and has sent the whole file.
        for number in self._blocks_of(0, self.size):
            self._block(number).keep(content[number * BLOCK_BYTES : (number + 1) * BLOCK_BYTES])
        return content[start:stop]


class _Cursor(io.RawIOBase):
    """A remote file for libraries that seek and read."""

    def __init__(self, file: RemoteFile, whole: bool) -> None:
        self._file = file
        self._whole = whole
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(self._position, len(buffer), self._whole)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _with_retries(url: str, request: Callable[[Any], Value]) -> Value:
    """Call `request` with the address's file system, and repeat it for about a minute while it fails.

    No failure is raised as an OSError, which would pass for a damaged image. The libraries' messages are never quoted,
    since they hold the address with its credentials.
    """
    import tenacity  # Slow to import, and local data does not need it.

    system = _file_system(url)
    attempts = len(_PAUSES) + 1
    if threading.current_thread().name.startswith(_BACKGROUND_THREAD):
        attempts = _BACKGROUND_ATTEMPTS  # Python waits for these threads when it exits.
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and not _refusal(error)),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _PAUSES)),
        stop=tenacity.stop_after_attempt(attempts),
        reraise=True,
    )
    try:
        return retrying(request, system)
    except Exception as error:
        refusal = _refusal(error)
        failure = _failure(error)
    # Raised outside the handler, these errors do not carry the library's own with them.
    if refusal:
        raise InputError(f"cannot read {url}: {refusal}")
    raise TrainingError(f"cannot reach {url} in {attempts} attempts ({failure}); give the same command again")


def _refusal(error: BaseException) -> str | None:
    """Say why asking again would not help, or return None if it might."""
    # fsspec reports any failure to find a size as a missing file, with the true failure as its cause.
    cause = error.__cause__ or error
    status = getattr(cause, "status", None)
    if isinstance(status, int):
        return _REFUSALS.get(status)
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return "access is denied; see the credentials"
    if isinstance(error, FileNotFoundError) and (cause is error or hasattr(cause, "response")):
        return _REFUSALS[404]
    return None


def _failure(error: BaseException) -> str:
    """Name a failure without quoting it."""
    cause = error.__cause__ or error
    if hasattr(cause, "status"):
        return f"status {cause.status}"
    return type(cause).__name__


def _file_system(url: str) -> Any:
    import fsspec

    scheme = split_url(url).scheme
    if scheme not in _PACKAGES:
        raise unknown("kind of address", f"{scheme}://", (f"{known}://" for known in _PACKAGES))
    require(f"reading {scheme}://", _PACKAGES[scheme])
    if scheme in ("http", "https"):
        return fsspec.filesystem(scheme, get_client=_http_client, encoded=True)  # A signed query must stay as it is.
    return fsspec.filesystem(scheme, use_listings_cache=False)


async def _http_client(**options: Any) -> Any:
    """Return a client with the environment's proxies and .netrc. It limits silence, and not a block's whole time."""
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
    return aiohttp.ClientSession(trust_env=True, timeout=timeout, **options)


_under_way: dict[tuple[int, str], Future[Any]] = {}
"""The blocks that are being made in the background, by the process and the block's name."""


@functools.cache
def _background_threads(process: int) -> ThreadPoolExecutor:
    """Each process has its own, since a fork inherits no threads."""
    return ThreadPoolExecutor(CONNECTIONS, thread_name_prefix=_BACKGROUND_THREAD)


def in_background(block: Block, make: Callable[[], bytes]) -> None:
    """Start to make a block that the cache lacks. A failure is dropped, and met again by whoever needs the block."""
    process = os.getpid()
    key = (process, block.entry.name)
    if key in _under_way or os.path.exists(block.entry.file):
        return
    future = _background_threads(process).submit(block.read, 0, 1, make)
    _under_way[key] = future
    future.add_done_callback(lambda _: _under_way.pop(key, None))


def _wait_for_background(block: Block) -> None:
    future = _under_way.get((os.getpid(), block.entry.name))
    if future is not None:
        future.exception()  # This waits, and raises nothing.
