"""Telling a table's columns apart."""

import pytest

import tutee
from tests.data.catalogue.support import (
    case,
    folders,
    labels,
    notices_of,
    opened,
    stated,
    write_pictures,
    write_table,
    write_tree,
)


@pytest.mark.parametrize("header", ["mask_path,img_path", "label,image", ""])
def test_a_list_trains_on_its_pictures_whichever_column_comes_first(tmp_path, header):
    write_tree(tmp_path, "x/#.jpg M:masks/#.png")
    (tmp_path / "list.csv").write_text(header + "\n" + "".join(f"masks/{n}.png,x/{n}.jpg\n" for n in range(3)))
    train = opened(tmp_path / "list.csv").train
    assert (folders(train, tmp_path), train.classes, train.mask(1).cell) == (
        "x",
        [],
        str(tmp_path / "masks/1.png"),
    )


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("image ID\tclass label\tsplit\n0\ta\ttrain\n1\tb\ttrain\n2\ta\ttest\n", {}),
        ("patient_id,image_id,label,part\n2,0,a,train\n0,1,b,train\n1,2,a,test\n", {}),
        ("file,label,is_valid\n0.jpg,a,False\n1.jpg,b,False\n2.jpg,a,True\n", {}),
        ("0.jpg\ta\t7\ttrain\n1.jpg\tb\t8\ttrain\n2.jpg\ta\t9\tval\n", {"data.label_column": 2}),
    ],
)
def test_the_columns_of_a_table_are_told_apart(tmp_path, text, settings):
    split = opened(write_tree(tmp_path / "im", "#.jpg"), labels=write_table(tmp_path, text), settings=settings)
    assert (labels(split.train), labels(split.val)) == ({"0.jpg": "a", "1.jpg": "b"}, {"2.jpg": "a"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("image,class_a,class_b\n0.jpg,x,y\n1.jpg,y,x\n", "label_column"),
        ("scan_id,patient_id,label\n0,2,a\n1,0,b\n2,1,a\n", "could both be"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, words):
    with pytest.raises(tutee.InputError, match=words):
        opened(write_tree(tmp_path / "im", "#.jpg"), labels=write_table(tmp_path, text))


def test_a_column_for_each_class():
    assert stated(case("t_one_hot")) == {f"p{n}.jpg": ("ant", "bee", "fly")[n % 3] for n in range(12)}


def test_flags_with_two_ones_are_tags_and_other_columns_are_counted(tmp_path):
    (tmp_path / "l.csv").write_text("file,b,a,note\n0.png,1,1,x\n1.png,0,1,y\n2.png,0,0,z\n")
    split = opened(write_pictures(tmp_path / "data", "#.png"), labels=tmp_path / "l.csv")
    assert stated(split, "tags") == {"0.png": "a;b", "1.png": "a", "2.png": "[]"}
    assert "Not used: 'note'" in notices_of(tmp_path / "data", labels=tmp_path / "l.csv")


def test_a_name_beside_its_number(tmp_path):
    (tmp_path / "l.csv").write_text("file,label,label_name\n0.png,1,dog\n1.png,0,cat\n2.png,1,dog\n")
    assert opened(write_pictures(tmp_path / "data", "#.png"), labels=tmp_path / "l.csv").train.classes == ["cat", "dog"]
