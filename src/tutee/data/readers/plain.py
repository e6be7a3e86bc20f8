"""The layouts in which every image is a picture. Their sources and folders say all that there is."""

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.readers.reading import Reading
from tutee.data.sources.archives import Archive
from tutee.data.sources.derived import Joined
from tutee.data.sources.parquet import Parquet
from tutee.data.sources.source import Source


def _is_shard(source: Source) -> bool:
    if isinstance(source, Joined):
        return any(map(_is_shard, source.parts))
    return isinstance(source, Parquet) or (isinstance(source, Archive) and not source.location.lower().endswith(".zip"))


def read_table(catalogue: Catalogue, masks: Reading) -> Reading | None:
    """A list of images, or a Dataset."""
    first = catalogue.roots[0]
    return Reading() if first.listed and not _is_shard(first.source) else None


def read_shards(catalogue: Catalogue, masks: Reading) -> Reading | None:
    """Tar and Parquet files."""
    return Reading() if _is_shard(catalogue.roots[0].source) else None


def read_class_folders(catalogue: Catalogue, masks: Reading) -> Reading | None:
    """Folders of pictures, flat or nested."""
    return Reading()
