import json
import os

import numpy as np
import pytest
import torch
from PIL import Image

import tutee
from tests.support import MIT, RESNET, pretrain, tiny
from tutee.commands import export
from tutee.data.images.pixels import PixelFormat
from tutee.data.preprocess import Preprocessing
from tutee.model_io.locate import open_pretrained
from tutee.model_io.timm_folder import write_timm_folder
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import fitted


def follow_usage(run, images, out, kind, monkeypatch):
    """Run the printed code on a picture, and compare with tutee's own features."""
    image = Image.open(images / "a/000.png").resize((64, 64))
    monkeypatch.chdir(out.parent)
    image.save("image.png")
    model = tutee.load(run)
    names = {"image": image, "images": model.preprocess(image)[None].numpy()}
    exec(tutee.export(run, out, format=kind)["usage"], names)
    with torch.no_grad():
        expected = model(model.preprocess(image)[None])
        assert (torch.as_tensor(names["features"]) - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize("kind", ["timm", pytest.param("hf", marks=pytest.mark.heavy)])
def test_the_printed_code_gives_the_runs_features(run, images, tmp_path, monkeypatch, kind):
    follow_usage(run, images, tmp_path / "out", kind, monkeypatch)
    card = (tmp_path / "out/README.md").read_text()
    assert "byol on 24 images" in card and "/tmp" not in card and str(run.parent) not in card


@pytest.mark.heavy
def test_mit_becomes_a_segformer(images, tmp_path, monkeypatch):
    pretrain(images, tmp_path / "run", tiny("byol", MIT, {"train.steps": 1}))
    follow_usage(tmp_path / "run", images, tmp_path / "out", "hf", monkeypatch)
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "segformer"


@pytest.mark.heavy
def test_onnx_carries_its_preprocessing_and_takes_any_batch(run, images, tmp_path, monkeypatch):
    import onnxruntime

    follow_usage(run, images, out := tmp_path / "model.onnx", "onnx", monkeypatch)
    session = onnxruntime.InferenceSession(out)
    about = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert about["mean"] == list(open_pretrained(run).preprocessing.mean)
    assert session.run(None, {"images": np.zeros((7, *about["input_size"]), np.float32)})[0].shape == (7, 16)
    assert b"site-packages" not in out.read_bytes()


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["timm", "hf"])
def test_layer_scale_and_deep_bands_travel(tmp_path, kind):
    args = {"embed_dim": 12, "depth": 2, "patch_size": 4, "init_values": 0.3, "no_embed_class": True}
    architecture = fitted(Architecture("vit_tiny_patch16_224", args), (8, 12), 5)
    preprocessing = Preprocessing((8, 12), (0.3,) * 5, (0.2,) * 5, pixel_format=PixelFormat(5, "uint16", (100, 4000)))
    write_timm_folder(tmp_path, architecture, architecture.create().state_dict(), preprocessing)
    found = tutee.export(tmp_path, tmp_path / "out", format=kind)
    assert found["error"] < 1e-5
    if kind == "hf":
        exec(found["usage"], names := {"image": np.full((9, 13, 5), 900, np.uint16)})
        model = tutee.load(tmp_path)
        torch.testing.assert_close(names["features"], model(model.preprocess(names["image"])[None]), atol=1e-3, rtol=0)
    assert open_pretrained(tmp_path / "out").preprocessing.pixel_format == preprocessing.pixel_format


def test_an_export_that_differs_is_not_kept(run, tmp_path, monkeypatch):
    def faulty(folder, architecture, state, preprocessing):
        write_timm_folder(folder, architecture, state | {"norm.weight": 1.01 * state["norm.weight"]}, preprocessing)

    monkeypatch.setattr(export, "write_timm_folder", faulty)
    with pytest.raises(tutee.TrainingError, match="differs"):
        tutee.export(run, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_what_cannot_work_is_refused(run, images, tmp_path):
    with pytest.raises(tutee.InputError, match="which this command reads"):
        tutee.export(run, run)
    pretrain(images, tmp_path / "run", tiny("byol", RESNET, {"train.steps": 1}))
    with pytest.raises(tutee.InputError, match="is a ResNet; use timm or onnx"):
        tutee.export(tmp_path / "run", tmp_path / "out", format="hf")
    assert not (tmp_path / "out").exists()


def test_an_empty_folder_is_filled_where_it_stands(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tutee.export(run, ".")
    assert sorted(os.listdir()) == [".tutee", "README.md", "config.json", "model.safetensors"]
