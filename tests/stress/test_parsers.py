"""Seeded properties of the parsers that are tutee's own. TUTEE_TEST_ROUNDS makes a longer run of them."""

import contextlib
import csv
import io
import os
import random
import tarfile
import zipfile

import pytest

import tutee
from tests.support import open_source
from tutee.config.settings import Reading
from tutee.config.tables import SECTIONS, checked, from_settings, parse_assignments, read_toml, toml_bytes
from tutee.data.catalogue.split import open_split
from tutee.data.sources.locate import expand

ROUNDS = int(os.environ.get("TUTEE_TEST_ROUNDS", 100))
PIECES = [
    *"\"',;\t|\n\r =.[]{}#\\/*-019e\0é",
    "..",
    "a.png",
    "label",
    "true",
    "inf",
    "1e999",
    "9" * 30,
    "\udce9",
    "\u2028",
]


@pytest.fixture
def draws():
    return map(random.Random, range(ROUNDS))


def noise(draw, most=6):
    return "".join(draw.choices(PIECES, k=draw.randint(0, most)))


def mutated(draw, content):
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(len(content) + 1)
        new = draw.choice([os.fsencode(noise(draw)), draw.randbytes(draw.randint(1, 4))])
        content = content[:at] + new + content[at + draw.choice([0, len(new), len(new), len(content)]) :]
    return content


def test_a_list_gives_back_what_csv_wrote_and_a_mangled_one_never_a_traceback(images, tmp_path, draws):
    file, pictures = tmp_path / "list.csv", sorted(map(str, images.glob("*/*")))
    for draw in draws:
        rows = [
            {
                "path": path,
                "label": draw.choice(["cat", "a, b", 'the "x"']),
                "note": draw.choice(["", "a;b", '"', "1\n2"]),
            }
            for path in draw.sample(pictures, draw.randint(2, 6))
        ]
        writer = csv.DictWriter(
            text := io.StringIO(),
            draw.sample(list(rows[0]), 3),
            delimiter=draw.choice(",;\t|"),
            quoting=draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
        )
        writer.writeheader(), writer.writerows(rows)
        file.write_bytes(content := text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"])))
        source = open_source([str(file)])
        found = [(source.path(number), source.index.label(number)) for number in range(len(source))]
        assert sorted(found) == sorted((row["path"], row["label"]) for row in rows)
        file.write_bytes(mutated(draw, content))
        with contextlib.suppress(tutee.InputError):
            source = open_source([str(file)])
            for number in range(len(source)):
                source.read(number)


def test_no_layout_trains_on_a_held_out_file_or_uses_one_twice(images, tmp_path, draws):
    words = ["train", "val", "test", "Training", "images", "masks", "labels", "unlabeled", "cat", "dog", "2017", "a b"]
    for number, draw in enumerate(draws):
        root, tops = tmp_path / str(number), draw.choice([["train", "val"], words])
        for _ in range(draw.randint(2, 10)):
            (folder := root.joinpath(draw.choice(tops), *draw.sample(words[4:], draw.randint(0, 2)))).mkdir(
                parents=True, exist_ok=True
            )
            with contextlib.suppress(FileExistsError):
                os.link(
                    images / "a/000.png", folder / f"{draw.randint(0, 4)}{draw.choice(['', '', '_mask', '.x'])}.png"
                )
        with contextlib.suppress(tutee.InputError):
            split = open_split(Reading.of({"train": [str(root)]}))
            parts = [
                [part.path(n) for n in range(len(part))] if part else []
                for part in (split.train, split.val, split.unscored)
            ]
            every = [path for part in parts for path in part]
            assert len(set(every)) == len(every) and all(map(os.path.isfile, every))
            if any(path.startswith(f"{root}/train/") for path in parts[0]):
                assert not any(path.startswith(f"{root}/val/") for path in parts[0]), number


def test_settings_are_typed_or_refused_and_survive_their_file(tmp_path, draws):
    names = [f"{section}.{name}" for section, model in SECTIONS.items() for name in model.model_fields]
    for draw in draws:
        table = {"data": {"train": [noise(draw, 10)]}}
        (file := tmp_path / "config.toml").write_bytes(content := toml_bytes(table))
        assert read_toml(file) == table
        file.write_bytes(mutated(draw, content))
        with contextlib.suppress(tutee.InputError):
            checked(read_toml(file))
        for name in draw.sample(names, 5):
            with contextlib.suppress(tutee.InputError):
                from_settings(parse_assignments([f"{name}{draw.choice(['=', '=', '.x=', ''])}{noise(draw, 3)}"]))


def test_shard_patterns_name_their_numbers_in_order(tmp_path, monkeypatch, draws):
    monkeypatch.chdir(tmp_path)
    for draw in draws:
        (first, last), width = sorted(draw.choices(range(120), k=2)), draw.randint(3, 5)
        expected = [f"s-{outer}-{number:0{width}}.tar" for outer in (1, 2) for number in range(first, last + 1)]
        assert expand(f"s-{{1..2}}-{{{first:0{width}}..{last:0{width}}}}.tar") == expected
        with contextlib.suppress(tutee.InputError):
            assert expand("s" + noise(draw, 8).replace("/", ""))


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_an_archive_gives_back_its_members_and_a_mangled_one_never_a_traceback(tmp_path, draws, kind):
    for number, draw in enumerate(draws):
        members = {f"{'é' * draw.choice([1, 120])}{n}.png": draw.randbytes(draw.randint(1, 600)) for n in range(3)}
        with (tarfile.open if kind == "tar" else zipfile.ZipFile)(
            file := tmp_path / f"{number}.{kind}", "w"
        ) as archive:
            for name, content in members.items():
                if kind == "zip":
                    archive.writestr(name, content, zipfile.ZIP_DEFLATED)
                else:
                    (header := tarfile.TarInfo(name)).size = len(content)
                    archive.addfile(header, io.BytesIO(content))
        source = open_source([str(file)])
        assert {source.index.name(n): source.read_content(n) for n in range(len(source))} == members
        file.write_bytes(mutated(draw, file.read_bytes().rstrip(b"\0")) + bytes(2048 if kind == "tar" else 8))
        with contextlib.suppress(tutee.InputError):
            source = open_source([str(file)])
            for member in range(len(source)):
                source.read_content(member)
