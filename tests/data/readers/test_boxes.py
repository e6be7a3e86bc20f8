"""The layouts of detectors: VOC and YOLO."""

import numpy as np
import pytest

import tutee
from tests.data.catalogue.support import opened, stated, write_pictures
from tests.support import teacher_folder


def test_voc_takes_its_parts_from_its_lists(tmp_path):
    write_pictures(tmp_path, "JPEGImages/#.jpg JPEGImages/t.jpg")
    (lists := tmp_path / "ImageSets/Main").mkdir(parents=True)
    for name, text in {"train": "0\n1\n", "val": "2\r\n", "trainval": "0\n1\n2\n", "test": "t\n"}.items():
        (lists / f"{name}.txt").write_text(text)
    split = opened(tmp_path)
    assert split.catalogue.reader == "voc"
    assert stated(split, "split") == {"0.jpg": "train", "1.jpg": "train", "2.jpg": "val", "t.jpg": "test"}


def test_yolo_has_parts_and_boxes_and_its_cache_is_no_image(tmp_path):
    write_pictures(tmp_path, "images/one/a#.jpg images/two/b.jpg")
    for name in ("one/a0", "two/b"):
        (file := tmp_path / f"labels/{name}.txt").parent.mkdir(parents=True)
        file.write_text("0 0.5 0.5 0.1 0.1\n")
    with (tmp_path / "labels/one.cache").open("wb") as cache:
        np.save(cache, np.array({"version": 1}))
    (tmp_path / "data.yaml").write_text("train: images/one\nval: images/two\n")
    found = tutee.check(tmp_path, workers=0)
    assert (found["layout"], found["images"], found["boxes"], found["classes"]) == ("yolo", 3, 3, {})
    assert (found["val"]["images"], found["unreadable"]) == (1, {})
    assert [(entry["reason"], entry["count"]) for entry in found["left_out"]] == [("as .cache files", 1)]
    with pytest.raises(tutee.InputError, match="boxes"):
        tutee.fit(teacher_folder("vit"), tmp_path, tmp_path / "run", task="classification")
