"""From a path that the user names to every image that is there."""

import functools
import glob
import logging
import math
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.sources.archives import Archive, ArchiveFile, Contents, Tar, Zip
from tutee.data.sources.derived import Joined
from tutee.data.sources.files import Files
from tutee.data.sources.folder import COMPRESSED, Folder, extension, file_size
from tutee.data.sources.index import Listed
from tutee.data.sources.listing import Listing
from tutee.data.sources.parquet import Parquet
from tutee.data.sources.source import Source
from tutee.data.sources.storage import CONNECTIONS, list_bucket
from tutee.data.tables.cells import TABLE_SUFFIXES
from tutee.data.tables.headings import Wanted
from tutee.data.videos.names import file_of, is_video
from tutee.system.errors import InputError, some
from tutee.system.urls import SPAN, is_url

logger = logging.getLogger(__name__)

ARCHIVES: dict[str, type[ArchiveFile]] = {".tar": Tar, ".zip": Zip}
DECOMPRESS = "compressed, so it cannot be read in shuffled order; decompress it to a .tar"
_REMOTE_SUFFIXES = (".tar", ".parquet")
_MOST_SHARDS = 1_000_000


def expand(path: str) -> list[str]:
    """Return the paths that a shell pattern stands for, or WebDataset's shard-{000..127}.tar, or a bucket's folder.

    A path that stands for nothing is returned as it is, to be reported when it is opened.
    """
    if os.path.exists(path):
        return [path]
    if SPAN.search(path):
        return _expand_first_span(path) or [path]
    if not is_url(path):
        return sorted(glob.glob(path)) or [path]
    if _needs_listing(path):
        return _shards_in_bucket(path)
    return [path]


def _expand_first_span(path: str) -> list[str]:
    spans = SPAN.findall(path)
    if math.prod(max(int(last) - int(first) + 1, 1) for first, last in spans) > _MOST_SHARDS:
        raise InputError(f"{path} names over {_MOST_SHARDS:,} shards")
    first, last = spans[0]
    paths = []
    for number in range(int(first), int(last) + 1):
        paths += expand(SPAN.sub(str(number).zfill(len(first)), path, count=1))
    return paths


def _needs_listing(url: str) -> bool:
    """Return whether the address is a pattern or a folder in a bucket. A web server cannot be listed."""
    if url.startswith("http"):
        return False
    return "*" in url or not os.path.splitext(url)[1]


def _shards_in_bucket(url: str) -> list[str]:
    pattern = url if "*" in url else f"{url.rstrip('/')}/*"
    shards = [name for name in list_bucket(pattern) if name.lower().endswith(_REMOTE_SUFFIXES)]
    if not shards:
        raise InputError(f"{url} has no .tar or .parquet shards")
    return shards


def _archive_contents(file: Path) -> Contents:
    return ARCHIVES[file.suffix.lower()](str(file)).contents()


class Opener:
    """Opens the paths of one command as sources. An archive that holds several of them is scanned once."""

    def __init__(self, wanted: Wanted, frame_rate: float) -> None:
        self.wanted = wanted
        self.frame_rate = frame_rate
        self._archive_contents = functools.cache(_archive_contents)

    def open(self, path: str) -> Source:
        """Open a local folder or file. A path may go on inside an archive, as data.zip/train does."""
        if os.path.isdir(path):
            return self._open_folder(path)
        whole = Path(file_of(path))
        file = next((start for start in (whole, *whole.parents) if start.is_file()), None)
        if file and file.suffix.lower() in ARCHIVES:
            inside = "/".join(whole.relative_to(file).parts)
            return Archive(self._archive_contents(file), inside)
        if file != whole:
            raise InputError(f"{path} does not exist")
        return self._open_file(path)

    def open_remote(self, urls: list[str]) -> list[Source]:
        """Open remote shards, several at a time, since each takes a few round trips."""
        for url in urls:
            if not url.lower().endswith(_REMOTE_SUFFIXES):
                raise InputError(
                    f"remote data is uncompressed .tar or .parquet shards, such as shard-{{000..127}}.tar; not {url}"
                )
        threads = ThreadPoolExecutor(CONNECTIONS)
        try:
            return list(threads.map(self._open_shard, urls))
        finally:
            threads.shutdown(cancel_futures=True)

    def _open_shard(self, url: str) -> Source:
        if url.lower().endswith(".tar"):
            return Archive(Tar(url).contents())
        return Parquet(url, self.wanted)

    def _open_file(self, path: str) -> Source:
        lowered = path.lower()
        if lowered.endswith(".parquet"):
            return Parquet(path, self.wanted)
        if lowered.endswith(TABLE_SUFFIXES):
            return Listing(path, self.wanted, self.frame_rate)
        if lowered.endswith(IMAGE_SUFFIXES) or is_video(path):
            files = Files(os.path.dirname(path), Listed([(os.path.basename(path), file_size(path))]))
            files.sample_videos(self.frame_rate)
            return files
        if lowered.endswith(COMPRESSED):
            raise InputError(f"{path} is {DECOMPRESS}")
        raise InputError(
            f"{path} is not a folder, an image, a video, a .tar, .zip or .parquet file, or a .csv or .txt list of paths"
        )

    def _open_folder(self, path: str) -> Source:
        folder = Folder(path, self.frame_rate)
        if not folder.shards:
            return folder
        if not _shards_are_the_data(folder):
            logger.info(f"{path} holds images, so the archives in it are not read: {some(folder.shards, 2)}.")
            return folder
        parts = [self.open(os.path.join(path, shard)) for shard in folder.shards]
        shards = Joined(parts, [f"{shard}/" for shard in folder.shards], path)
        shards.passed_over += folder.passed_over + Counter(map(extension, folder.index.names()))
        shards.documents = folder.documents
        shards.own_outputs = folder.own_outputs
        return shards


def _shards_are_the_data(folder: Folder) -> bool:
    """A data set's repository often has a small picture or two for its description, beside the shards."""
    shard_bytes = sum(file_size(os.path.join(folder.location, shard)) for shard in folder.shards)
    return len(folder) <= 3 and shard_bytes >= 20 * int(folder.index.sizes.sum())
