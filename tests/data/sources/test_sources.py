"""The same images, however they are stored."""

import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from torchvision.datasets import ImageFolder

import tutee
from tests.support import assert_same, final_state, open_source, pretrain, tiny
from tutee.cli.main import run
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_split
from tutee.data.sources.archives import Tar
from tutee.system.messages import recorded


def samples(root):
    return [(path, path.parent.name) for path in sorted(root.glob("*/*"))]


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))


def as_shards(root, out):
    for shard, part in enumerate((samples(root)[:10], samples(root)[10:])):
        members = [
            (f"{p.stem}.{kind}", data) for p, c in part for kind, data in (("cls", c.encode()), ("png", p.read_bytes()))
        ]
        write_tar(out / f"shard-{shard:03d}.tar", members)
    return out / "shard-{000..001}.tar"


def as_zip(root, out):
    return shutil.make_archive(out / "all", "zip", root.parent, root.name)


def as_parquet(root, out, name="images.parquet"):
    rows = [
        {"image": {"bytes": path.read_bytes(), "path": path.name}, "label": "cba".index(c)} for path, c in samples(root)
    ]
    features = {"image": {"_type": "Image"}, "label": {"names": list("cba"), "_type": "ClassLabel"}}
    table = pa.Table.from_pylist(rows).replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    parquet.write_table(table, out / name, row_group_size=5)
    return out / name


def as_csv(root, out):
    (out / "list.csv").write_text("path,label\n" + "".join(f"{path},{label}\n" for path, label in samples(root)))
    return out / "list.csv"


def contents(source):
    return [(source.read_content(number), source.index.label(number)) for number in range(len(source))]


@pytest.fixture(scope="module")
def from_the_folder(images, tmp_path_factory):
    pretrain(images, run := tmp_path_factory.mktemp("run"), tiny("byol"))
    return final_state(run)


@pytest.mark.parametrize("store", [as_shards, as_zip, as_parquet, as_csv])
def test_every_source_has_the_folders_images_and_trains_to_its_bits(images, from_the_folder, tmp_path, store):
    data = str(store(images, tmp_path))
    assert contents(open_source([data])) == contents(open_source([str(images)]))

    def stop(row):
        if row["step"] == 5:
            raise InterruptedError

    settings = tiny("byol", {"runtime.workers": 2, "checkpoint.every": 2})
    with pytest.raises(InterruptedError):
        pretrain(data, tmp_path / "run", settings, callback=stop)
    pretrain(data, tmp_path / "run", settings)
    assert_same(final_state(tmp_path / "run"), from_the_folder)


def test_several_folders_and_a_dataset_train_to_the_same_bits(images, split, from_the_folder, tmp_path):
    pretrain([images / name for name in "abc"], tmp_path / "folders", tiny("byol"))
    assert_same(final_state(tmp_path / "folders"), from_the_folder)
    assert (
        pretrain(ImageFolder(images), tmp_path / "dataset", tiny("byol"), val=split / "val")["baselines"]["pixels"] == 1
    )
    assert_same(final_state(tmp_path / "dataset"), from_the_folder)


def test_held_out_parts_are_found_in_archives_and_among_shards(split, tmp_path):
    (tmp_path / "hub/data").mkdir(parents=True)
    as_parquet(split / "train", tmp_path / "hub/data", "train-00000-of-00001.parquet")
    as_parquet(split / "val", tmp_path / "hub/data", "test-00000-of-00001-a1b2c3d4e5f60718.parquet")
    for data in (as_zip(split, tmp_path), tmp_path / "hub"):
        found = open_split(Reading.of({"train": [str(data)]}))
        assert (len(found.train), len(found.val), found.val.classes) == (24, 9, list("abc"))


def test_an_archive_that_holds_both_parts_is_scanned_once(split, tmp_path, monkeypatch):
    members, scans = Tar.members, []
    monkeypatch.setattr(Tar, "members", lambda self: scans.append(self) or members(self))
    found = open_split(Reading.of({"train": [shutil.make_archive(tmp_path / "all", "tar", split)]}))
    assert (len(found.train), len(found.val), len(scans)) == (24, 9, 1)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", ["forêt", "cœur"]),
        ("cp1252", ["5 µm", "90°"]),
        *(("cp1252", [word, "mer"]) for word in ("sac à dos", "forêt", "Århus", "œuf", "Öl", "£5", "½")),
        *(("cp1252", [word, "mer"]) for word in ("café", "thé à la menthe", "é bom", "“é”")),
    ],
)
def test_a_list_in_a_code_page_is_read_in_it_and_says_so(tmp_path, encoding, words):
    for number in range(2):
        (tmp_path / f"{number}.png").write_bytes(b"1")
    (tmp_path / "list.csv").write_text(f"path,label\n0.png,{words[0]}\n1.png,{words[1]}\n", encoding)
    with recorded() as messages:
        source = open_source([str(tmp_path / "list.csv")])
    assert [label for _, label in contents(source)] == words
    assert encoding[2:] in messages.texts[0]


def test_a_list_in_another_code_page_is_not_misread_silently(tmp_path):
    for number in range(2):
        (tmp_path / f"{number}.png").write_bytes(b"1")
    (tmp_path / "list.csv").write_text("path,label\n0.png,кошка\n1.png,собака\n", "cp1251")
    with recorded() as messages:
        open_source([str(tmp_path / "list.csv")])
    assert "read as Windows-1252; if names look wrong, save it as UTF-8" in messages.texts[0]


def test_classes_are_matched_by_name(split, tmp_path):
    shutil.copytree(split / "val", tmp_path / "val", ignore=shutil.ignore_patterns("a"))
    assert (
        pretrain(split / "train", tmp_path / "run", tiny("byol"), val=tmp_path / "val", steps=1)["baselines"]["pixels"]
        == 1
    )


LISTS = {
    "semicolons, mark, CRLF": "\ufeffPath;Label\r\né 1.png;cat\r\nb,2.png;dog\r\n".encode(),
    "title, blank rows, quotes": 'Our images,\n,\n\nFILE NAME,CLASS\n"é 1.png", cat\n,\n"b,2.png",dog\n'.encode(),
    "no header": "é 1.png\tcat\nb,2.png\tdog".encode(),
    "more columns, label first": "sep=;\nid;label;width;image\n1;cat;9;.\\é 1.png\n2;dog;9;b,2.png\n".encode(),
    "Windows code page": "path;label\né 1.png;cat\nb,2.png;dog\n".encode("cp1252"),
    "UTF-16": "path\tlabel\ré 1.png\tcat\rb,2.png\tdog\r".encode("utf-16"),
    "spaces": "é 1.png cat\nb,2.png dog\n".encode(),
}


@pytest.mark.parametrize("variant", [*LISTS, "paths only"])
def test_lists_as_spreadsheets_save_them(tmp_path, variant):
    (tmp_path / "é 1.png").write_bytes(b"1")
    (tmp_path / "b,2.png").write_bytes(b"2")
    (tmp_path / "list.csv").write_bytes(LISTS.get(variant, "é 1.png\nb,2.png\n".encode()))
    labels = ["cat", "dog"] if variant in LISTS else [None, None]
    assert contents(open_source([str(tmp_path / "list.csv")])) == list(zip([b"1", b"2"], labels, strict=True))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"path,label\ngone.png,cat\n", "start from its own folder"),
        ("a.csv", b"", "is empty"),
        ("a.csv", b'a.csv,"cat\na.csv,dog\n', "quote is not closed"),
        ("a.tar", b"text" * 200, "not an uncompressed tar"),
        ("a.tar.gz", b"", "decompress it"),
        ("a.zip", b"text", "not a zip"),
        ("a.parquet", b"text", "cannot read"),
        ("a.xlsx", b"", "save it as CSV"),
    ],
)
def test_a_source_that_cannot_be_read_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tutee.InputError, match=message):
        tutee.check(tmp_path / name)


@pytest.mark.parametrize("cut", [3 * 512 + 100, 2 * 512])
def test_a_shard_that_is_cut_short_is_refused(images, tmp_path, cut):
    as_shards(images, tmp_path)
    (tmp_path / "shard-000.tar").write_bytes((tmp_path / "shard-000.tar").read_bytes()[:cut])
    with pytest.raises(tutee.InputError, match=r"shard-000\.tar is cut short"):
        open_source([str(tmp_path)])


def test_no_archive_member_is_written_to_disk(images, tmp_path):
    (inner := tmp_path / "inner").mkdir()
    content = (images / "a/000.png").read_bytes()
    write_tar(inner / "a.tar", [("../escaped.png", content), (f"{tmp_path}/absolute.png", content)])
    with zipfile.ZipFile(inner / "b.zip", "w") as archive:
        archive.writestr("../escaped.png", content)
    assert tutee.check(inner, workers=0)["readable"] == 3
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.tar", "b.zip", "inner"]


def test_a_large_image_trains_as_tiles_that_cover_it(tmp_path):
    (tmp_path / "data").mkdir()
    whole = np.random.default_rng(0).integers(0, 256, (70, 100, 3), np.uint8)
    Image.fromarray(whole).save(tmp_path / "data/slide.png")
    tiles, rebuilt = (
        open_split(Reading.of({"train": [str(tmp_path / "data")], "tile": (32, 32)})).train,
        np.zeros_like(whole),
    )
    for number in range(len(tiles)):
        top, left = map(int, tiles.path(number).partition("#")[2].split(","))
        rebuilt[top : top + 32, left : left + 32] = tiles.read(number).pixels
    assert (rebuilt == whole).all()
    assert pretrain(tmp_path / "data", tmp_path / "run", tiny("byol", {"data.tile": 32}))["images"] == 3 * 4


def test_a_file_that_is_rewritten_in_place_is_noticed(images, tmp_path):
    data = str(shutil.copytree(images, tmp_path / "data"))
    before = open_source([data]).index.checksum(0)
    Image.new("RGB", (9, 9)).save(tmp_path / "data/b/001.png")
    assert open_source([data]).index.checksum(0) != before


def test_check_finds_blanks_duplicates_and_leaks_and_pretrain_warns(split, tmp_path, capsys):
    data = shutil.copytree(split, tmp_path / "data")
    Image.new("RGB", (30, 20), "red").save(data / "train/a/blank.png")
    Image.open(data / "train/a/000.png").save(data / "train/b/copy.bmp")
    shutil.copy(data / "train/c/002.png", data / "val/c/leak.png")
    assert run(["check", str(data), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["images"], report["val"]["images"], report["classes"]) == (26, 10, {"a": 9, "b": 9, "c": 8})
    assert (report["sizes"]["smallest"], report["channels"], report["range"]) == ([20, 30], {"3": 26}, [0, 255])
    assert report["blank"] == [f"{data}/train/a/blank.png"]
    assert report["duplicates"] == [[f"{data}/train/a/000.png", f"{data}/train/b/copy.bmp"]]
    assert report["leaks"] == [[f"{data}/train/c/002.png", f"{data}/val/c/leak.png"]]
    assert run(["check", str(data)]) == run(["pretrain", str(data), "--dry-run"]) == 0
    said = capsys.readouterr().out
    assert all(said.count(name) == times for name, times in (("blank.png", 2), ("copy.bmp", 2), ("leak.png", 3)))


def test_a_dataset_of_tensors_is_read_as_images():
    report = tutee.check(torch.utils.data.TensorDataset(torch.rand(3, 5, 8, 9)), workers=0)
    assert (report["channels"], report["sizes"]["median"]) == ({"5": 3}, [8, 9])


def test_a_damaged_tar_header_does_not_hide_the_rest_of_the_shard(images, tmp_path):
    write_tar(tmp_path / "a.tar", [("0.png", b"x"), ("1.png", b"x")])
    content = bytearray((tmp_path / "a.tar").read_bytes())
    content[1024] ^= 1
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(tutee.InputError, match="no clean end marker at byte 1,024"):
        open_source([str(tmp_path / "a.tar")])


def test_one_archive_for_each_class_keeps_the_labels(images, tmp_path):
    for name in "abc":
        shutil.make_archive(tmp_path / name, "tar", images, name)
    assert contents(open_source([str(tmp_path)])) == contents(open_source([str(images)]))


@pytest.mark.parametrize(
    ("text", "label"),
    [(",img\n0,a.png\n", None), ("img,split\na.png,train\n", None), ("a.png two words\n", "two words")],
)
def test_only_labels_are_taken_for_labels(tmp_path, text, label):
    (tmp_path / "a.png").write_bytes(b"1")
    (tmp_path / "list.csv").write_text(text)
    assert contents(open_source([str(tmp_path / "list.csv")])) == [(b"1", label)]


def test_a_run_among_the_data_is_not_data(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    assert pretrain(data, data / "run", tiny("byol"), steps=1) == pretrain(data, data / "run", tiny("byol"), steps=1)
