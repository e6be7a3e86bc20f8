"""Which images train and which are held out, in data sets as they ship."""

import os

import pytest

import tutee
from tests.data.catalogue.support import CASES, folders, labels, notices_of, opened, write_table, write_tree
from tutee.cli.main import run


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
    split = opened(write_tree(tmp_path, spec))
    if train is None:
        assert len(split.train) == 3 * len(spec.split())
    else:
        assert folders(split.train, tmp_path) == train
    assert folders(split.val, tmp_path) == val
    assert classes is None or " ".join(split.train.classes) == classes
    assert split.val is None or set(split.val.classes) <= set(split.train.classes)


def test_held_out_parts_train_only_when_the_user_says_so(tmp_path):
    write_tree(tmp_path, "val/a/#.png test/b/#.png")
    with pytest.raises(tutee.InputError, match=r"data\.splits=false"):
        opened(tmp_path)
    split = opened(tmp_path, settings={"data.splits": False})
    assert (len(split.train), split.val, split.train.classes) == (6, None, ["a", "b"])


@pytest.mark.parametrize("as_list", [False, True])
def test_held_out_images_within_the_data_are_not_trained_on(tmp_path, as_list):
    write_tree(tmp_path, "data/a/#.png data/later/#.png")
    (tmp_path / "held.txt").write_text("".join(f"data/later/{n}.png\n" for n in range(3)))
    split = opened(tmp_path / "data", val=tmp_path / ("held.txt" if as_list else "data/later"))
    assert (folders(split.train, tmp_path), folders(split.val, tmp_path)) == ("data/a", "data/later")


def test_tables_and_lists_that_are_named_like_parts(tmp_path):
    write_tree(tmp_path, "im/#.jpg")
    tables = [
        write_table(tmp_path, "file,label\n0.jpg,a\n1.jpg,b\n", "train.csv"),
        write_table(tmp_path, "file,label\n2.jpg,a\n", "test.csv"),
    ]
    assert list(labels(opened(tmp_path / "im", labels=tables).val)) == ["2.jpg"]
    (tmp_path / "sets").mkdir()
    listed = write_table(tmp_path, "1\n", "sets/val.txt")
    assert "may list held-out images" in notices_of(tmp_path)
    split = opened(tmp_path, val=listed)
    assert (list(labels(split.train)), list(labels(split.val))) == (["0.jpg", "2.jpg"], ["1.jpg"])


@pytest.mark.parametrize(
    "spec", ["train_#.bmp testA_#.bmp", "train/#.jpg val/v#.jpg trainval/v#.jpg", "DUTS-TR/#.jpg DUTS-TE/#.jpg"]
)
def test_further_spellings_of_parts(tmp_path, spec):
    split = opened(write_tree(tmp_path, spec))
    assert (len(split.train), len(split.val)) == (3, 3)


def test_check_says_what_was_taken_for_what_and_by_which_reader(capsys):
    assert run(["check", str(CASES / "l_images_masks/data"), "--workers", "0"]) == 0
    said = capsys.readouterr().out
    assert all(
        words in said
        for words in ("Read as masks", "12 masks belong to 12 pictures", "--masks none", "data.splits=false")
    )
