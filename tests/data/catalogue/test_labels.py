"""Labels from tables, names and folders."""

from collections import Counter

import pytest

from tests.data.catalogue.support import case, labels, opened, stated, write_pictures, write_table, write_tree
from tutee.system.messages import recorded


def test_each_part_takes_the_table_of_its_name_and_a_split_column_is_read(tmp_path):
    write_tree(tmp_path, "train/#.png test/#.png")
    (tmp_path / "train.csv").write_text("id,label\n0,a\n1,b\n")
    (tmp_path / "test.csv").write_text("id,label\n0,b\n")
    split = opened(tmp_path, labels=[tmp_path / "train.csv", tmp_path / "test.csv"])
    assert [list(labels(part).values()) for part in (split.train, split.val)] == [["a", "b", None], ["b", None, None]]
    (tmp_path / "all.csv").write_text(
        "path,label,split\ntrain/0.png,a,Train\ntrain/1.png,b,train\ntrain/2.png,a,test\n"
    )
    assert labels(opened(tmp_path / "all.csv").val) == {"2.png": "a"}


@pytest.mark.parametrize("form", ["{}_#.jpg", "{}.#.jpg", "#_{}.jpg", "{}#.jpg", "{}_#_x#a.jpg"])
def test_labels_come_from_names(tmp_path, form):
    write_tree(tmp_path, " ".join(form.format(name) for name in ("rolled-in_scale", "patches")))
    assert opened(tmp_path, labels="names").train.classes == ["patches", "rolled-in_scale"]


def test_a_table_leaves_the_labels_of_other_parts_alone(tmp_path):
    write_tree(tmp_path / "im", "train/a/#.jpg train/b/#.jpg val/v#.jpg")
    split = opened(tmp_path / "im", labels=write_table(tmp_path, "file,label\nv0.jpg,b\nv1.jpg,a\n"))
    assert (split.train.classes, list(labels(split.val).values())) == (["a", "b"], ["b", "a", None])


def test_labels_that_differ_only_in_case():
    with recorded() as messages:
        split = case("t_label_case")
    assert Counter(label.lower() for label in stated(split).values()) == {"ant": 4, "bee": 4, "fly": 4}
    assert len(split.train.classes) == 3
    assert "differ only in case" in " ".join(messages.texts)


def test_several_labels_are_read():
    assert set(stated(case("t_several_labels"), "tags").values()) == {"rust", "spot", "rust;spot"}


@pytest.mark.parametrize("train", ["train/t#.png", "train/x/t#.png"])
@pytest.mark.parametrize("named", [False, True])
def test_a_table_of_the_training_images_leaves_the_held_out_folders_alone(tmp_path, train, named):
    write_pictures(tmp_path, f"{train} val/cat/c.png val/dog/d.png")
    (tmp_path / "l.csv").write_text("file,label\nt0.png,cat\nt1.png,dog\n")
    data, val = (tmp_path / "train", tmp_path / "val") if named else (tmp_path, None)
    labels = stated(opened(data, val=val, labels=tmp_path / "l.csv"))
    assert labels == {"t0.png": "cat", "t1.png": "dog", "t2.png": None, "c.png": "cat", "d.png": "dog"}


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
    split = opened(write_pictures(tmp_path, names), labels=labels)
    assert " ".join(split.train.classes) == classes
    assert classes or "--labels top-folders" in split.catalogue.no_classes
