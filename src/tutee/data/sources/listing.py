"""A list of image paths, with whatever it states of them."""

import logging
import os

import numpy as np

from tutee.data.masks.cells import MaskCells
from tutee.data.sources.files import Files
from tutee.data.sources.folder import file_size, spelt
from tutee.data.sources.index import Listed
from tutee.data.sources.source import MaskSource
from tutee.data.tables.columns import is_file_name
from tutee.data.tables.headings import Wanted
from tutee.data.tables.table import read_table
from tutee.data.videos.names import file_of, frame_named, is_video
from tutee.system.errors import some

logger = logging.getLogger(__name__)

_ROWS_LOOKED_AT = 60


class Listing(Files):
    """The images that a list names. Relative paths start from the list's own folder."""

    def __init__(self, file: str, wanted: Wanted, frame_rate: float) -> None:
        super().__init__(os.path.dirname(file) or ".", Listed())
        self._masks = MaskCells(self.location)
        table = read_table(file, self._exists, wanted, _ROWS_LOOKED_AT, for_labels=wanted.label_type is not None)
        names_an_image = np.array([is_file_name(cell) or self._exists(cell) for cell in table.images], bool)
        rows = np.flatnonzero(names_an_image)
        if table.repeats_images:
            rows = np.sort(rows[np.unique([table.images[row] for row in rows], return_index=True)[1]])
        names = (spelt(table.images[row]) for row in rows.tolist())
        self.index = Listed((name, file_size(os.path.join(self.location, name))) for name in names)
        self.index.columns = {name: column.take(rows) for name, column in table.columns.items() if column.names}
        if any(is_video(cell) and not frame_named(cell) for cell in table.images):
            table.check_holds_for_whole_videos()
        self.sample_videos(frame_rate)

        if table.label_choices:
            logger.info(
                f"{file} has no column headed 'label' or 'class', so its images have no labels; "
                f"--set data.label_column=NAME takes one of {some(table.label_choices)}."
            )
        left_out = [repr(table.images[row]) for row in np.flatnonzero(~names_an_image).tolist()]
        if left_out:
            logger.info(f"{len(left_out):,} rows of {file} name no image, and are left out: {some(left_out, 2)}.")

    def _exists(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self.location, file_of(spelt(name))))

    def mask(self, number: int) -> MaskSource | None:
        cell = self.index.column("mask")[number]
        return self._masks.mask(cell) if cell else None

    def has_mask(self) -> np.ndarray:
        return self.index.column("mask").codes >= 0
