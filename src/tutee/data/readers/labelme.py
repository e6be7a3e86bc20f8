"""LabelMe: a JSON file of shapes for each picture."""

import os

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.matching import Matcher
from tutee.data.masks.shapes import LabelMeMask, read_json
from tutee.data.readers.reading import Reading
from tutee.data.words import stem
from tutee.system.errors import InputError

_LOOK_AT = 8


def _is_labelme(stored: object) -> bool:
    return isinstance(stored, dict) and isinstance(stored.get("shapes"), list)


def read(catalogue: Catalogue, masks: Reading) -> Reading | None:
    """A file belongs to the picture of its own name beside it, and otherwise to the one that it names."""
    files = [path for path in catalogue.source.documents if path.lower().endswith(".json")]
    small = sorted(files[:: 1 + len(files) // _LOOK_AT], key=os.path.getsize)
    if not any(_is_labelme(read_json(file)) for file in small if os.path.getsize(file) < 2**26):
        return None
    pictures = catalogue.pictures & ~catalogue.marked(masks.mask_files)
    beside = {stem(catalogue.source.path(number)): number for number in np.flatnonzero(pictures).tolist()}
    matcher, reading, has_regions = Matcher(catalogue, pictures), Reading(), False
    for file in files:
        if not _is_labelme(stored := read_json(file)):
            continue
        name = os.path.splitext(file)[0]
        number = beside.get(name, -1)
        try:
            for cell in filter(None, (os.path.basename(name), stored.get("imagePath"))):
                number = number if number >= 0 else int(matcher.rows([str(cell)], file)[0])
        except InputError as error:
            reading.refusal = str(error)
        if number in reading.masks:
            reading.refusal = (
                f"{reading.masks[number].cell} and {file} both belong to {catalogue.source.path(number)}; remove one"
            )
        if number >= 0:
            reading.masks[number] = LabelMeMask(file)
            reading.documents.add(file)
            has_regions |= any(isinstance(x, dict) and x.get("shape_type") != "rectangle" for x in stored["shapes"])
    if not has_regions:  # Rectangles alone are a detector's boxes.
        masks.boxes, masks.documents = {number: mask.cell for number, mask in reading.masks.items()}, reading.documents
        return masks if masks.boxes else None
    return reading
