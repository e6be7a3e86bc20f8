"""From a path that the user names to every image that is there."""

import functools
import glob
import math
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.sources.archives import Archive, ArchiveFile, Contents, Tar, Zip
from tutee.data.sources.derived import Joined
from tutee.data.sources.folder import COMPRESSED, Files, Folder, extension, file_size
from tutee.data.sources.index import Listed
from tutee.data.sources.listing import Listing
from tutee.data.sources.parquet import Parquet
from tutee.data.sources.source import Source
from tutee.data.sources.storage import CONNECTIONS, listed
from tutee.data.tables.cells import TABLE_SUFFIXES
from tutee.data.tables.headings import Wanted
from tutee.system.errors import InputError, some
from tutee.system.urls import SPAN, is_url

ARCHIVES: dict[str, type[ArchiveFile]] = {".tar": Tar, ".zip": Zip}
_REMOTE = (".tar", ".parquet")
_MOST_SHARDS = 1_000_000
DECOMPRESS = "compressed, so it cannot be read in shuffled order; decompress it to a .tar"


def expand(path: str) -> list[str]:
    """Shards may be named as WebDataset does, shard-{000..127}.tar, or by a shell pattern."""
    if os.path.exists(path):
        return [path]
    if span := SPAN.search(path):
        if math.prod(max(int(last) - int(first) + 1, 1) for first, last in SPAN.findall(path)) > _MOST_SHARDS:
            raise InputError(f"{path} names over {_MOST_SHARDS:,} shards")
        numbers = (str(number).zfill(len(span[1])) for number in range(int(span[1]), int(span[2]) + 1))
        return [found for number in numbers for found in expand(path.replace(span[0], number, 1))] or [path]
    if is_url(path):
        return _in_bucket(path) if _lists(path) else [path]
    return sorted(glob.glob(path)) or [path]


def _lists(url: str) -> bool:
    return not url.startswith("http") and ("*" in url or not os.path.splitext(url)[1])


def _in_bucket(url: str) -> list[str]:
    found = listed(url if "*" in url else f"{url.rstrip('/')}/*")
    if not (shards := [name for name in found if name.lower().endswith(_REMOTE)]):
        raise InputError(f"{url} has no .tar or .parquet shards")
    return shards


def _scan(file: Path) -> Contents:
    return ARCHIVES[file.suffix.lower()](str(file)).contents()


class Opener:
    """Opens the paths of one command. An archive that holds several of them is scanned once."""

    def __init__(self, wanted: Wanted) -> None:
        self.wanted, self._scan = wanted, functools.cache(_scan)

    def open_remote(self, urls: list[str]) -> list[Source]:
        """Several at a time, as each takes a few round trips."""
        if strange := [url for url in urls if not url.lower().endswith(_REMOTE)]:
            raise InputError(
                f"remote data is uncompressed .tar or .parquet shards, such as shard-{{000..127}}.tar; not {strange[0]}"
            )
        threads = ThreadPoolExecutor(CONNECTIONS)
        try:
            return list(threads.map(self._shard, urls))
        finally:
            threads.shutdown(cancel_futures=True)

    def _shard(self, url: str) -> Source:
        return Archive(Tar(url).contents()) if url.lower().endswith(".tar") else Parquet(url, self.wanted)

    def open(self, path: str) -> Source:
        if os.path.isdir(path):
            return self._folder(path)
        # A path may go on inside an archive: data.zip/train.
        file = next((p for p in (Path(path), *Path(path).parents) if p.is_file()), None)
        if file and file.suffix.lower() in ARCHIVES:
            inside = Path(path).relative_to(file).as_posix()
            return Archive(self._scan(file), "" if inside == "." else inside)
        if file != Path(path):
            raise InputError(f"{path} does not exist")
        if path.lower().endswith(".parquet"):
            return Parquet(path, self.wanted)
        if path.lower().endswith(TABLE_SUFFIXES):
            return Listing(path, self.wanted)
        if path.lower().endswith(IMAGE_SUFFIXES):
            return Files(os.path.dirname(path), Listed([(os.path.basename(path), file_size(path))]))
        if path.lower().endswith(COMPRESSED):
            raise InputError(f"{path} is {DECOMPRESS}")
        raise InputError(
            f"{path} is not a folder, an image, a .tar, .zip or .parquet file, or a .csv or .txt list of paths"
        )

    def _folder(self, path: str) -> Source:
        folder = Folder(path)
        if not folder.shards:
            return folder
        # A data set's repository often has a picture or two for its description, beside the shards.
        shard_bytes = sum(file_size(os.path.join(path, shard)) for shard in folder.shards)
        if len(folder) > 3 or shard_bytes < 20 * folder.index.sizes.sum():
            folder.notify(f"{path} holds images, so the archives in it are not read: {some(folder.shards, 2)}.")
            return folder
        parts = [self.open(os.path.join(path, shard)) for shard in folder.shards]
        shards = Joined(parts, [f"{shard}/" for shard in folder.shards], path)
        shards.passed_over += folder.passed_over + Counter(map(extension, folder.index.names()))
        shards.documents, shards.own_outputs = folder.documents, folder.own_outputs
        return shards
