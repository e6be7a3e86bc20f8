"""What counts as black and white in deep files."""

import numpy as np
import pytest
import tifffile
import timm
import torch

import tutee
from tests.support import teacher_folder


def written(folder, make, count=40, dtype=np.uint16):
    random = np.random.default_rng(0)
    for number in range(count):
        (folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / "ab"[number % 2] / f"{number}.tif", make(random, number).astype(dtype))
    return folder


def measured(folder):
    return tutee.check(folder, quiet=True, workers=0)["settings"]["range"]


def with_defects(every, side=3):
    def make(random, number):
        pixels = random.normal(1000, 20, (128, 128))
        if number % every == 1:
            top, left = random.integers(4, 120, 2)
            pixels[top : top + side, left : left + side] = 30000
        return pixels

    return make


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize(("every", "side"), [(2, 3), (2, 1), (40, 2)])
def test_small_bright_defects_are_not_clipped(tmp_path, dtype, every, side):
    assert measured(written(tmp_path, with_defects(every, side), dtype=dtype))[1] == 30000


def test_a_classifier_sees_them_as_with_the_range_given(tmp_path):
    data, options = written(tmp_path / "data", with_defects(2), 80), {"val": 0.3, "quiet": True, "image_size": 128}
    torch.manual_seed(0)
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path / "model", safe_serialization=True)
    default, control = (
        tutee.fit(tmp_path / "model", data, tmp_path / name, settings=settings, **options)["scores"]["accuracy"]
        for name, settings in (("default", {}), ("control", {"data.range": [0, 30000]}))
    )
    assert default >= control - 0.1 >= 0.8


@pytest.mark.parametrize("stuck", [False, True])
def test_twelve_bits_keep_their_contrast(tmp_path, stuck):
    def make(random, _):
        pixels = random.integers(0, 4096, (64, 64))
        pixels[5, 7] = 65535 if stuck else 0
        return pixels

    black, white = measured(written(tmp_path, make))
    assert black == 0 and 4000 < white <= 4095


def test_a_loaded_model_refuses_what_it_would_see_as_black(images, tmp_path):
    tutee.fit(teacher_folder("vit"), images, tmp_path, quiet=True, workers=0)
    model, pixels = tutee.load(tmp_path), tutee.read_image(images / "a/000.png")
    assert model.predict(pixels.astype(np.uint16) * 257)["prediction"] == model.predict(pixels)["prediction"]
    for call in (model.predict, model.preprocess):
        with pytest.raises(tutee.InputError, match="nearly black"):
            call(pixels.astype(np.uint16) * 16)


@pytest.mark.parametrize(("side", "value", "moving"), [(24, 65535, True), (1, 30000, False)])
def test_saturated_defects_and_those_in_one_place_stay_apart_from_the_background(tmp_path, side, value, moving):
    def make(random, number):
        pixels, corner = random.integers(900, 1100, (128, 128)), number * moving + 4
        pixels[corner : corner + side, corner : corner + side] = value if number % 2 else 1000
        return pixels

    black, white = measured(written(tmp_path, make))
    assert (1099 - black) / (white - black) <= 0.5
