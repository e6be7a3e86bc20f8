"""From a table's cell to the mask that it names. This undoes each mask's own `cell`."""

import contextlib
import json
import os
import re

from tutee.data.masks.files import NAMES_FILE, Layer, LayeredMask, MaskFile, read_names
from tutee.data.masks.shapes import CocoImage, LabelMeMask, coco_images, read_json
from tutee.data.sources.folder import Files, spelt
from tutee.data.sources.index import Listed
from tutee.data.sources.source import MaskSource
from tutee.system.errors import InputError


class MaskCells:
    """Relative paths start from `folder`."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._coco: dict[str, dict[str, CocoImage]] = {}

    def _file(self, name: str) -> MaskFile:
        names = os.path.join(self.folder, os.path.dirname(spelt(name)), NAMES_FILE)
        source = Files(self.folder, Listed([(spelt(name), 0)]))
        return MaskFile(source, 0, read_names(names) if os.path.isfile(names) else ())

    def _in_coco(self, name: str, identity: str) -> CocoImage:
        file = os.path.join(self.folder, spelt(name))
        if file not in self._coco:
            self._coco[file] = coco_images(file, read_json(file))
        if identity not in self._coco[file]:
            raise InputError(f"{file} has no image with the id {identity}")
        return self._coco[file][identity]

    def mask(self, cell: str) -> MaskSource:
        if cell.startswith(('["', '{"')):
            with contextlib.suppress(ValueError, TypeError, AttributeError):
                stored = json.loads(cell)
                by_class = stored if isinstance(stored, dict) else {"": stored}
                return LayeredMask([Layer(name, self._file(x)) for name, files in by_class.items() for x in files])
        if found := re.fullmatch(r"(.+\.json)#(.+)", cell, re.IGNORECASE):
            return self._in_coco(found[1], found[2])
        if cell.lower().endswith(".json"):
            return LabelMeMask(os.path.join(self.folder, spelt(cell)))
        return self._file(cell)
