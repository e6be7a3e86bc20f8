"""The layouts in which every image is a picture. Their sources and their folders already say all there is to know."""

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.readers.result import ReaderResult
from tutee.data.sources.archives import Archive
from tutee.data.sources.derived import Joined
from tutee.data.sources.parquet import Parquet
from tutee.data.sources.source import Source


def _has_shards(source: Source) -> bool:
    if isinstance(source, Joined):
        return any(map(_has_shards, source.parts))
    if isinstance(source, Archive):
        return not source.location.lower().endswith(".zip")
    return isinstance(source, Parquet)


def read_table(catalogue: Catalogue, found: ReaderResult) -> ReaderResult | None:
    """Recognise a list of images, or a Dataset."""
    first = catalogue.roots[0]
    if first.listed and not _has_shards(first.source):
        return ReaderResult()
    return None


def read_shards(catalogue: Catalogue, found: ReaderResult) -> ReaderResult | None:
    """Recognise tar and Parquet files."""
    if _has_shards(catalogue.roots[0].source):
        return ReaderResult()
    return None


def read_class_folders(catalogue: Catalogue, found: ReaderResult) -> ReaderResult | None:
    """Accept any folders of pictures, flat or nested."""
    return ReaderResult()
