import csv
import os
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import tifffile
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import tutee
from tests.support import pretrain, teacher_folder, tiny
from tutee.cli.main import run as command_line
from tutee.commands import embedding_files as embeddings


def read(file):
    if file.suffix == ".npz":
        with np.load(file) as stored:
            return stored["paths"].tolist(), stored["embeddings"]
    if file.suffix == ".parquet":
        table = pyarrow.parquet.read_table(file).to_pydict()
        return table["path"], np.array(table["embedding"], np.float32)
    with file.open(newline="", encoding="utf-8-sig") as text:
        rows = list(csv.reader(text))[1:]
    return [row[0] for row in rows], np.array([row[1:] for row in rows], np.float32)


def test_every_format_holds_the_models_features(run, images, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(embeddings, "_ROWS", 100)
    data = shutil.copytree(images, tmp_path / "data")
    for number in range(260):  # More than one batch.
        shutil.copy(images / f"a/{number % 8 * 3:03d}.png", data / f'c/猫, "{number}".png')
    (data / "a/broken.jpg").write_bytes(b"")
    found = []
    for suffix in ("npz", "parquet", "csv"):
        out = tmp_path / f"new/e.{suffix}"
        assert command_line(["embed", str(run), str(data), "--out", str(out)]) == 0
        assert "broken.jpg: empty file" in capsys.readouterr().out
        found.append(read(out))
        assert found[-1][0] == found[0][0]
        np.testing.assert_array_equal(found[-1][1], found[0][1])
    paths, features = found[0]
    model = tutee.load(run)
    assert len(paths) == 284
    with torch.no_grad():
        np.testing.assert_allclose(features, model(torch.stack([model.preprocess(path) for path in paths])), atol=1e-5)


@pytest.mark.parametrize("folder", ["=SUM(1+1)", "+1", "-2", "@x", "\t=1"])
def test_a_spreadsheet_finds_no_formula(run, images, tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(images / "a", folder)
    tutee.embed(run, folder, "e.csv")
    paths = read(tmp_path / "e.csv")[0]
    assert paths and all(path.startswith("./") and os.path.isfile(path) for path in paths)


def test_a_failure_leaves_the_old_file_and_the_data(run, images, tmp_path):
    (listing := tmp_path / "list.csv").write_text(text := f"{images}/a/000.png\n")
    with pytest.raises(tutee.InputError, match="part of the data"):
        tutee.embed(run, listing, listing, overwrite=True)
    tifffile.imwrite(
        tmp_path / "bands.tif", np.ones((9, 9, 5), np.uint8), photometric="minisblack", planarconfig="contig"
    )
    with pytest.raises(tutee.InputError, match="is not an output of `tutee embed`"):
        tutee.embed(run, images, listing)
    (old := tmp_path / "old.npz").write_text(text)
    with pytest.raises(tutee.InputError, match="has 5 channels"):
        tutee.embed(run, tmp_path, old, overwrite=True)
    with pytest.raises(tutee.InputError, match="must end in"):
        tutee.embed(run, images, tmp_path / "e.npy")
    assert listing.read_text() == old.read_text() == text
    assert sorted(os.listdir(tmp_path)) == ["bands.tif", "list.csv", "old.npz"]


def test_dim_deep_images_need_their_range(run, images, tmp_path):
    pixels = tutee.read_image(images / "a/000.png")
    tifffile.imwrite(tmp_path / "12-bit.tif", pixels.astype(np.uint16) * 16)
    with pytest.raises(tutee.InputError, match=r"data\.range"):
        tutee.embed(run, tmp_path, tmp_path / "e.npz")
    tutee.embed(run, tmp_path, tmp_path / "e.npz", settings={"data.range": [0, 255 * 16]})
    model = tutee.load(run)
    np.testing.assert_allclose(read(tmp_path / "e.npz")[1], model(model.preprocess(pixels)[None]).detach(), atol=1e-5)


def test_a_run_on_tiles_embeds_tiles(images, tmp_path):
    pretrain(images, tmp_path / "run", tiny("byol", {"data.tile": 16, "train.steps": 1}))
    assert tutee.embed(tmp_path / "run", images / "a", tmp_path / "e.npz")["images"] == 8 * 4
    assert read(tmp_path / "e.npz")[0][1].endswith("000.png#0,12")


def test_single_files_and_broken_weights(run, images, tmp_path):
    files = [str(images / "b/001.png"), str(images / "a/000.png")]
    tutee.embed(run, files, tmp_path / "e.npz")
    assert read(tmp_path / "e.npz")[0] == files
    weights = shutil.copytree(run / "backbone", tmp_path / "nan") / "model.safetensors"
    save_file({name: x * torch.nan for name, x in load_file(weights).items()}, weights)
    with pytest.raises(tutee.TrainingError, match="not finite"):
        tutee.embed(weights.parent, files, tmp_path / "e.npz")


@torch.no_grad()
def test_another_image_size_gives_timms_features_at_that_size(run, images, tmp_path):
    assert command_line(["embed", str(run), str(images), "--out", str(tmp_path / "e.npz"), "--image-size", "32"]) == 0
    paths, features = read(tmp_path / "e.npz")
    model = timm.create_model(f"local-dir:{run}/backbone", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"input_size": (3, 32, 32)})
    np.testing.assert_allclose(features, model(torch.stack([transform(Image.open(p)) for p in paths])), atol=1e-4)


@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_patches_are_timms_in_a_file_and_in_arrays(images, tmp_path, family):
    folder = teacher_folder(family)
    found = tutee.embed(folder, images, patches=True, quiet=True)
    tutee.embed(folder, images, tmp_path / "e.npz", patches=True, quiet=True)
    with np.load(tmp_path / "e.npz") as stored:
        assert all(np.array_equal(stored[name], found[name]) for name in ("paths", "embeddings", "patches"))
    model = tutee.load(folder)
    image = model.preprocess(found["paths"][5])[None]
    (grid,) = model.backbone.forward_intermediates(image, 1, norm=True, intermediates_only=True)
    np.testing.assert_allclose(found["patches"][5], grid[0].permute(1, 2, 0).detach(), atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(found["embeddings"][5], model(image)[0].detach(), atol=1e-4, rtol=1e-4)
    with pytest.raises(tutee.InputError, match="npz"):
        tutee.embed(folder, images, tmp_path / "e.csv", patches=True)
