"""Telling masks from pictures by their names, and pairing them."""

import os

import pytest

from tests.data.catalogue.support import CASES, notices_of, opened, write_tree


def test_parquet_gives_its_pictures_and_keeps_its_masks():
    split = opened(CASES / "l_parquet_mask_first/data")
    source, number, _ = split.train.mask(0)
    assert (split.train.read(0).pixels.shape[2], source.read(number).pixels.shape[2]) == (3, 1)
    assert "'pixel_values'" in notices_of(CASES / "l_parquet_mask_first/data")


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
    split = opened(write_tree(tmp_path, spec) / data, masks=masks and tmp_path / masks)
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
    assert len(opened(write_tree(tmp_path / "a", "#.jpg #.png")).train) == 6
    assert len(opened(write_tree(tmp_path / "b", "#.jpg M:#.png"), masks="none").train) == 6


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
    train = opened(write_tree(tmp_path, spec)).train
    assert (len(train), os.path.relpath(train.mask(0).cell, tmp_path)) == (3, mask)


def test_a_class_of_drawings_with_a_masks_name_stays(tmp_path):
    assert opened(write_tree(tmp_path, "invoice/a#.png M:manual/b#.png")).train.classes == ["invoice", "manual"]
