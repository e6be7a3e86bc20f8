"""A picture becomes the tensor that the model's own library makes of it."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

import tutee
from tests.model_io.test_pretrained import SMALL, relative_error
from tests.pictures import picture, write_classes
from tests.support import teacher_folder
from tutee.model_io.transformers_names import FAMILIES

STAGES = {"depths": [1] * 4, "hidden_sizes": [8, 16, 24, 32]}
MODELS = {
    "vit": ("ViT", SMALL),
    "vit_mae": ("ViTMAE", SMALL),
    "dinov2": ("Dinov2", SMALL),
    "dinov2_with_registers": ("Dinov2WithRegisters", SMALL),
    "dinov3_vit": ("DINOv3ViT", SMALL | {"num_register_tokens": 4}),
    "siglip_vision_model": ("SiglipVision", SMALL),
    "clip_vision_model": ("CLIPVision", SMALL),
    "segformer": ("Segformer", STAGES | {"num_attention_heads": [1] * 4}),
    "resnet": ("ResNet", STAGES | {"layer_type": "bottleneck"}),
}
SQUARE = {"height": 64, "width": 64}
PICTURES = [
    Image.fromarray(picture(np.random.default_rng(0), 500, grain=12).clip(0, 255).astype(np.uint8)[:height, :width])
    for height, width in ((301, 450), (433, 290))
]


def saved(folder, family, processor, stored):
    name, config = MODELS[family]
    getattr(hf, f"{name}Model")(getattr(hf, f"{name}Config")(**config)).save_pretrained(folder)
    stored = {"image_processor_type": f"{processor}ImageProcessor"} | stored
    (folder / "preprocessor_config.json").write_text(json.dumps(stored))
    return folder


def assert_as_the_library(folder):
    ours, theirs = tutee.load(folder), hf.AutoImageProcessor.from_pretrained(folder)
    for image in PICTURES:
        expected = theirs(image, return_tensors="pt").pixel_values[0]
        assert (found := ours.preprocess(image)).shape == expected.shape
        assert relative_error(found, expected) < 0.02  # The two resize in 8 bits, and round differently.


def test_every_family_is_tested():
    assert MODELS.keys() | {"siglip", "clip"} == FAMILIES.keys()


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(
    "stored",
    [{}, {"rescale_factor": 1 / 127.5}, {"do_normalize": False}, {"resample": 2}, {"resample": 3}],
    ids=str,
)
def test_each_family_with_its_own_processor(tmp_path, family, stored):
    processor = FAMILIES[family].processor
    assert processor in str(IMAGE_PROCESSOR_MAPPING_NAMES.get(family.removesuffix("_vision_model"), "Bit"))
    assert_as_the_library(saved(tmp_path, family, processor, stored))


@pytest.mark.parametrize(
    ("family", "processor", "stored"),
    [
        ("vit", "DeiT", {}),
        ("vit", "DeiT", {"size": 72, "crop_size": 64}),
        ("vit", "DeiT", {"size": SQUARE, "do_center_crop": False}),
        ("vit", "ViT", {"size": 64}),
        ("vit", "ViT", {"do_rescale": False}),
        ("vit", "ViT", {"image_mean": 0, "image_std": 1}),
        ("vit", "ViT", {"image_mean": [0.4], "image_std": [0.2]}),
        ("dinov2", "Bit", {"size": 64, "crop_size": 64, "default_to_square": True}),
        ("vit", "ViT", {"size": {"height": 48, "width": 64}}),
        ("dinov2", "Bit", {"size": {"shortest_edge": 73}, "crop_size": SQUARE}),
        ("dinov2", "Bit", {"size": {"height": 80, "width": 80}, "crop_size": SQUARE}),
        ("clip_vision_model", "CLIP", {"size": 64, "crop_size": 64}),
        ("segformer", "Segformer", {"size": 64}),
        ("resnet", "ConvNext", {"size": 224, "crop_pct": 0.9}),
        ("resnet", "ConvNext", {"size": {"shortest_edge": 383}}),
        ("resnet", "ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.875}),
    ],
    ids=str,
)
def test_sizes_and_crops(tmp_path, family, processor, stored):
    assert_as_the_library(saved(tmp_path, family, processor, stored))


def test_an_export_is_read_back_as_transformers_reads_it(run, tmp_path):
    tutee.export(run, tmp_path / "hf", format="hf")
    assert_as_the_library(tmp_path / "hf")


def test_a_processor_that_cannot_be_followed_is_refused(tmp_path):
    with pytest.raises(tutee.InputError, match="DonutImageProcessor"):
        tutee.load(saved(tmp_path, "vit", "Donut", {}))


def test_a_fit_on_timms_own_folder_loads_in_timm_with_its_head(tmp_path, monkeypatch):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path / "model", safe_serialization=True)
    monkeypatch.setattr("tutee.tasks.classes.readings._better", lambda simple, other: simple)  # The pooled reading.
    tutee.fit(tmp_path / "model", write_classes(tmp_path / "data"), run := tmp_path / "run", quiet=True, image_size=32)
    tutee.export(run, tmp_path / "exported")
    ours = tutee.load(run)
    for folder in (run / "backbone", tmp_path / "exported"):
        theirs = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        found = theirs(ours.preprocess(PICTURES[0])[None])[0].softmax(0).detach()
        np.testing.assert_allclose(found, list(ours.predict(PICTURES[0])["probabilities"].values()), atol=1e-3)


def test_a_model_that_its_library_loads_otherwise_is_not_reported_as_written(tmp_path, monkeypatch):
    def with_another_head(name, **options):
        model = create(name, **options)
        if name.startswith("local-dir:"):
            torch.nn.init.normal_(model.get_classifier().weight)
        return model

    create, start = timm.create_model, teacher_folder("vit")
    monkeypatch.setattr(timm, "create_model", with_another_head)
    with pytest.raises(tutee.TrainingError):
        tutee.fit(start, write_classes(tmp_path / "data"), tmp_path / "run", quiet=True, workers=0)
    assert not (tmp_path / "run").exists()
