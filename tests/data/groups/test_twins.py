"""Images of one thing form a group, and different things do not. The truth is known from how they were made."""

import itertools
import shutil
from importlib import resources

import numpy as np
import pytest
import torch
from PIL import Image

from tests.pictures import picture, save, write_clips
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_split
from tutee.data.groups import candidates, finding
from tutee.data.groups.held_out import draw_groups, independent, split_by_group


def found_groups(root, **given):
    train = open_split(Reading.of({"train": [str(root)], **given}), workers=0).train
    members = {}
    for number, group in enumerate(train.groups().tolist()):
        members.setdefault(group, []).append(train.path(number).rpartition("/")[2])
    return sorted(map(sorted, members.values()))


def true_groups(root):
    """By what precedes the underscore."""
    names = sorted(file.name for file in root.rglob("*_*.*"))
    return sorted(sorted(own) for _, own in itertools.groupby(names, lambda name: name.partition("_")[0] + "_"))


def patches(count):
    """Parts of real photographs that do not overlap."""
    photos = resources.files("tutee.commands.demo") / "photos"
    for number in range(count):
        photo = Image.open(photos / ("chelsea.png", "coffee.png", "ihc.png", "gravel.png")[number % 4]).convert("RGB")
        top, left = divmod(number // 4, 2)
        yield np.array(photo.resize((256, 256)))[128 * top :][:128, 128 * left :][:, :128].astype(float)


def copies(root, random):
    for number, pixels in enumerate(patches(16)):
        file = save(root / f"t{number}_0.png", pixels)
        shutil.copy(file, root / f"t{number}_1.png")
        Image.open(file).resize((77, 90)).save(root / f"t{number}_2.jpg", quality=50)
        save(root / f"t{number}_3.bmp", np.rot90(pixels, number)[:, ::-1])


def exposures(root, random):
    for number, pixels in enumerate(patches(16)):
        for shot, gain in enumerate((0.3, 0.6, 1.0, 1.4)):
            top, left, bottom, right = random.integers(0, 5, 4)
            crop = pixels[top : 128 - bottom, left : 128 - right]
            save(
                root / f"{random.integers(99)}" / f"t{number}_{shot}.jpg", gain * crop + random.normal(0, 2, crop.shape)
            )


def pans(root, random):
    """The first and the last frame share no pixel."""
    for clip in range(5):
        scene = picture(random, 200, grain=20)
        for frame in range(24):
            save(root / f"c{clip}_{frame}.png", scene[:64, 5 * frame :][:, :64] + random.normal(0, 2, (64, 64, 3)))


def cut_into_tiles(side, stride, form):
    def write(root, random):
        for number, pixels in enumerate(patches(12)):
            corners = itertools.product(range(0, 129 - side, stride), repeat=2)
            for place, (top, left) in enumerate(corners):
                name = form.format(top=top, left=left, place=place)
                save(root / "ab"[place % 2] / f"p{number}_{name}.png", pixels[top:, left:][:side, :side])

    return write


def named_after_their_parent(root, random):
    for number, pixels in enumerate(patches(12)):
        image = Image.open(save(root / f"p{number}_a.png", pixels))
        image.rotate(12).save(root / f"p{number}_a_rot12.png")
        image.crop((20, 20, 100, 100)).save(root / f"p{number}_a_crop1.png")


def fixed_camera(root, random):
    background = picture(random, 64, grain=20)
    for number in range(60):
        pixels = background + random.normal(0, 2, background.shape)
        pixels[24:40, 24:40] = picture(random, 16)
        save(root / f"o{number}_0.png", pixels)
    shutil.copy(root / "o7_0.png", root / "o7_1.png")
    save(root / "o9_1.png", 0.7 * np.array(Image.open(root / "o9_0.png")))


def bright_specks(root, random):
    for number in range(60):
        pixels = random.normal(1000, 20, (64, 64))
        pixels[30 + number % 3 :][:2, 30:32] = 30_000
        Image.fromarray(pixels.astype(np.uint16)).save(root / f"s{number}_0.png")


@pytest.mark.parametrize(
    "write",
    [
        copies,
        exposures,
        pans,
        fixed_camera,
        bright_specks,
        named_after_their_parent,
        pytest.param(cut_into_tiles(64, 32, "y{top}_x{left}"), id="overlapping tiles"),
        pytest.param(cut_into_tiles(42, 42, "{top}_{left}"), id="abutting tiles"),
        pytest.param(cut_into_tiles(64, 64, "tile{place}"), id="numbered tiles"),
        pytest.param(lambda root, _: write_clips(root), id="clips"),
        pytest.param(lambda root, _: write_clips(root, grain=0), id="clips without texture"),
        pytest.param(lambda root, _: write_clips(root, clips=2, frames=40), id="two long clips"),
    ],
)
def test_the_groups_are_the_true_ones(tmp_path, write):
    write(tmp_path, np.random.default_rng(0))
    assert found_groups(tmp_path) == true_groups(tmp_path)


def test_the_users_groups_come_first_but_copies_stay_together(tmp_path):
    write_clips(tmp_path, clips=4, frames=2)
    shutil.copy(tmp_path / "a/clip0_0.png", tmp_path / "a/copy.png")
    groups = found_groups(tmp_path, group=r"\w+\.png")
    assert [group for group in groups if group[1:]] == [["clip0_0.png", "copy.png"]]


def test_roboflows_variants_belong_to_their_parent(tmp_path):
    random = np.random.default_rng(0)
    for parent, variant in itertools.product("ab", "01"):
        save(tmp_path / f"{parent}_jpg.rf.{variant * 32}.jpg", picture(random))
    assert found_groups(tmp_path) == true_groups(tmp_path)


def test_twins_are_cached_until_a_file_changes(tmp_path, monkeypatch):
    expected = found_groups(write_clips(tmp_path, clips=4, frames=2))
    with monkeypatch.context() as patch:
        patch.setattr(finding, "read_sketches", None)
        assert found_groups(tmp_path) == expected
    save(tmp_path / "a/clip0_1.png", picture(np.random.default_rng(1), 64))
    assert len(found_groups(tmp_path)) == len(expected) + 1


def test_the_search_of_a_large_set_finds_near_rows(monkeypatch):
    monkeypatch.setattr(candidates, "ALL_PAIRS", 0)
    monkeypatch.setattr(candidates, "_LEAF", 128)
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(1000, 64, generator=generator).repeat(2, 1) + 0.1 * torch.randn(2000, 64, generator=generator)
    pairs = candidates.nearest_pairs(torch.nn.functional.normalize(rows), 3)
    assert len({first for first, second in pairs.tolist() if abs(first - second) == 1000}) > 0.98 * 2000


@pytest.mark.parametrize("seed", range(20))
def test_a_draw_takes_whole_groups_and_leaves_every_class(seed):
    random = np.random.default_rng(seed)
    groups = random.integers(0, 60, 200)
    labels = np.where(random.random(200) < 0.1, random.integers(-1, 4, 200), groups % 4)
    held = draw_groups(groups, labels, random.integers(2**60, size=200).astype(np.uint64), 0.2)
    assert not set(groups[held]) & set(groups[~held])
    assert set(labels[~held]) >= {0, 1, 2, 3} <= set(labels[held])
    assert 0.15 <= held.mean() <= 0.25


def test_a_large_group_counts_for_little():
    assert independent(np.arange(96) // 8) == 12
    assert independent(np.r_[np.zeros(90), 1:11]) == pytest.approx(100**2 / (90**2 + 10))


def test_a_split_by_group_spares_small_classes_and_respects_its_bound():
    groups = np.arange(400) // 2
    labels = np.r_[np.zeros(200, int), np.ones(194, int), np.full(6, 2)]
    keys = np.random.default_rng(0).integers(2**60, size=400).astype(np.uint64)
    train, held_out = split_by_group(groups, keys, share=0.5, labels=labels, at_most=40, smallest_class=10)
    assert sorted([*train, *held_out]) == list(range(400))
    assert not set(groups[train]) & set(groups[held_out])
    assert np.bincount(labels[held_out], minlength=3).tolist() == [20, 18, 0]
    assert len(split_by_group(groups, keys, share=0.25).held_out) == 100
