"""The formats that tables are saved in."""

import json

import openpyxl
import pytest

import tutee
from tests.data.catalogue.support import labels, opened, stated, write_pictures, write_tree

TABLES = {
    "IDs": b"image ID,class label\n7,cat\n8,dog\n9,\n",
    "row numbers first": b",id,breed\n7,8,dog\n8,7,cat\n",
    "semicolons and a title": "Étude 3;\r\n;\r\nFile;Class\r\n007.BMP;cat\r\n;\r\n008;dog\r\n".encode("cp1252"),
    "UTF-16": "name\tdiagnosis\n007\tcat\n008\tdog\n".encode("utf-16"),
    "numbers as floats": b"id,kind\n7.0,cat\n8.0,dog\n9.0,NA\n",
    "another machine's paths": b"C:\\work\\cells\\007.bmp,cat\nC:\\work\\cells\\008.bmp,dog\n",
    "spaces": b"007 cat\n008 dog\n",
    "a note of two lines": b'id,label,note\n7,cat,"one\ntwo"\n8,dog,\n',
    "JSON lines": b'{"id": 7, "label": "cat"}\n{"label": "dog", "id": 8}\n',
}


@pytest.mark.parametrize("variant", TABLES)
def test_labels_come_from_tables_as_people_save_them(tmp_path, variant):
    write_tree(tmp_path, "data/007.bmp data/008.bmp data/009.bmp")
    (table := tmp_path / ("labels.jsonl" if "JSON" in variant else "labels.csv")).write_bytes(TABLES[variant])
    assert labels(opened(tmp_path / "data", labels=table).train) == {
        "007.bmp": "cat",
        "008.bmp": "dog",
        "009.bmp": None,
    }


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
    split = opened(write_pictures(tmp_path / "data", ["a b.png", "é.png"]), labels=tmp_path / "l.json")
    assert stated(split) == {"a b.png": "x", "é.png": "y"}


def test_a_spreadsheet_with_numbers_and_a_second_table(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Study"], [], ["ID", "class"], [7, 1], [8, 2]):
        book.active.append(row)
    book.save(file := tmp_path / "l.xlsx")
    assert stated(opened(write_pictures(tmp_path / "data", "007.png 008.png"), labels=file)) == {
        "007.png": "1",
        "008.png": "2",
    }
    book.create_sheet("test").append(["ID", "class"])
    book.save(file)
    with pytest.raises(tutee.InputError, match="several sheets"):
        opened(tmp_path / "data", labels=file)
