"""A catalogue's groups, found only when something needs them."""

import numpy as np

from tutee.config.limits import Limits
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.stored import Entry, Kept
from tutee.data.groups.finding import Groups, find_groups, same_key
from tutee.data.groups.twins import connected
from tutee.data.sources.blocks import fits_in_cache


class Grouping:
    """Finds a catalogue's groups when it is first called. A run's own groups stay whole."""

    def __init__(self, catalogue: Catalogue, limits: Limits, workers: int | None, most: int | None, kept: Kept | None):
        self.catalogue, self.limits, self.workers, self.most, self.kept = catalogue, limits, workers, most, kept
        self.found: Groups | None = None
        self.known: list[Entry | None] = []
        """What the run has stored of each file."""
        self.unchecked: str | None = None
        """Why twins were not looked for."""

    def _compared(self) -> np.ndarray:
        """All pictures, since a chain may pass through any. Past the limit, those that a score depends on."""
        catalogue = self.catalogue
        for images in (catalogue.pictures, catalogue.pictures & catalogue.has_target()):
            if self.most is None or images.sum() <= self.most:
                break
        else:
            self.unchecked = f"there are over {self.most:,} images (data.max_compared)"
        if self.most is not None and catalogue.source.is_remote and not fits_in_cache(catalogue.source):
            self.unchecked = "the data is remote, and larger than the cache"
        return np.flatnonzero(images & (not self.unchecked))

    def __call__(self) -> Groups:
        if self.found is None:
            source = self.catalogue.source
            self.found = found = find_groups(source, self._compared(), self.limits, self.workers)
            if self.kept and self.kept.entries:
                self.known = list(self.kept.recognised(source, found.digests))
                stated = self.catalogue.column("group")
                stored = {n: x.group for n, x in enumerate(self.known) if x and x.group and stated[n] is None}
                pairs = same_key(np.array(list(stored.values()), str), np.array(list(stored), np.int64))
                pairs = np.concatenate([pairs, np.stack([found.first, np.arange(len(source))], 1)])
                self.found = found._replace(first=connected(pairs, len(source)))
        return self.found
