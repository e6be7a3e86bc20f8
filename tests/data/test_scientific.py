"""Deep and many-banded images, from the files to the exported backbone."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import tutee
from tests.support import batches_for, pretrain, resolved_for, teacher_folder, tiny, train_step_for
from tutee.data.images.pixels import PixelFormat


def write_bands(folder, bands=5, dtype="uint16", top=4095, count=16):
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for number in range(count):
        coarse = random.uniform(0.1 * top, top, (6, 7, bands)).repeat(4, 0).repeat(4, 1).astype(dtype)
        layout = {"planarconfig": "contig"} if bands > 1 else {}
        tifffile.imwrite(folder / f"{dtype}-{bands}-{number}.tif", coarse.squeeze(), photometric="minisblack", **layout)
    return folder


@pytest.mark.parametrize(
    ("method", "bands", "dtype", "more"),
    [
        ("dino", 5, "uint16", {"views.preset": "satellite"}),
        ("mae", 5, "uint16", {"views.size": "16x24", "views.eval_crop": 0.8}),
        ("inpaint", 1, "float32", {}),
        ("byol", 5, "uint16", {"data.bands": [4, 0]}),
    ],
)
def test_bands_and_depth_carry_through_to_timm(tmp_path, capsys, monkeypatch, method, bands, dtype, more):
    data = write_bands(tmp_path / "data", bands, dtype)
    pretrain(data, tmp_path / "run", tiny(method, more), quiet=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "image.tif").write_bytes(next(data.iterdir()).read_bytes())
    said, scope = capsys.readouterr().out, {}
    exec(said[said.index("import numpy") :], scope)
    assert scope["model"].patch_embed.proj.in_channels == len(more.get("data.bands", range(bands)))
    model = tutee.load(tmp_path / "run")
    torch.testing.assert_close(scope["features"], model(model.preprocess("image.tif")[None]), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("fast", [True, False])
def test_twelve_bits_in_sixteen_keep_their_contrast(tmp_path, fast):
    resolved = resolved_for(write_bands(tmp_path), tiny("mae", {"runtime.fast": fast}))
    assert resolved.settings.data.range == pytest.approx((410, 4095), abs=30)
    views = next(batches_for(resolved, train_step_for(resolved)))[1].views(slice(None), torch.float32)["image"]
    assert views.std() > 0.2
    assert len(views.unique()) > 4096  # Nothing went through 8 bits.


def test_many_bands_align(tmp_path):
    assert tutee.align(write_bands(tmp_path), settings=tiny("dino"), steps=1)["aligned"]


def test_range_mean_and_deviation_can_be_set(tmp_path):
    data = resolved_for(
        write_bands(tmp_path, 1), tiny("mae", {"data.range": [0, 8190], "data.std": [0.5]})
    ).settings.data
    assert (data.range, data.std, data.mean[0]) == ((0, 8190), (0.5,), pytest.approx(0.275, abs=0.02))


def test_mixed_images_get_a_message_that_names_the_cause(tmp_path):
    write_bands(write_bands(tmp_path / "bands"), 2)
    with pytest.raises(tutee.InputError, match=r"number of channels \(2 in .*, 5 in .*data.bands"):
        resolved_for(tmp_path / "bands", {})
    Image.new("L", (24, 24), 9).save(write_bands(tmp_path / "depths", 1) / "plain.png")
    with pytest.raises(tutee.InputError, match=r"mix uint16 and uint8 .*data.range"):
        resolved_for(tmp_path / "depths", {})
    assert resolved_for(tmp_path / "depths", {"data.range": [0, 4095]}).settings.data.dtype == "uint16"


def test_rgb_weights_start_a_five_band_run(tmp_path):
    settings = {"backbone.init": teacher_folder("vit"), "method.name": "byol", "train.steps": 1}
    pretrain(write_bands(tmp_path / "data"), tmp_path / "run", settings)
    assert tutee.load(tmp_path / "run").backbone.patch_embed.proj.in_channels == 5


@pytest.mark.parametrize("preset", ["microscopy", "satellite", "industrial"])
def test_presets_turn_and_flip_but_keep_colour_and_stay_adjustable(images, preset):
    views = resolved_for(images, {"views.size": 128, "views.preset": preset, "views.vertical_flip": 0.1}).settings.views
    assert (views.quarter_turns, views.hue, views.grey, views.solarise, views.vertical_flip) == (
        True,
        0,
        0,
        (0, 0, 0),
        0.1,
    )


def test_a_no_data_marker_does_not_flatten_the_images(tmp_path):
    for path in write_bands(tmp_path, 1, "float32", 1.0).iterdir():
        tifffile.imwrite(path, np.pad(tifffile.imread(path), 2, constant_values=-9999))
    data = resolved_for(tmp_path, tiny("mae")).settings.data
    assert data.range == pytest.approx((0.1, 1.0), abs=0.02)
    assert PixelFormat.of(data).conform(tutee.read_image(path)).min() == 0


def test_twelve_bit_images_beside_an_eight_bit_run_are_reported(images, tmp_path):
    summary = pretrain(images, tmp_path / "run", tiny("mae"), val=write_bands(tmp_path / "val", 1, count=2), steps=1)
    assert ["nearly black" in reason for reason in summary["skip_reasons"].values()] == [True, True]


def test_init_from_a_run_reads_the_images_as_that_run_did(images, tmp_path):
    data, short = write_bands(tmp_path / "data"), {"method.name": "byol", "train.steps": 1}
    pretrain(data, tmp_path / "deep", short | {"data.range": [0, 20000], "data.bands": [3, 1]})
    settings = resolved_for(data, {"backbone.init": str(tmp_path / "deep")}).settings
    assert (settings.data.range, settings.data.bands, settings.backbone.name) == ((0, 20000), (3, 1), "resnet_mini")
    pretrain(images, tmp_path / "rgb", short)
    assert pretrain(data, tmp_path / "spread", short, init=tmp_path / "rgb")["status"] == "finished"
