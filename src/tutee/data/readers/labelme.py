"""LabelMe: a JSON file of shapes for each picture."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import numbers_of
from tutee.data.catalogue.matching import Matcher
from tutee.data.masks.shapes import LabelMeMask, read_json
from tutee.data.readers.result import ReaderResult
from tutee.data.sources.source import MaskSource
from tutee.data.words import stem
from tutee.system.errors import InputError

_SAMPLE_FILES = 8
_MAX_SAMPLE_BYTES = 2**26


def _is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("shapes"), list)


def _sample_has_labelme(files: Sequence[str]) -> bool:
    """Look at a few of the files, the smallest first, since those of other layouts can be huge."""
    sample = sorted(files[:: 1 + len(files) // _SAMPLE_FILES], key=os.path.getsize)
    return any(_is_labelme(read_json(file)) for file in sample if os.path.getsize(file) < _MAX_SAMPLE_BYTES)


def _has_outlines(content: dict[str, Any]) -> bool:
    return any(isinstance(shape, dict) and shape.get("shape_type") != "rectangle" for shape in content["shapes"])


class _PictureFinder:
    """Finds the picture that a LabelMe file belongs to."""

    def __init__(self, catalogue: Catalogue, found: ReaderResult) -> None:
        pictures = catalogue.pictures & ~catalogue.among(found.mask_files)
        self._by_path = {stem(catalogue.source.path(number)): number for number in numbers_of(pictures)}
        self._matcher = Matcher(catalogue, pictures)

    def picture_of(self, file: str, content: dict[str, Any]) -> int | None:
        """Return the picture of the same name beside the file, or else anywhere, or else the one that it names."""
        path = os.path.splitext(file)[0]
        if path in self._by_path:
            return self._by_path[path]
        for name in filter(None, (os.path.basename(path), content.get("imagePath"))):
            number = int(self._matcher.match_rows([str(name)], file)[0])
            if number >= 0:
                return number
        return None


def read(catalogue: Catalogue, found: ReaderResult) -> ReaderResult | None:
    """Read LabelMe's shapes as masks. If all of them are rectangles, they are a detector's boxes."""
    files = [path for path in catalogue.source.documents if path.lower().endswith(".json")]
    if not _sample_has_labelme(files):
        return None

    finder = _PictureFinder(catalogue, found)
    masks: dict[int, MaskSource] = {}
    documents = set()
    refusal = None
    has_outlines = False
    for file in files:
        content = read_json(file)
        if not _is_labelme(content):
            continue
        try:
            picture = finder.picture_of(file, content)
        except InputError as error:
            refusal = str(error)
            continue
        if picture is None:
            continue
        if picture in masks:
            refusal = f"{masks[picture].cell} and {file} both belong to {catalogue.source.path(picture)}; remove one"
        masks[picture] = LabelMeMask(file)
        documents.add(file)
        has_outlines |= _has_outlines(content)

    if not masks:
        return None
    if has_outlines:
        return ReaderResult(masks=masks, documents=documents, refusal=refusal)
    return replace(found, boxes={picture: mask.cell for picture, mask in masks.items()}, documents=documents)
