"""Tables that name numbered classes."""

import pytest

from tests.data.catalogue.support import opened, stated, write_pictures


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
    split = opened(write_pictures(tmp_path / "data", "#.png"), labels=[tmp_path / "l.csv", *[tmp_path / name] * given])
    assert stated(split) == {"0.png": "dog", "1.png": "cat", "2.png": "dog"}
