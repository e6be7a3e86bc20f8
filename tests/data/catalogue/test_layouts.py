"""Data sets as they ship: what trains, what is held out, and with which labels and masks."""

import os
import shutil
import zlib

import numpy as np
import pytest
from PIL import Image

import tutee
from tests.support import FIXTURES, pretrain, tiny
from tutee.cli.main import run
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_split
from tutee.data.catalogue.stored import Kept
from tutee.request import Request

CASES = FIXTURES / "failing"


def write(root, spec):
    """Three files for each path that has a # for their number. Those that start with M: hold masks."""
    for entry in spec.split():
        for number in range(3 if "#" in entry else 1):
            name = entry.removeprefix("M:").replace("#", str(number))
            pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (16, 16, 3), np.uint8)
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((pixels[..., 0] > 127) * np.uint8(255) if entry.startswith("M:") else pixels).save(
                root / name
            )
    return root


def opened(data, **options):
    return open_split(Reading.of(Request.of(data, **options).given["data"]))


def folders(source, root):
    paths = (source.path(number) for number in range(len(source or ())))
    return " ".join(sorted({os.path.relpath(os.path.dirname(path), root) for path in paths}))


def labels(source):
    return {os.path.basename(source.path(number)): source.index.label(number) for number in range(len(source))}


@pytest.mark.parametrize(
    ("case", "train", "val", "classes"),
    [
        ("l_anomaly_folder/data", 6, 12, ""),
        ("l_coco/data", 6, 6, ""),
        ("l_doubled_split/data", 12, 12, "ab"),
        ("l_imagefolder_jsonl/data", 6, 6, "ab"),
        ("l_imagefolder_jsonl/data/train/metadata.jsonl", 6, 0, "ab"),
        ("l_images_masks/data", 6, 6, ""),
        ("l_kaggle_ids/data/train.csv", 6, 0, "01"),
        ("l_kaggle_ids/data", 6, None, ""),
        ("l_mvtec_root/data", 8, None, ["cap", "pin"]),
        ("l_tar_of_tars/data", 12, 0, "ab"),
        ("l_tar_of_tars/data/train.tar", 12, 0, "ab"),
        ("l_wds_train_val/data", 6, 6, None),
    ],
)
def test_the_layouts_of_public_sets(case, train, val, classes):
    split = opened(CASES / case)
    assert len(split.train) == train
    assert len(split.val) > 0 if val is None else len(split.val or ()) == val
    assert classes is None or split.train.classes == list(classes)
    paths = [
        source.path(n).removeprefix(str(CASES / case))
        for source in (split.train, split.val)
        if source
        for n in range(len(source))
    ]
    assert not any("mask" in path for path in paths)
    assert not any(
        "test" in path or "val" in path
        for path in paths[:train]
        if not os.path.isabs(path[1:]) and str(CASES) not in path
    )


def test_parquet_gives_its_pictures_and_keeps_its_masks():
    split = opened(CASES / "l_parquet_mask_first/data")
    source, number, _ = split.train.mask(0)
    assert (split.train.read(0).pixels.shape[2], source.read(number).pixels.shape[2]) == (3, 1)
    assert "'pixel_values'" in " ".join(split.notices)


def test_a_folder_with_a_compressed_archive_gets_the_archives_advice():
    with pytest.raises(tutee.InputError, match="decompress it"):
        opened(CASES / "l_tar_gz/data")


@pytest.mark.parametrize(
    ("spec", "train", "val", "classes"),
    [
        ("Training/a/#.png Training/b/#.png Testing/a/#.png", "Training/a Training/b", "Testing/a", "a b"),
        ("images/train/#.jpg images/val/#.jpg images/test/#.jpg", "images/train", "images/val", ""),
        ("x/y/train/images/#.jpg x/y/valid/images/#.jpg", "x/y/train/images", "x/y/valid/images", ""),
        ("train/a/#.png train/b/#.png test/a/#.png unlabeled/#.png", "train/a train/b unlabeled", "test/a", "a b"),
        ("a/train/#.png a/test/#.png b/train/#.png b/test/#.png", "a/train b/train", "a/test b/test", "a b"),
        ("bullet_train/#.png test_tube/#.png cat/#.png dog/#.png train/#.png owl/#.png ox/#.png", None, "", None),
        ("valid/#.png invalid/#.png", "invalid valid", "", "invalid valid"),
        ("train/train/#.png train/car/#.png val/train/#.png", "train/car train/train", "val/train", "car train"),
        ("train/valid/#.png train/bad/#.png val/valid/#.png", "train/bad train/valid", "val/valid", "bad valid"),
        ("#.png val/#.png", ".", "val", ""),
        ("a/#.png b/#.png test/a/#.png", "a b", "test/a", "a b"),
        ("test/a/#.png test/b/#.png", "test/a test/b", "", "a b"),
        ("seg_train/seg_train/a/#.jpg seg_train/seg_train/b/#.jpg seg_test/seg_test/a/#.jpg seg_pred/#.jpg",
         "seg_train/seg_train/a seg_train/seg_train/b", "seg_test/seg_test/a", "a b"),
        ("imagesTr/#.png M:labelsTr/#.png imagesTs/1#.png", "imagesTr", "imagesTs", ""),
        ("with_mask/#.png without_mask/#.png mask/#.png", None, "", "mask with_mask without_mask"),
        ("set/A/Imgs/#.jpg M:set/A/Imgs/#.png set/B/Imgs/#.jpg M:set/B/Imgs/#.png", "set/A/Imgs set/B/Imgs", "", "A B"),
        ("labeled/a/#.png labeled/b/#.png unlabeled/#.png", None, "", "a b"),
    ],
)  # fmt: skip
def test_parts_and_classes_are_recognised(tmp_path, spec, train, val, classes):
    split = opened(write(tmp_path, spec))
    if train is None:
        assert len(split.train) == 3 * len(spec.split())
    else:
        assert folders(split.train, tmp_path) == train
    assert folders(split.val, tmp_path) == val
    assert classes is None or " ".join(split.train.classes) == classes
    assert split.val is None or set(split.val.classes) <= set(split.train.classes)


def test_held_out_parts_train_only_when_the_user_says_so(tmp_path):
    write(tmp_path, "val/a/#.png test/b/#.png")
    with pytest.raises(tutee.InputError, match=r"data\.splits=false"):
        opened(tmp_path)
    split = opened(tmp_path, settings={"data.splits": False})
    assert (len(split.train), split.val, split.train.classes) == (6, None, ["a", "b"])


@pytest.mark.parametrize("as_list", [False, True])
def test_held_out_images_within_the_data_are_not_trained_on(tmp_path, as_list):
    write(tmp_path, "data/a/#.png data/later/#.png")
    (tmp_path / "held.txt").write_text("".join(f"data/later/{n}.png\n" for n in range(3)))
    split = opened(tmp_path / "data", val=tmp_path / ("held.txt" if as_list else "data/later"))
    assert (folders(split.train, tmp_path), folders(split.val, tmp_path)) == ("data/a", "data/later")


@pytest.mark.parametrize(
    ("spec", "data", "masks"),
    [
        ("#.bmp M:#.png", "", None),
        ("x#.png M:x#_mask.png", "", None),
        ("img_#.png M:mask_#.png", "", None),
        ("JPEGImages/#.jpg M:SegmentationClass/#.png", "", None),
        ("images/#.png labels/#.png", "", None),
        ("train/#.jpg M:trainannot/#.png val/#.jpg M:valannot/#.png", "", None),
        ("train/#.jpg M:trainannot/#.png M:valannot/#.png", "train", None),
        ("images/train/#.jpg M:masks/train/#.png", "images/train", None),
        ("leftImg8bit/train/c/c_#_leftImg8bit.png M:gtFine/train/c/c_#_gtFine_labelIds.png", "", None),
        ("train/f#.png M:train_labels/f#_L.png", "", None),
        ("photos/#.jpg drawn/#.png", "", "drawn"),
    ],
)
def test_masks_are_not_pictures_and_stay_paired(tmp_path, spec, data, masks):
    split = opened(write(tmp_path, spec) / data, masks=masks and tmp_path / masks)
    picture, mask = (str(tmp_path / entry.removeprefix("M:")) for entry in spec.split()[:2])
    found = [(split.train.path(n), split.train.mask(n).cell) for n in range(len(split.train))]
    assert found == [(picture.replace("#", str(n)), mask.replace("#", str(n))) for n in range(3)]
    assert not split.train.classes


def test_a_mask_goes_to_the_picture_whose_folder_it_shares():
    val = opened(CASES / "l_mvtec_root/data").val
    pairs = {val.path(n): mask.cell for n in range(len(val)) if (mask := val.mask(n))}
    assert pairs == {p: p.replace("test/dent", "ground_truth/dent").replace(".png", "_mask.png") for p in pairs}
    assert len(pairs) == len(list(CASES.glob("l_mvtec_root/data/*/ground_truth/*/*")))


def test_copies_in_another_format_are_not_masks_and_masks_can_be_pictures(tmp_path):
    assert len(opened(write(tmp_path / "a", "#.jpg #.png")).train) == 6
    assert len(opened(write(tmp_path / "b", "#.jpg M:#.png"), masks="none").train) == 6


@pytest.mark.parametrize("header", ["mask_path,img_path", "label,image", ""])
def test_a_list_trains_on_its_pictures_whichever_column_comes_first(tmp_path, header):
    write(tmp_path, "x/#.jpg M:masks/#.png")
    (tmp_path / "list.csv").write_text(header + "\n" + "".join(f"masks/{n}.png,x/{n}.jpg\n" for n in range(3)))
    train = opened(tmp_path / "list.csv").train
    assert (folders(train, tmp_path), train.classes, train.mask(1).cell) == (
        "x",
        [],
        str(tmp_path / "masks/1.png"),
    )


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
    write(tmp_path, "data/007.bmp data/008.bmp data/009.bmp")
    (table := tmp_path / ("labels.jsonl" if "JSON" in variant else "labels.csv")).write_bytes(TABLES[variant])
    assert labels(opened(tmp_path / "data", labels=table).train) == {
        "007.bmp": "cat",
        "008.bmp": "dog",
        "009.bmp": None,
    }


def test_rows_that_match_nothing_are_counted_and_the_first_is_named(tmp_path):
    (write(tmp_path, "#.png") / "labels.csv").write_text("id,label\n5,a\n0,a\n1,b\n6,b\n")
    said = " ".join(opened(tmp_path, labels=tmp_path / "labels.csv").notices)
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
    (write(tmp_path, "x/#.png y/#.png") / "labels.csv").write_text(text)
    with pytest.raises(tutee.InputError, match=message):
        opened(tmp_path, labels=tmp_path / "labels.csv")


def test_each_part_takes_the_table_of_its_name_and_a_split_column_is_read(tmp_path):
    write(tmp_path, "train/#.png test/#.png")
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
    write(tmp_path, " ".join(form.format(name) for name in ("rolled-in_scale", "patches")))
    assert opened(tmp_path, labels="names").train.classes == ["patches", "rolled-in_scale"]


@pytest.mark.parametrize(
    ("pattern", "left"),
    [("b", 6), ("*.jpg", 6), ("a/1.*", 8), ("**/1.png", 7), ("data/b/*", 6), ("none", 9), ("bad.csv", 8)],
)
def test_exclude(tmp_path, monkeypatch, pattern, left):
    monkeypatch.chdir(write(tmp_path, "data/a/#.png data/b/#.jpg data/c/#.png"))
    (tmp_path / "bad.csv").write_text("path,reason\ndata/c/2.png,blurred\n")
    split = opened("data", exclude=pattern)
    assert len(split.train) == len(open_split(Reading.of(split.settings)).train) == left
    assert ("matches no image" in " ".join(split.notices)) == (left == 9)


@pytest.fixture
def patients(tmp_path):
    return write(
        tmp_path / "data", " ".join(f"{c}/p{c}{n}_#.png" for c, count in (("a", 15), ("b", 5)) for n in range(count))
    )


def test_a_share_is_stratified_and_the_same_wherever_the_data_lies(patients, tmp_path):
    write(patients, "loose#.png")
    val = labels(opened(patients, val=0.2).val)
    assert sorted(val.values()) == ["a"] * 9 + ["b"] * 3
    assert labels(opened(shutil.copytree(patients, tmp_path / "moved"), val="20%", seed=3).val) == val


def test_a_share_keeps_groups_copies_and_tiles_together(patients):
    for number in range(15):
        Image.open(patients / f"a/pa{number}_0.png").save(patients / f"a/copy{number}.bmp")
    rows = "".join(
        f"{path.name},{path.parent.name},{path.name.partition('_')[0]}\n" for path in patients.glob("*/*.png")
    )
    (table := patients.parent / "labels.csv").write_text("file,label,Patient\n" + rows)
    for options in (
        {"settings": {"data.group": r"p[ab]\d+"}},
        {"settings": {"data.group": "patient"}, "labels": table},
    ):
        options["settings"]["data.tile"] = 8
        split = opened(patients, val=0.4, **options)
        trained, held = (
            {n.partition("#")[0].partition("_")[0].replace("copy", "pa").removesuffix(".bmp") for n in labels(part)}
            for part in (split.train, split.val)
        )
        assert (len(trained), len(held), trained & held) == (12, 8, set())
        assert len(set(split.val.groups())) < len(split.val) / 8


def test_a_run_keeps_its_held_out_share_when_labels_are_corrected(patients, tmp_path):
    rows = [(path.name, path.parent.name) for path in sorted(patients.glob("*/*"))]
    (table := tmp_path / "labels.csv").write_text("".join(f"{name},{label}\n" for name, label in rows))
    settings = tiny("byol", {"train.steps": 2})
    out = tmp_path / "run"
    assert pretrain(patients, out, settings, val=0.2, labels=table)["knn_images"] == 12
    held = [entry.path for entry in Kept.read(out / "catalogue.jsonl.gz", "").entries if entry.split == "val"]
    table.write_text("".join(f"{name},{'ab'[n % 2]}\n" for n, (name, _) in enumerate(rows)))
    assert pretrain(patients, out, settings | {"train.steps": 3})["images"] == 48
    scored = tutee.evaluate(out, probe="knn", baselines=False, workers=0)["results"]["model"]["knn"]["per_class"]
    assert scored["a"]["images"] == sum(
        n % 2 == 0 for n, (name, label) in enumerate(rows) if f"{patients}/{label}/{name}" in held
    )


def test_a_dataset_can_be_split_too(tmp_path):
    items = [(np.random.default_rng(n).integers(0, 256, (8, 8, 3), np.uint8), n % 2) for n in range(20)]
    dataset = type("Items", (), {"__len__": lambda _: 20, "__getitem__": lambda _, n: items[n]})()
    assert tutee.check(dataset, val=0.2, workers=0)["val"]["classes"] == {"0": 2, "1": 2}


def test_check_says_what_was_taken_for_what_and_by_which_reader(capsys):
    assert run(["check", str(CASES / "l_images_masks/data"), "--workers", "0"]) == 0
    said = capsys.readouterr().out
    assert all(
        words in said
        for words in ("Read as masks", "12 masks belong to 12 pictures", "--masks none", "data.splits=false")
    )


@pytest.mark.parametrize(
    "arguments",
    ["--method byol --lr 4.8 --batch-size 16", "--recipe byol-resnet50 --set optimizer.name=adamw --batch-size 16"],
)
def test_a_rate_for_lars_is_called_absurd_for_adamw(arguments, capsys):
    options = f"{arguments} --backbone test_vit --image-size 32 --dry-run".split()
    assert run(["pretrain", str(CASES / "r_lars_rate_with_adamw/data"), *options]) == 0
    assert "far too high for AdamW. That is a rate for LARS" in " ".join("".join(capsys.readouterr()).split())


def table(root, text, name="labels.csv"):
    (root / name).write_text(text, encoding="utf-8")
    return root / name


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
    split = opened(write(tmp_path / "im", "#.jpg"), labels=table(tmp_path, text), settings=settings)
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
        opened(write(tmp_path / "im", "#.jpg"), labels=table(tmp_path, text))


def test_one_class_has_one_spelling(tmp_path):
    file = table(tmp_path, "file,label\n0.jpg,1\n1.jpg,1.0\n2.jpg,#DIV/0!\n")
    assert list(labels(opened(write(tmp_path / "im", "#.jpg"), labels=file).train).values()) == ["1", "1", None]


def test_a_table_leaves_the_labels_of_other_parts_alone(tmp_path):
    write(tmp_path / "im", "train/a/#.jpg train/b/#.jpg val/v#.jpg")
    split = opened(tmp_path / "im", labels=table(tmp_path, "file,label\nv0.jpg,b\nv1.jpg,a\n"))
    assert (split.train.classes, list(labels(split.val).values())) == (["a", "b"], ["b", "a", None])


def test_tables_and_lists_that_are_named_like_parts(tmp_path):
    write(tmp_path, "im/#.jpg")
    tables = [
        table(tmp_path, "file,label\n0.jpg,a\n1.jpg,b\n", "train.csv"),
        table(tmp_path, "file,label\n2.jpg,a\n", "test.csv"),
    ]
    assert list(labels(opened(tmp_path / "im", labels=tables).val)) == ["2.jpg"]
    (tmp_path / "sets").mkdir()
    listed = table(tmp_path, "1\n", "sets/val.txt")
    assert "may list held-out images" in " ".join(opened(tmp_path).notices)
    split = opened(tmp_path, val=listed)
    assert (list(labels(split.train)), list(labels(split.val))) == (["0.jpg", "2.jpg"], ["1.jpg"])


@pytest.mark.parametrize(
    "spec", ["train_#.bmp testA_#.bmp", "train/#.jpg val/v#.jpg trainval/v#.jpg", "DUTS-TR/#.jpg DUTS-TE/#.jpg"]
)
def test_further_spellings_of_parts(tmp_path, spec):
    split = opened(write(tmp_path, spec))
    assert (len(split.train), len(split.val)) == (3, 3)


@pytest.mark.parametrize(
    ("spec", "mask"),
    [
        ("Image_0#L.jpg M:Image_0#L_1stHO.png", "Image_00L_1stHO.png"),
        ("input/#.png M:target/#.png", "target/0.png"),
        ("x#.png M:x#_L.png", "x0_L.png"),
        ("M:c#.tif M:c#_mask.png", "c0_mask.png"),
        ("images/2#_training.tif M:mask/2#_training_mask.gif M:1st_manual/2#_manual1.gif", "1st_manual/20_manual1.gif"),
        ("leftImg8bit/a_#_leftImg8bit.png M:gtFine/a_#_gtFine_color.png M:gtFine/a_#_gtFine_instanceIds.png "
         "M:gtFine/a_#_gtFine_labelIds.png", "gtFine/a_0_gtFine_labelIds.png"),
        ("imagesTr/c_00#_0000.png M:labelsTr/c_00#.png", "labelsTr/c_000.png"),
    ],
)  # fmt: skip
def test_masks_that_are_named_after_their_pictures(tmp_path, spec, mask):
    train = opened(write(tmp_path, spec)).train
    assert (len(train), os.path.relpath(train.mask(0).cell, tmp_path)) == (3, mask)


def test_a_class_of_drawings_with_a_masks_name_stays(tmp_path):
    assert opened(write(tmp_path, "invoice/a#.png M:manual/b#.png")).train.classes == ["invoice", "manual"]
