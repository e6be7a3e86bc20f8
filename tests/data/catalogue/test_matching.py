"""Finding the image that a table's row means."""

import os

import numpy as np
import pytest

import tutee
from tests.data.catalogue.support import case, notices_of, opened, stated, write_pictures, write_tree
from tutee.data.catalogue.catalogue import Catalogue


def test_an_annotation_tools_export_labels_the_pictures_that_its_paths_end_in():
    assert stated(case("t_upload_prefix")) == {f"img_{n}.jpg": ("fly", "ant", "bee")[n % 3] for n in range(1, 13)}


def test_rows_that_match_nothing_are_counted_and_the_first_is_named(tmp_path):
    (write_tree(tmp_path, "#.png") / "labels.csv").write_text("id,label\n5,a\n0,a\n1,b\n6,b\n")
    said = notices_of(tmp_path, labels=tmp_path / "labels.csv")
    assert "2 of 4 rows" in said
    assert "'5'" in said
    assert "--val 0.2" in said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n0,a\n1,b\n", "fits several images"),
        ("path,label\nx/0.png,a\nx/0.png,b\n", "two labels"),
        ("path,age,sex\nx/0.png,3,f\n", "data.label_column"),
        ('path,label,note\nx/0.png,a,"12 inch\nx/1.png,b,\n', "quote is not closed in the row of 'x/0.png'"),
        ("path,label\ngone.png,a\n", "names no image"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, text, message):
    (write_tree(tmp_path, "x/#.png y/#.png") / "labels.csv").write_text(text)
    with pytest.raises(tutee.InputError, match=message):
        opened(tmp_path, labels=tmp_path / "labels.csv")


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
        opened(write_pictures(tmp_path / "data", names), labels=tmp_path / "l.csv")


def test_a_row_of_a_missing_folder_does_not_label_its_namesake(tmp_path):
    (tmp_path / "l.csv").write_text("path,label\nowl/0.png,owl\ndog/1.png,dog\ndog/2.png,dog\n")
    split = opened(write_pictures(tmp_path / "data", "dog/#.png"), labels=tmp_path / "l.csv")
    assert stated(split) == {"0.png": None, "1.png": "dog", "2.png": "dog"}


def test_matching_looks_at_each_file_a_few_times_however_many_share_a_name(tmp_path, monkeypatch):
    first, count = write_pictures(tmp_path, "first.png") / "first.png", 400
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
        self.file_set_of = self.file_set_of.view(Counted)

    monkeypatch.setattr(Catalogue, "__init__", counting)
    train = opened(tmp_path / "data", labels=tmp_path / "l.csv").train
    assert count < len(looks) < 30 * count
    assert all(train.index.label(n) == "ab"[int(train.index.name(n)[5:].split("/")[0]) % 2] for n in range(count))


def test_a_row_of_the_training_table_does_not_label_a_test_image_of_its_name(tmp_path):
    (tmp_path / "train.csv").write_text("file,label\n0.png,a\n1.png,b\n2.png,a\n")
    split = opened(write_pictures(tmp_path / "d", "train/0.png train/1.png test/#.png"), labels=tmp_path / "train.csv")
    assert (split.train.classes, split.val.classes) == (["a", "b"], [])
