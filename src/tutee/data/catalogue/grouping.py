"""A catalogue's groups. Finding them means reading every image, so it is done only when something needs them."""

import numpy as np

from tutee.config.limits import Limits
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.stored import Entry, Kept
from tutee.data.groups.finding import Groups, find_groups, same_key
from tutee.data.groups.twins import connected
from tutee.data.sources.blocks import fits_in_cache


class Grouping:
    """Returns a catalogue's groups when it is called, and finds them at the first call.

    Args:
        max_compared: The most images whose pixels are compared, or None for any number.
        kept: An earlier run's split, whose groups stay whole.
    """

    def __init__(
        self, catalogue: Catalogue, limits: Limits, workers: int | None, max_compared: int | None, kept: Kept | None
    ) -> None:
        self.catalogue = catalogue
        self.limits = limits
        self.workers = workers
        self.max_compared = max_compared
        self.kept = kept
        self.found: Groups | None = None
        """The groups, once something has asked for them."""
        self.kept_entries: list[Entry | None] = []
        """From then on, what the earlier run has stored about each file."""
        self.why_not_compared: str | None = None
        """From then on, why no twins were looked for, if none were."""

    def __call__(self) -> Groups:
        if self.found is None:
            self.found = self._find()
        return self.found

    def _find(self) -> Groups:
        source = self.catalogue.source
        images = self.catalogue.pictures
        # A chain of twins may pass through any picture. Past the limit, those that a score depends on have to do.
        if self._are_too_many(images):
            images = images & self.catalogue.has_target()
        self.why_not_compared = self._obstacle(images)
        if self.why_not_compared:
            images = np.zeros_like(images)

        groups = find_groups(source, np.flatnonzero(images), self.limits, self.workers)
        if not self.kept or not self.kept.entries:
            return groups
        self.kept_entries = list(self.kept.recognised(source, groups.digests))
        return self._joined_with_kept(groups)

    def _are_too_many(self, images: np.ndarray) -> bool:
        return self.max_compared is not None and images.sum() > self.max_compared

    def _obstacle(self, images: np.ndarray) -> str | None:
        if self.max_compared is None:
            return None
        source = self.catalogue.source
        if source.is_remote and not fits_in_cache(source):
            return "the data is remote, and larger than the cache"
        if self._are_too_many(images):
            return f"there are over {self.max_compared:,} images (data.max_compared)"
        return None

    def _joined_with_kept(self, groups: Groups) -> Groups:
        """Also join the images that the earlier run had in one group, unless the user now states their group."""
        stated = self.catalogue.column("group")
        group_of = {}
        for number, entry in enumerate(self.kept_entries):
            if entry and entry.group and stated[number] is None:
                group_of[number] = entry.group

        count = len(self.catalogue)
        kept_pairs = same_key(np.array(list(group_of.values()), str), np.array(list(group_of), np.int64))
        found_pairs = np.stack([groups.first, np.arange(count)], axis=1)
        return groups._replace(first=connected(np.concatenate([kept_pairs, found_pairs]), count))
