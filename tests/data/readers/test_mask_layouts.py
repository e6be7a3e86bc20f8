"""Masks as people lay them out."""

import json
import os

import numpy as np
import pytest
from PIL import Image

import tutee
from tests.data.catalogue.support import (
    CASES,
    opened,
)
from tests.pictures import picture, save
from tests.support import teacher_folder
from tutee.data.masks.survey import survey_masks
from tutee.system.messages import recorded


def read(data, **options):
    """The survey, and the name of each pixel's class by picture."""
    split = opened(data, **options)
    train = split.train
    survey = survey_masks(train, train.masked().tolist(), split.layout)
    names = np.array([*survey.code.names, "unlabelled"])
    classes = (names[survey.code.classes_of(train.read_mask(number))[0]] for number in train.masked().tolist())
    return survey, dict(zip(map(train.path, train.masked().tolist()), classes, strict=True))


def pixels(file):
    return np.array(Image.open(file))


def box(top, left, side=5, value=255):
    mask = np.zeros((16, 16), np.uint8)
    mask[top : top + side, left : left + side] = value
    return mask


def write_with_masks(root, pictures, masks):
    random = np.random.default_rng(0)
    for name in pictures:
        save(root / name, picture(random, 16, grain=30))
    for name, values in masks.items():
        save(root / name, values)
    return root


def test_a_folder_for_each_class():
    survey, found = read(data := CASES / "m_folder_per_class/data")
    assert (survey.code.names, len(found)) == (["background", "leaf", "stem"], 8)
    for path, classes in found.items():
        leaf, stem = (
            pixels(data / "masks" / c / os.path.basename(path).replace("jpg", "png")) > 0 for c in survey.code.names[1:]
        )
        assert np.array_equal(classes == "background", ~(leaf | stem))
        assert (classes[leaf & ~stem] == "leaf").all() and (classes[stem & ~leaf] == "stem").all()


def test_a_folder_for_each_picture_goes_by_its_names():
    survey, found = read(data := CASES / "m_folder_per_picture/data")
    assert (survey.code.names, len(found), opened(data).train.classes) == (["background", "leaf", "stem"], 6, [])
    for folder in data.iterdir():
        names = np.array((folder / "label_names.txt").read_text().replace("_", "").split())
        assert np.array_equal(found[str(folder / "img.png")], names[pixels(folder / "label.png")])


def test_a_file_for_each_object():
    _, found = read(data := CASES / "m_file_per_object/data")
    assert not opened(data).train.classes
    for folder in data.iterdir():
        union = np.any([pixels(file) for file in folder.glob("masks/*")], axis=0)
        assert np.array_equal(found[str(folder / f"images/{folder.name}.jpg")] != "0", union)


def test_masks_that_were_enlarged_smoothly():
    survey, found = read(CASES / "m_enlarged_smoothly/data")
    assert survey.code.names == ["0", "255"]
    for path, classes in found.items():
        assert np.array_equal(classes == "255", pixels(path.replace("images", "masks").replace("jpg", "png")) > 127)


def test_a_test_picture_never_gets_a_training_mask():
    split = opened(CASES / "m_train1_test1/data")
    cells = {os.path.basename(e.path): e.mask and os.path.basename(e.mask) for e in split.entries()}
    assert cells == {f"train{n}.jpg": f"train{n}_mask.png" for n in range(1, 7)} | {
        f"test{n}.jpg": None for n in (1, 2, 3)
    }


def test_instance_numbers_are_one_class_unless_the_user_says_otherwise():
    data = CASES / "m_instance_numbers/data"
    with recorded() as messages:
        survey, found = read(data)
    assert (survey.code.names, "instances" in " ".join(messages.texts)) == (["0", "1"], True)
    for path, classes in found.items():
        assert np.array_equal(classes == "1", pixels(path.replace("img.jpg", "masks.png")) > 0)
    assert len(read(data, settings={"data.mask_values": "classes"})[0].code.names) == 12


def test_255_is_unlabelled_among_numbered_classes():
    code = read(CASES / "m_void_without_one/data")[0].code
    assert (code.values, code.ignored) == ((0, 11, 13), (255,))


def test_labelmes_polygons():
    _, found = read(data := CASES / "m_polygons/data")
    for file in data.glob("*.json"):
        (shape,) = json.loads(file.read_text())["shapes"]
        (left, top), _, (right, bottom), _ = shape["points"]
        expected = np.full((32, 32), "background")
        expected[top : bottom + 1, left : right + 1] = shape["label"]
        assert np.array_equal(found[str(file.with_suffix(".jpg"))], expected)


@pytest.mark.parametrize("case", sorted(path.name for path in CASES.glob("m_*")))
def test_each_case_is_fitted_as_a_segmenter(tmp_path, monkeypatch, case):
    monkeypatch.setattr("tutee.tasks.masks.head_fitter.MAX_STEPS", 4)
    found = tutee.fit(
        teacher_folder("vit"), CASES / case / "data", tmp_path / "run", val=0.25, quiet=True, image_size=32
    )
    assert (found["task"], found["scores"]["images"]) == ("segmentation", 2)


def write_coco(root, name="annotations.json"):
    """A 5 x 5 box at (2, 3) as a polygon, and one at (9, 8) as run lengths, plain and compressed."""
    runs = [8 * 16 + 9, *[5, 11] * 4, 5, 256 - (12 * 16 + 14)]
    shapes = [
        [[3, 2, 8, 2, 8, 7, 3, 7]],
        {"size": [16, 16], "counts": runs},
        {"size": [16, 16], "counts": "Y45;0000000W1"},
    ]
    stored = {
        "images": [{"id": 9 - n, "file_name": f"{n}.jpg", "height": 16, "width": 16} for n in range(4)],
        "categories": [{"id": 5, "name": "cat"}, {"id": 1, "name": "dog"}],
        "annotations": [
            {"image_id": 9 - n, "category_id": (5, 1, 1)[n], "segmentation": shape} for n, shape in enumerate(shapes)
        ],
    }
    (write_with_masks(root, [f"images/{n}.jpg" for n in range(4)], {}) / name).write_text(json.dumps(stored))
    return root


def test_cocos_polygons_and_run_lengths(tmp_path):
    found = list(read(write_coco(tmp_path))[1].values())
    expected = [("cat", box(2, 3)), ("dog", box(9, 8)), ("dog", box(9, 8)), ("", box(0, 0, 0))]
    assert np.array_equal(found, [np.where(mask, name, "background") for name, mask in expected])


def test_two_readers_that_disagree_are_a_refusal_that_layout_settles(tmp_path):
    write_with_masks(write_coco(tmp_path), [], {f"masks/{n}.png": box(n, n) for n in range(4)})
    with pytest.raises(tutee.InputError, match=r"--layout (coco|masks)"):
        opened(tmp_path)
    assert read(tmp_path, layout="masks")[0].code.names == ["0", "255"]
    assert read(tmp_path, layout="coco")[0].code.names == ["background", "cat", "dog"]
    assert len(opened(tmp_path, layout="coco").train) == 4
    assert tutee.embed(teacher_folder("vit"), tmp_path, quiet=True)["images"] == 4
    with pytest.raises(tutee.InputError, match="not laid out as --layout yolo"):
        opened(tmp_path, layout="yolo")


@pytest.mark.parametrize(
    "pairs",
    [
        {
            f"images/{part}_{n}.png": f"masks/train_{n}.png" * (part == "train")
            for part in ("train", "test")
            for n in "123"
        },
        {f"images/tile_{x}_0.png": f"masks/tile_{x}_0.png" for x in (1, -1, 2, -2)},
        {f"img_{x}.png": f"mask_{x}.png" for x in (1, -1, 2, -2)},
        {f"images/case{n}_seg{k}.png": f"masks/case{n}_seg{k}.png" for n in "12" for k in "01"},
        {f"patient_{a}/visit_{b}/image.png": f"patient_{a}/visit_{b}/mask.png" for a in "123" for b in "123"},
        {f"{a}_{b}.jpg": f"{a}_{b}_mask.png" for a in "xyz" for b in "xyz"},
        {"images/a/1.jpg": "masks/a/1.png", "images/b/1.jpg": "", "images/a/2.jpg": "masks/a/2.png"},
        {"s1.jpg": "s1_mask.png", "s2.jpg": "s2_mask.png", "": "s1_2_mask.png"},
        {"images/t_1.jpg": "", "images/t_2.jpg": "masks/t_2.png", "": "masks/t_1_0.png"},
    ],
)
def test_each_mask_belongs_to_its_own_picture_and_no_other(tmp_path, pairs):
    write_with_masks(tmp_path, filter(None, pairs), {name: box(3, 3) for name in pairs.values() if name})
    found = {entry.path: entry.mask for entry in opened(tmp_path).entries()}
    assert found == {
        str(tmp_path / name): str(tmp_path / mask) if mask else None for name, mask in pairs.items() if name
    }


@pytest.mark.parametrize(
    ("pictures", "masks", "words"),
    [
        (["images/a/1.jpg", "images/b/1.jpg"], {"masks/1.png": box(1, 1)}, r"a/1\.jpg and .*b/1\.jpg"),
        (["7_img.jpg", "7_sat.jpg"], {"7_mask.png": box(1, 1)}, r"7_img\.jpg and .*7_sat\.jpg"),
        (["images/1.jpg"], {"masks/ann/1.png": box(1, 1, 9), "masks/bob/1.png": box(2, 1, 9)}, "the same pixels"),
    ],
)
def test_names_that_clash_are_refused(tmp_path, pictures, masks, words):
    with pytest.raises(tutee.InputError, match=words):
        opened(write_with_masks(tmp_path, pictures, masks))


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("{}_mask.png", "{}_mask_1.png", ("255", "255")),
        ("masks/{}/a.png", "masks/{}/b.png", ("255", "255")),
        ("masks/{}_leaf.png", "masks/{}_stem.png", ("leaf", "stem")),
        ("{}_mask_leaf.png", "{}_mask_stem.png", ("leaf", "stem")),
        ("masks/cap/{}.png", "masks/label/{}.png", ("cap", "label")),
        ("masks/{}_cup.png", "masks/{}_object.png", ("cup", "object")),
        ("leaf_masks/{}.png", "stem_masks/{}.png", ("leaf", "stem")),
        ("masks/class_1/{}.png", "masks/class_2/{}.png", ("class_1", "class_2")),
    ],
)
def test_several_files_for_one_picture_and_their_table(tmp_path, first, second, names):
    masks = {form.format(n): mask for n in ("p", "q", "r") for form, mask in ((first, box(1, 1)), (second, box(9, 9)))}
    data = write_with_masks(tmp_path / "data", [f"{'images/' * ('/' in first)}{n}.jpg" for n in "pqr"], masks)
    tutee.check(data, table=tmp_path / "t.csv", workers=0)
    for found in (read(data)[1], read(tmp_path / "t.csv")[1]):
        assert [(classes[1, 1], classes[9, 9]) for classes in found.values()] == [names] * 3
