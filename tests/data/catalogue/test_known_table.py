"""One known table, written in many layouts and spellings, comes back as that table or is refused."""

import csv
import json
import os
import random
import shutil
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import openpyxl
import pytest
from PIL import Image

import tutee
from tests.data.catalogue.support import opened

ROUNDS = int(os.environ.get("TUTEE_TEST_ROUNDS", 120))
STEMS = ("img_{n}", "{n}", "{n:04}", "scan {n} é", "tile_{signed}_0", "case{half}_seg{odd}", "a.{n}.b", "{half}_{odd}")
CLASSES = (("ant", "bee", "fly"), ("NA", "EU", "AS"), ("hot dog", "dog", "=sum"), ("0", "1", "2"), ("猫", "é", "a,b"))


class Known(NamedTuple):
    """A row. Its number is in its pixels, so that no name is trusted."""

    number: int
    stem: str
    part: str
    label: str


def known_rows(draw):
    form, classes, start = draw.choice(STEMS), draw.choice(CLASSES), draw.choice([0, 1])
    labels = [*draw.sample(classes * 3, 9), *draw.sample(classes, 3)]
    stems = (form.format(n=n + start, signed=(n // 2 + 1) * (-1) ** n, half=n // 2, odd=n % 2) for n in range(12))
    return [Known(n, stem, "train" if n < 9 else "val", labels[n]) for n, stem in enumerate(stems)]


def put(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file)
    return file


def put_picture(file, row):
    pixels = np.random.default_rng(row.number).integers(0, 256, (16, 16, 3), np.uint8)
    pixels[0, 0] = row.number
    return put(file, pixels)


def region(row):
    mask = np.zeros((16, 16), bool)
    mask[row.number : row.number + 3, 2:9] = True
    return mask


def part_names(draw):
    return dict(
        zip(
            ("train", "val"),
            draw.choice([("train", "val"), ("Training", "Validation"), ("train", "test")]),
            strict=True,
        )
    )


def class_folders(draw, root, rows):
    parts, deeper = part_names(draw), draw.choice([None, rows[0].label])
    form = draw.choice(["{part}/{label}/{stem}", "set/{part}/images/{label}/{stem}", "{label}/{part}/{stem}"])
    for row in rows:
        label = f"group/{row.label}" if row.label == deeper and form.startswith("{part}") else row.label
        put_picture(root / (form.format(part=parts[row.part], label=label, stem=row.stem) + ".png"), row)
    return root, {}


def write_records(draw, stem, records):
    kind, heads = draw.choice([".csv", ".csv", ".tsv", ".json", ".jsonl", ".xlsx"]), list(records[0])
    file, lines = stem.with_suffix(kind), [heads, *(list(record.values()) for record in records)]
    if kind == ".xlsx":
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append(line)
            for cell in book.active[book.active.max_row]:
                cell.data_type = "s" if isinstance(cell.value, str) else cell.data_type
        book.save(file)
    elif kind in (".json", ".jsonl"):
        file.write_text(json.dumps(records) if kind == ".json" else "\n".join(map(json.dumps, records)))
    else:
        with file.open("w", newline="", encoding=draw.choice(["utf-8", "utf-8-sig", "utf-16"])) as text:
            delimiter, quoting = "\t" if kind == ".tsv" else draw.choice(",;"), draw.choice([0, csv.QUOTE_NONNUMERIC])
            csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(lines)
    return file


def label_table(draw, root, rows):
    in_folders, one_hot, numbered = (draw.random() < chance for chance in (0.5, 0.25, 0.5))
    spell = draw.choice(
        [
            lambda file: file.name,
            lambda file: file.stem,
            lambda file: str(file),
            lambda file: "C:\\work\\" + str(file.relative_to(root)).replace("/", "\\"),
            lambda file: f"/data/upload/1/{draw.getrandbits(32):08x}-{file.name.replace(' ', '_')}",
            lambda file: f"/data/local-files/?d={quote(str(file.relative_to(root)))}",
        ]
    )
    image, label = draw.choice(["image", "File Name", "path"]), draw.choice(["label", "Class", "category"])
    records = []
    for place, row in enumerate(draw.sample(rows, len(rows))):
        file = put_picture(root / (row.part if in_folders else "all") / f"{row.stem}.png", row)
        flags = {name: int(name == row.label) for name in sorted({row.label for row in rows})}
        record = (
            ({"id": place + 1} if numbered else {}) | {image: spell(file)} | (flags if one_hot else {label: row.label})
        )
        records.append(record | ({} if in_folders else {"split": row.part}))
    return root, {"labels": write_records(draw, root.with_name("labels"), records)}


def mask_files(draw, root, rows):
    parts = part_names(draw)
    picture, mask = draw.choice(
        [
            ("{part}/images/{stem}", "{part}/masks/{stem}"),
            ("images/{part}/{stem}", "annotations/{part}/{stem}"),
            ("{part}/{stem}", "{part}_labels/{stem}_L"),
            ("{part}/{stem}", "{part}/{stem}_mask"),
            ("{part}/images/{stem}", "{part}/gt/mask_{stem}"),
            ("{part}/{stem}/image", "{part}/{stem}/mask"),
            ("{part}/images/{reused}", "{part}/masks/{reused}"),
        ]
    )
    for row in rows:
        names = {"part": parts[row.part], "stem": row.stem, "reused": rows[row.number % 9].stem}
        put_picture(root / (picture.format(**names) + ".png"), row)
        put(root / (mask.format(**names) + ".png"), region(row) * np.uint8(255))
    return root, {}


def corners(row, inclusive):
    bottom, right = row.number + 3 - inclusive, 9 - inclusive
    return [[2, row.number], [right, row.number], [right, bottom], [2, bottom]]


def labelme(draw, root, rows):
    for row in rows:
        file = put_picture(root / row.part / f"{row.stem}.png", row)
        stored = {"shapes": [{"label": "x", "points": corners(row, 1)}], "imageHeight": 16, "imageWidth": 16}
        file.with_suffix(".json").write_text(json.dumps(stored | {"imagePath": draw.choice([file.name, "old.png"])}))
    return root, {}


def coco(draw, root, rows):
    flat = draw.random() < 0.5
    for part in ("train", "val"):
        own = dict(enumerate(draw.sample([row for row in rows if row.part == part], 9 if part == "train" else 3)))
        names = {n: f"images/{row.stem}" if flat else f"{part}/{n}" for n, row in own.items()}
        files = {n: put_picture(root / f"{names[n]}.png", row) for n, row in own.items()}
        stored = {
            "images": [{"id": n, "file_name": file.name, "height": 16, "width": 16} for n, file in files.items()],
            "categories": [{"id": 1, "name": "x"}],
            "annotations": [
                {"image_id": n, "category_id": 1, "segmentation": [np.ravel(corners(row, 0)).tolist()]}
                for n, row in own.items()
            ],
        }
        (root / f"instances_{part}.json").write_text(json.dumps(stored))
    return root, {}


def voc(draw, root, rows):
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    for row in rows:
        put_picture(root / f"JPEGImages/{row.stem}.png", row)
        put(root / f"SegmentationClass/{row.stem}.png", region(row).astype(np.uint8))
        put(root / f"SegmentationObject/{row.stem}.png", ~region(row) * np.uint8(2))
        with (root / f"ImageSets/Segmentation/{row.part}.txt").open("a", encoding="utf-8") as listed:
            listed.write(row.stem + "\n")
    return root, {}


def zipped(draw, root, rows):
    return shutil.make_archive(root, "zip", class_folders(draw, root, rows)[0]), {}


def table_of(data, options):
    """By the number in each picture's pixels: its part, its label and its mask."""
    split = opened(data, **options)
    found = []
    for part, source in (("train", split.train), ("val", split.val)):
        for n in range(len(source or ())):
            mask = (source.read_mask(n).values != 0).tolist() if source.mask(n) else None
            found.append((int(source.read(n).pixels[0, 0, 0]), part, source.index.label(n), mask))
    return sorted(found)


@pytest.mark.parametrize("layout", [class_folders, zipped, label_table, mask_files, labelme, coco, voc])
def test_the_table_comes_back_or_is_refused(tmp_path, layout):
    rounds = ROUNDS if layout is label_table else ROUNDS // 3 if layout is mask_files else ROUNDS // 10
    labelled, refused = layout in (class_folders, zipped, label_table), 0
    for seed in range(rounds):
        rows = known_rows(draw := random.Random(seed))
        data, options = layout(draw, tmp_path / str(seed) / "data", rows)
        expected = [(r.number, r.part, *((r.label, None) if labelled else (None, region(r).tolist()))) for r in rows]
        try:
            found = table_of(data, options)
        except tutee.InputError:
            refused += 1
            continue
        assert found == expected, seed
        if seed % 4 == 0:
            tutee.check(data, table=(file := tmp_path / str(seed) / "written.csv"), workers=0, quiet=True, **options)
            assert table_of(file, {}) == expected, seed
    assert refused <= rounds // 10
