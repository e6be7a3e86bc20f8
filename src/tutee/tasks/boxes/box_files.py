"""Writing a detector's answers: as a table with a row for each box, or as COCO results."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tutee.data.boxes.boxes import as_stored
from tutee.data.boxes.reading import BoxReader, was_not_turned
from tutee.data.masks.shapes import read_json
from tutee.data.sources.source import Source
from tutee.data.tables.headings import PREDICTION
from tutee.data.words import folded
from tutee.system.errors import InputError, some
from tutee.system.outputs import OutputFile
from tutee.tasks.answer_files import AnswerTable, NumberedRows, Row

SIDES = ("left", "top", "right", "bottom")


class BoxTable(AnswerTable):
    """Takes rows of "boxes", which reach the threshold, and of "ranked", which are all that a score needs."""

    def __init__(self) -> None:
        super().__init__({PREDICTION: str, "confidence": float} | dict.fromkeys(SIDES, float))

    def output(self, out: Path, model: str, overwrite: bool) -> OutputFile:
        if out.suffix.lower() == ".json":
            return OutputFile(out, "predict", overwrite)
        if out.suffix.lower() not in (".csv", ".parquet"):
            raise InputError(
                f"this model writes boxes, so --out must end in .csv, .parquet or .json, and {out} does not"
            )
        return super().output(out, model, overwrite)

    def lines(self, row: Row) -> Iterable[Iterable[Any]]:
        return [box.values() for box in row["boxes"]]

    def write(self, draft: Path, out: Path, images: Source, rows: NumberedRows, names: Sequence[str]) -> None:
        if out.suffix.lower() != ".json":
            super().write(draft, out, images, rows, names)
            return
        reader = BoxReader(images)
        image_ids, category_ids = _coco_ids(reader, names)
        with draft.open("w", encoding="ascii") as file:
            file.write("[")
            separator = ""
            for number, row in rows:
                for box, (left, top, right, bottom) in zip(row["ranked"], _corners(reader, number, row), strict=True):
                    result = {
                        "image_id": image_ids[number],
                        "category_id": category_ids[box[PREDICTION]],
                        "bbox": [left, top, right - left, bottom - top],
                        "score": box["confidence"],
                        "file_name": images.path(number),
                        "category_name": box[PREDICTION],
                    }
                    file.write(f"{separator}\n{json.dumps(result)}")
                    separator = ","
            file.write("\n]\n")


def _corners(reader: BoxReader, number: int, row: Row) -> list[list[float]]:
    """Return the ranked boxes on the picture as its COCO file has it, which may be from before the EXIF turn."""
    corners = np.array([[box[side] for side in SIDES] for box in row["ranked"]]).reshape(-1, 4)
    if reader.coco_image(number) and was_not_turned(reader.annotation(number).size, row["size"], row["orientation"]):
        corners = as_stored(corners, row["size"], row["orientation"])
    return corners.tolist()


def _coco_ids(reader: BoxReader, classes: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Return the IDs in the images' own COCO file. Without one, both the images and the classes count from 1."""
    images = reader.source
    known = [reader.coco_image(number) for number in range(len(images))]
    files = sorted({image.file for image in known if image})
    if not files:
        return list(range(1, len(images) + 1)), {name: place for place, name in enumerate(classes, 1)}
    if len(files) > 1 or not all(known):
        raise InputError(
            f"COCO results name images by the IDs of one file, and not all of these are in one ({some(files, 2)}); "
            "predict one part at a time, or write a .csv file"
        )
    content = read_json(files[0])
    image_ids = {str(image["id"]): image["id"] for image in content["images"]}
    used = {annotation["category_id"] for annotation in content["annotations"]}
    # Roboflow's parent category may have the name of a real one.
    categories = sorted(content["categories"], key=lambda category: category["id"] in used)
    by_name = {folded(str(category["name"])): category["id"] for category in categories}
    category_ids = {name: by_name.get(folded(name), -place) for place, name in enumerate(classes, 1)}
    return [image_ids[image.image_id] for image in known if image], category_ids
