"""Classes, tags and measurements in a column of labels."""

import pytest

from tests.data.catalogue.support import labels, opened, stated, write_pictures, write_table, write_tree


def with_cells(tmp_path, cells, heading="label", **options):
    names = [f"{number}.png" for number in range(len(cells))]
    rows = "".join(f"{name}\t{cell}\n" for name, cell in zip(names, cells, strict=True))
    (tmp_path / "l.tsv").write_text(f"image\t{heading}\n{rows}", encoding="utf-8")
    split = opened(write_pictures(tmp_path / "data", names), labels=tmp_path / "l.tsv", **options)
    return split, {
        c: [found[n] for n in names] for c in ("label", "tags", "number") if any((found := stated(split, c)).values())
    }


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
        ("label", ["['b', 'a']", "['a']", "[]"], {"tags": ["a;b", "a", "[]"]}),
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


def test_one_class_has_one_spelling(tmp_path):
    file = write_table(tmp_path, "file,label\n0.jpg,1\n1.jpg,1.0\n2.jpg,#DIV/0!\n")
    assert list(labels(opened(write_tree(tmp_path / "im", "#.jpg"), labels=file).train).values()) == ["1", "1", None]
