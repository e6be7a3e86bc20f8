"""Finding the mask that a table's cell names. This is the inverse of each mask's own `cell`."""

import json
import os
import re

from tutee.data.masks.files import NAMES_FILE, Layer, LayeredMask, MaskFile, read_names
from tutee.data.masks.shapes import CocoImage, LabelMeMask, coco_images, read_json
from tutee.data.sources.files import Files
from tutee.data.sources.folder import spelt
from tutee.data.sources.index import Listed
from tutee.data.sources.source import MaskSource
from tutee.system.errors import InputError

COCO_CELL = re.compile(r"(?P<file>.+\.json)#(?P<image_id>.+)", re.IGNORECASE)


class MaskCells:
    """The masks of one table, whose relative paths start from `folder`."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._coco_files: dict[str, dict[str, CocoImage]] = {}

    def mask(self, cell: str) -> MaskSource:
        """Return the mask for a cell: a JSON list of layers, "coco.json#ID", a LabelMe file, or an image file."""
        layered = self._layered_mask(cell)
        if layered is not None:
            return layered
        coco = COCO_CELL.fullmatch(cell)
        if coco:
            return self._coco_image(self._path(coco["file"]), coco["image_id"])
        if cell.lower().endswith(".json"):
            return LabelMeMask(self._path(cell))
        return self._mask_file(cell)

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, spelt(name))

    def _mask_file(self, name: str) -> MaskFile:
        source = Files(self.folder, Listed([(spelt(name), 0)]))
        names_file = os.path.join(self.folder, os.path.dirname(spelt(name)), NAMES_FILE)
        if os.path.isfile(names_file):
            return MaskFile(source, 0, read_names(names_file))
        return MaskFile(source, 0)

    def _layered_mask(self, cell: str) -> LayeredMask | None:
        """Parse a list of files, or an object with the files of each class. Any other cell gives None."""
        if not cell.startswith(('["', '{"')):
            return None
        try:
            parsed = json.loads(cell)
            files_of = parsed if isinstance(parsed, dict) else {"": parsed}
            layers = [Layer(name, self._mask_file(file)) for name, files in files_of.items() for file in files]
        except (ValueError, TypeError, AttributeError):
            return None
        return LayeredMask(layers)

    def _coco_image(self, file: str, image_id: str) -> CocoImage:
        if file not in self._coco_files:
            self._coco_files[file] = coco_images(file, read_json(file))
        images = self._coco_files[file]
        if image_id not in images:
            raise InputError(f"{file} has no image with the id {image_id}")
        return images[image_id]
