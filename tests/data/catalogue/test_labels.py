"""Labels as people have them."""

import json
import os
from collections import Counter

import numpy as np
import openpyxl
import pytest

import tutee
from tests.pictures import picture, save
from tests.support import FIXTURES, teacher_folder
from tutee.config.settings import Reading
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.split import open_split
from tutee.request import Request

CASES = FIXTURES / "failing"


def write(root, names):
    random = np.random.default_rng(0)
    for name in names.split() if isinstance(names, str) else names:
        for number in range(3 if "#" in name else 1):
            save(root / name.replace("#", str(number)), picture(random, 16, grain=30))
    return root


def opened(data, **options):
    return open_split(Reading.of(Request.of(data, **options).given["data"]), workers=0)


def stated(split, column="label"):
    return {os.path.basename(entry.path): getattr(entry, column) for entry in split.entries()}


def with_cells(tmp_path, cells, heading="label", **options):
    names = [f"{number}.png" for number in range(len(cells))]
    rows = "".join(f"{name}\t{cell}\n" for name, cell in zip(names, cells, strict=True))
    (tmp_path / "l.tsv").write_text(f"image\t{heading}\n{rows}", encoding="utf-8")
    split = opened(write(tmp_path / "data", names), labels=tmp_path / "l.tsv", **options)
    return split, {
        c: [found[n] for n in names] for c in ("label", "tags", "number") if any((found := stated(split, c)).values())
    }


def case(name):
    return opened(CASES / name / "data", labels=CASES / name / "labels.csv")


def test_an_annotation_tools_export_labels_the_pictures_that_its_paths_end_in():
    assert stated(case("t_upload_prefix")) == {f"img_{n}.jpg": ("fly", "ant", "bee")[n % 3] for n in range(1, 13)}


def test_a_column_for_each_class():
    assert stated(case("t_one_hot")) == {f"p{n}.jpg": ("ant", "bee", "fly")[n % 3] for n in range(12)}


def test_labels_that_differ_only_in_case():
    split = case("t_label_case")
    assert Counter(label.lower() for label in stated(split).values()) == {"ant": 4, "bee": 4, "fly": 4}
    assert len(split.train.classes) == 3
    assert "differ only in case" in " ".join(split.notices)


def test_several_labels_are_read_and_not_fitted(tmp_path):
    assert set(stated(case("t_several_labels"), "tags").values()) == {"rust", "spot", "rust;spot"}
    folder = CASES / "t_several_labels"
    with pytest.raises(tutee.InputError, match="several labels"):
        tutee.fit(teacher_folder("vit"), folder / "data", tmp_path / "run", labels=folder / "labels.csv", val=0.25)


@pytest.mark.parametrize(
    ("heading", "cells", "expected"),
    [
        ("label", ["hot dog", "dog", "hot dog"], {"label": ["hot dog", "dog", "hot dog"]}),
        ("label", ["apple scab", "apple rot", "pear scab"], {"label": ["apple scab", "apple rot", "pear scab"]}),
        ("label", ["tench, Tinca tinca", "owl"], {"label": ["tench, Tinca tinca", "owl"]}),
        ("labels", ["bald eagle", "bald ibis", "owl"], {"label": ["bald eagle", "bald ibis", "owl"]}),
        ("sku", [str(1001 + n % 8) for n in range(24)], {"label": [str(1001 + n % 8) for n in range(24)]}),
        ("label", ["b|a", "a", "c"], {"tags": ["a;b", "a", "c"]}),
        ("label", ["a, b", "b", "a"], {"tags": ["a;b", "b", "a"]}),
        ("label", ["0 2", "2", "0"], {"tags": ["0;2", "2", "0"]}),
        ("label", ["['b', 'a']", "['a']", "[]"], {"tags": ["a;b", "a", None]}),
        ("label", ["['b']", "['a']"], {"label": ["b", "a"]}),
        ("choice", ['{"choices": ["b", "a"]}', "a"], {"tags": ["a;b", "a"]}),
        ("tags", ["haze primary", "clear water"], {"tags": ["haze;primary", "clear;water"]}),
        ("label", ["0.5", "1.25", "3"], {"number": ["0.5", "1.25", "3"]}),
        ("target", ["0,5", "1,25"], {"number": ["0,5", "1,25"]}),
        ("age", ["31", "45", "31", "60"], {"number": ["31", "45", "31", "60"]}),
        ("label", ["31", "45", "31", "60"], {"label": ["31", "45", "31", "60"]}),
        ("label", ["EU", "NA", "AS"], {"label": ["EU", "NA", "AS"]}),
        ("label", ['"cat"', "NA", '"dog"'], {"label": ["cat", None, "dog"]}),
        ("label", ["class\uff11", "class1", "class2"], {"label": ["class1", "class1", "class2"]}),
        ("label", ["AA", "Aa", "aa"], {"label": ["AA", "Aa", "aa"]}),
        *(("label", [f'"{name}"', '"x"'], {"label": [name, "x"]}) for name in ("NA", "null", "nan", "N/A", "None")),
    ],
)
def test_a_column_is_read_as_what_it_is(tmp_path, heading, cells, expected):
    assert with_cells(tmp_path, cells, heading)[1] == expected


def test_the_user_may_say_that_numbers_are_classes(tmp_path):
    assert with_cells(tmp_path, ["0.5", "1.5"], settings={"data.label_type": "class"})[1] == {"label": ["0.5", "1.5"]}


def test_flags_with_two_ones_are_tags_and_other_columns_are_counted(tmp_path):
    (tmp_path / "l.csv").write_text("file,b,a,note\n0.png,1,1,x\n1.png,0,1,y\n2.png,0,0,z\n")
    split = opened(write(tmp_path / "data", "#.png"), labels=tmp_path / "l.csv")
    assert stated(split, "tags") == {"0.png": "a;b", "1.png": "a", "2.png": None}
    assert "Not used: 'note'" in " ".join(split.notices)


def task(image, name):
    return {"id": 2, "data": {"image": image}, "annotations": [{"result": [{"value": {"choices": [name]}}]}]}


@pytest.mark.parametrize(
    "stored",
    [
        [{"file": "a b.png", "label": "x"}, {"label": "y", "file": "é.png"}],
        {"labels": [["a b.png", "x"], ["é.png", "y"]]},
        {"a b.png": "x", "é.png": "y"},
        [task("/data/upload/1/0a1b2c3d-a_b.png", "x"), task("/data/local-files/?d=data/%C3%A9.png", "y")],
        [task("https://example.org/a%20b.png?signed=1", "x"), task("s3://bucket/é.png", "y")],
    ],
)
def test_json(tmp_path, stored):
    (tmp_path / "l.json").write_text(json.dumps(stored))
    split = opened(write(tmp_path / "data", ["a b.png", "é.png"]), labels=tmp_path / "l.json")
    assert stated(split) == {"a b.png": "x", "é.png": "y"}


def test_a_spreadsheet_with_numbers_and_a_second_table(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Study"], [], ["ID", "class"], [7, 1], [8, 2]):
        book.active.append(row)
    book.save(file := tmp_path / "l.xlsx")
    assert stated(opened(write(tmp_path / "data", "007.png 008.png"), labels=file)) == {"007.png": "1", "008.png": "2"}
    book.create_sheet("test").append(["ID", "class"])
    book.save(file)
    with pytest.raises(tutee.InputError, match="several sheets"):
        opened(tmp_path / "data", labels=file)


@pytest.mark.parametrize(
    ("name", "text", "given"),
    [
        ("classes.csv", "id,name\n1,dog\n0,cat\n", True),
        ("classes.csv", "id,name\n1,dog\n0,cat\n", False),
        ("key.csv", "class_id;class_name\n0;cat\n1;dog\n", True),
        ("classes.txt", "cat\ndog\n", False),
        ("label_map.json", '{"0": "cat", "1": "dog"}', False),
    ],
)
def test_a_table_of_class_names_names_the_classes_and_no_images(tmp_path, name, text, given):
    (tmp_path / "l.csv").write_text("id,label\n0,1\n1,0\n2,1\n")
    (tmp_path / name).write_text(text)
    split = opened(write(tmp_path / "data", "#.png"), labels=[tmp_path / "l.csv", *[tmp_path / name] * given])
    assert stated(split) == {"0.png": "dog", "1.png": "cat", "2.png": "dog"}


def test_a_name_beside_its_number(tmp_path):
    (tmp_path / "l.csv").write_text("file,label,label_name\n0.png,1,dog\n1.png,0,cat\n2.png,1,dog\n")
    assert opened(write(tmp_path / "data", "#.png"), labels=tmp_path / "l.csv").train.classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("names", "text", "words"),
    [
        ("#.png", "id,image,label\n0,/other/a.jpg,x\n1,/other/b.jpg,y\n", "/other/b.jpg"),
        ("#.png", ",image_id,label\n0,k3,x\n1,k4,y\n", "data.image_column"),
        ("p_#.png", "id,photo,label\n0,P2,x\n1,P0,y\n2,P1,x\n", "data.image_column"),
        ("#.png", "file,defect,seen,flash\n0.png,a,1,1\n1.png,b,1,0\n2.png,a,0,0\n", "data.label_column"),
        ("#.png", "id,label\n1,x\n2,y\n3,x\n", "from 1 to 3, and the images go from 0 to 2"),
        ("a_7.png b_7.png", "id,label\n7,x\n", r"a_7\.png.*b_7\.png"),
        ("a.png", "image,label\n0a1b2c3d-a.png,x\nffffffff-a.png,y\n", "'0a1b2c3d-a.png' and 'ffffffff-a.png'"),
        ("#.png", "path,label,split\n0.png,x,train\n1.png,y,tset\n", "part 'tset'"),
    ],
)
def test_a_doubtful_match_is_refused(tmp_path, names, text, words):
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(tutee.InputError, match=words):
        opened(write(tmp_path / "data", names), labels=tmp_path / "l.csv")


def test_a_row_of_a_missing_folder_does_not_label_its_namesake(tmp_path):
    (tmp_path / "l.csv").write_text("path,label\nowl/0.png,owl\ndog/1.png,dog\ndog/2.png,dog\n")
    split = opened(write(tmp_path / "data", "dog/#.png"), labels=tmp_path / "l.csv")
    assert stated(split) == {"0.png": None, "1.png": "dog", "2.png": "dog"}


@pytest.mark.parametrize("train", ["train/t#.png", "train/x/t#.png"])
@pytest.mark.parametrize("named", [False, True])
def test_a_table_of_the_training_images_leaves_the_held_out_folders_alone(tmp_path, train, named):
    write(tmp_path, f"{train} val/cat/c.png val/dog/d.png")
    (tmp_path / "l.csv").write_text("file,label\nt0.png,cat\nt1.png,dog\n")
    data, val = (tmp_path / "train", tmp_path / "val") if named else (tmp_path, None)
    labels = stated(opened(data, val=val, labels=tmp_path / "l.csv"))
    assert labels == {"t0.png": "cat", "t1.png": "dog", "t2.png": None, "c.png": "cat", "d.png": "dog"}


def test_matching_looks_at_each_file_a_few_times_however_many_share_a_name(tmp_path, monkeypatch):
    first, count = write(tmp_path, "first.png") / "first.png", 400
    for number in range(count):
        (folder := tmp_path / f"data/study{number}/images").mkdir(parents=True)
        os.link(first, folder / "0001.png")
    rows = "".join(f"study{n}/images/0001.png,{'ab'[n % 2]}\n" for n in range(count))
    (tmp_path / "l.csv").write_text("path,label\n" + rows)
    looks, build = [], Catalogue.__init__

    class Counted(np.ndarray):
        def __getitem__(self, key):
            looks.append(key)
            return np.asarray(self)[key]

    def counting(self, *arguments):
        build(self, *arguments)
        self.batch_of = self.batch_of.view(Counted)

    monkeypatch.setattr(Catalogue, "__init__", counting)
    train = opened(tmp_path / "data", labels=tmp_path / "l.csv").train
    assert count < len(looks) < 30 * count
    assert all(train.index.label(n) == "ab"[int(train.index.name(n)[5:].split("/")[0]) % 2] for n in range(count))


@pytest.mark.parametrize(
    ("names", "labels", "classes"),
    [
        ("animals/cat/#.png animals/dog/#.png car/#.png", None, "car cat dog"),
        ("a/cat/#.png a/dog/#.png b/2020/cat/#.png b/2020/dog/#.png", None, "cat dog"),
        ("cat/#.png cat/more/#.png dog/#.png", None, "cat dog"),
        ("cat/day1/#.png cat/day2/#.png dog/day1/#.png", None, "cat dog"),
        ("cat/day1/#.png cat/day2/#.png dog/day1/#.png", "deepest-folders", "day1 day2"),
        ("ant/#.png fly/2023-05/#.png fly/2023-06/#.png", None, "ant fly"),
        ("cat/old/#.png dog/old/#.png owl/#.png", None, ""),
        ("cat/old/#.png dog/old/#.png owl/#.png", "top-folders", "cat dog owl"),
    ],
)
def test_class_folders_at_any_depth(tmp_path, names, labels, classes):
    split = opened(write(tmp_path, names), labels=labels)
    assert " ".join(split.train.classes) == classes
    assert classes or "--labels top-folders" in split.catalogue.no_classes


def test_voc_takes_its_parts_from_its_lists(tmp_path):
    write(tmp_path, "JPEGImages/#.jpg JPEGImages/t.jpg")
    (lists := tmp_path / "ImageSets/Main").mkdir(parents=True)
    for name, text in {"train": "0\n1\n", "val": "2\r\n", "trainval": "0\n1\n2\n", "test": "t\n"}.items():
        (lists / f"{name}.txt").write_text(text)
    split = opened(tmp_path)
    assert split.catalogue.reader == "voc"
    assert stated(split, "split") == {"0.jpg": "train", "1.jpg": "train", "2.jpg": "val", "t.jpg": "test"}


def test_yolo_has_parts_and_boxes_and_its_cache_is_no_image(tmp_path):
    write(tmp_path, "images/one/a#.jpg images/two/b.jpg")
    for name in ("one/a0", "two/b"):
        (file := tmp_path / f"labels/{name}.txt").parent.mkdir(parents=True)
        file.write_text("0 0.5 0.5 0.1 0.1\n")
    with (tmp_path / "labels/one.cache").open("wb") as cache:
        np.save(cache, np.array({"version": 1}))
    (tmp_path / "data.yaml").write_text("train: images/one\nval: images/two\n")
    found = tutee.check(tmp_path, workers=0)
    assert (found["layout"], found["images"], found["boxes"], found["classes"]) == ("yolo", 3, 1, {})
    assert (found["val"]["images"], found["unreadable"]) == (1, {})
    assert [(entry["reason"], entry["count"]) for entry in found["left_out"]] == [("as .cache files", 1)]
    with pytest.raises(tutee.InputError, match="boxes"):
        tutee.fit(teacher_folder("vit"), tmp_path, tmp_path / "run")


@pytest.mark.parametrize("figure", ["overview.png", "assets/overview.png"])
def test_a_readmes_figure_is_not_data_but_its_example_is(tmp_path, figure):
    write(tmp_path, f"cat/#.png dog/#.png {figure}")
    (tmp_path / "README.md").write_text(f"![all]({figure})\n![one](cat/0.png)\n")
    found = tutee.check(tmp_path, workers=0)
    assert (found["images"], found["classes"]) == (6, {"cat": 3, "dog": 3})
    assert found["left_out"][0] == {"reason": "as figures of a README", "count": 1, "example": str(tmp_path / figure)}


def test_a_row_of_the_training_table_does_not_label_a_test_image_of_its_name(tmp_path):
    (tmp_path / "train.csv").write_text("file,label\n0.png,a\n1.png,b\n2.png,a\n")
    split = opened(write(tmp_path / "d", "train/0.png train/1.png test/#.png"), labels=tmp_path / "train.csv")
    assert (split.train.classes, split.val.classes) == (["a", "b"], [])
