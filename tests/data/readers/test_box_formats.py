"""Every way of writing boxes gives the same ones."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps

import tutee
from tests.pictures import write_rows
from tests.tasks.support import write_coco, write_scenes
from tutee.config.settings import Reading
from tutee.data.boxes.boxes import upright
from tutee.data.boxes.reading import BoxReader
from tutee.data.catalogue.split import open_images


def voc_text(boxes, size=(48, 64)):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax>"
        f"<ymax>{bottom}</ymax></bndbox></object>"
        for name, left, top, right, bottom in boxes
    )
    return f"<annotation><size><width>{size[1]}</width><height>{size[0]}</height></size>{objects}</annotation>"


def yolo_text(boxes):
    return "".join(
        f"{int(name == 'blue')} {(left + right) / 128} {(top + bottom) / 96} "
        f"{(right - left) / 64} {(bottom - top) / 48}\r\n"
        for name, left, top, right, bottom in boxes
    )


def write_each(folder, truth, suffix, text):
    folder.mkdir(exist_ok=True)
    for name, boxes in truth.items():
        (folder / name).with_suffix(suffix).write_text(text(boxes))


def as_table(file, truth, headings, cells):
    rows = [[name, box[0], *cells(*box[1:])] for name, boxes in truth.items() for box in boxes]
    rows += [[name, "", "", "", "", ""] for name, boxes in truth.items() if not boxes]
    return write_rows(file, [dict(zip(["filename", "class", *headings.split()], row, strict=True)) for row in rows])


def boxes_in(data, **settings):
    source = open_images(Reading.of({"train": [str(data)], **settings})).source
    reader = BoxReader(source)
    found = {}
    for number in range(len(source)):
        picture = source.read(number)
        names, corners, _ = reader.read(number, picture.size, picture.orientation).boxes
        found[source.path(number).rpartition("/")[2]] = [
            [name, *box] for name, box in zip(names, corners.round(3), strict=True)
        ]
    return found


@pytest.mark.parametrize("layout", ["voc", "voc beside", "yolo", "darknet", "coco", "roboflow", "table", "shares"])
def test_each_layout_gives_the_true_boxes_and_so_does_its_catalogue(tmp_path, layout):
    data = root = tmp_path / "data"
    images = root / ("JPEGImages" if layout == "voc" else "images")
    truth = write_scenes(images, 10)
    assert [] in truth.values()
    if layout.startswith("voc"):
        write_each(root / "Annotations" if layout == "voc" else images, truth, ".xml", voc_text)
    elif layout == "yolo":
        write_each(root / "labels", {name: boxes for name, boxes in truth.items() if boxes}, ".txt", yolo_text)
        (root / "data.yaml").write_text("names:\n  1: blue\n  0: red\n")
    elif layout == "darknet":
        write_each(images, truth, ".txt", yolo_text)
        (images / "classes.txt").write_text("red\nblue\n")
    elif layout == "coco":
        write_coco(images, truth)
    elif layout == "roboflow":
        as_table(images / "_annotations.csv", truth, "xmin ymin xmax ymax", lambda *corners: corners)
    elif layout == "table":
        data = as_table(
            images / "t.csv", truth, "Left Top Width Height", lambda x, y, r, b: (f"{x},0", y, r - x, b - y)
        )
    else:
        data = as_table(images / "t.csv", truth, "x1 y1 x2 y2", lambda *corners: np.divide(corners, [64, 48] * 2))
    assert boxes_in(data) == truth
    tutee.check(data, table=tmp_path / "catalogue.csv", workers=0, quiet=True)
    assert boxes_in(tmp_path / "catalogue.csv") == truth


def test_a_corner_that_may_be_a_centre_is_refused(tmp_path):
    table = as_table(tmp_path / "t.csv", write_scenes(tmp_path, 10), "x y w h", lambda *corners: corners)
    with pytest.raises(tutee.InputError, match="corner or its centre"):
        boxes_in(table)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_turn_as_pillow_turns_the_pixels(orientation):
    stored = Image.new("L", (64, 48))
    stored.paste(255, (5, 10, 20, 18))
    stored.getexif()[0x0112] = orientation
    turned = ImageOps.exif_transpose(stored)
    assert tuple(upright(np.array([[5, 10, 20, 18]]), turned.size[::-1], orientation)[0]) == turned.getbbox()


def test_the_stated_size_says_whether_the_boxes_are_turned_already(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 48)).save(tmp_path / "a.jpg", exif=exif)
    for box, size in ((["x", 5, 10, 20, 18], (48, 64)), (["x", 30, 5, 38, 20], (64, 48))):
        (tmp_path / "a.xml").write_text(voc_text([box], size))
        assert boxes_in(tmp_path) == {"a.jpg": [["x", 30, 5, 38, 20]]}
    (tmp_path / "a.xml").write_text(voc_text([box], (640, 480)))
    with pytest.raises(tutee.InputError, match="640x480"):
        boxes_in(tmp_path)


def test_check_draws_the_boxes_and_reports_the_faulty_ones(tmp_path):
    truth = write_scenes(tmp_path / "data", 4)
    sound = ["red", 1, 1, 9, 9]
    truth["0_0.png"] = [sound, sound, ["red", 5, 5, 5, 9], ["red", 70, 1, 80, 9], ["blue", 60, 1, 70, 9]]
    write_each(tmp_path / "data", truth, ".xml", voc_text)
    (tmp_path / "data/0_1.xml").write_text("<annotation><object>")
    found = tutee.check(tmp_path / "data", report=tmp_path / "c.html", workers=0, quiet=True)
    first, second = found["box_faults"].values()
    endings = ["is doubled", "is empty", "lies outside the picture", "reaches outside the picture"]
    assert [fault.partition(") ")[2] for fault in first] == endings
    assert "cannot read" in json.dumps(second)
    assert "Faulty boxes" in (tmp_path / "c.html").read_text()


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("width,height,class,left,top,box_width,box_height", "64,48,red,16,12,16,12"),
        ("cell_type,xmin,ymin,xmax,ymax", "red,16,12,32,24"),
        ("class,xmin,ymin,xmax,ymax", "red,25%,25%,50%,50%"),
        ("class,xmin,ymin,xmax,ymax,width,height", "red,16,12,32,24,16,12"),
    ],
)
def test_tables_with_other_headings_and_units(header, cells, tmp_path):
    write_scenes(tmp_path, 2)
    nothing = ",".join(["NaN"] * len(header.split(",")))
    (tmp_path / "t.csv").write_text(f"filename,{header}\n0_0.png,{cells}\n0_1.png,{nothing}\n")
    assert boxes_in(tmp_path / "t.csv") == {"0_0.png": [["red", 16, 12, 32, 24]], "0_1.png": []}


@pytest.mark.parametrize(
    ("header", "reason"),
    [("width,height,class", "boxes of a picture of 96x128"), ("a,b,shape", "may hold the boxes' classes")],
)
def test_a_table_that_contradicts_its_pictures_or_hides_its_classes_is_refused(header, reason, tmp_path):
    write_scenes(tmp_path, 2)
    rows = [f"filename,{header},xmin,ymin,xmax,ymax", "0_0.png,128,96,red,1,1,9,9", "0_1.png,128,96,blue,1,1,9,9"]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    with pytest.raises(tutee.InputError, match=reason):
        boxes_in(tmp_path / "t.csv")


def test_key_points_are_no_outline_and_any_yaml_file_is_no_description(tmp_path):
    write_scenes(tmp_path / "images", 5)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/0_0.txt").write_text("0 .5 .5 .25 .25 .45 .45 2 .55 .55 2")
    (tmp_path / "environment.yml").write_text("name: mine")
    source = open_images(Reading.of({"train": [str(tmp_path)]})).source
    assert (source.index.column("boxes").codes >= 0).sum() == 1
    with pytest.raises(tutee.InputError, match="kpt_shape"):
        BoxReader(source).read(0, (48, 64), 1)
    (tmp_path / "data.yaml").write_text("names: [red]\nkpt_shape: [2, 3]")
    assert boxes_in(tmp_path)["0_0.png"] == [["red", 24, 18, 40, 30]]
