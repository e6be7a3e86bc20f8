"""Weights from elsewhere give the features that their own library gives."""

import shutil

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import tutee
from tests.support import CPU, final_state, pretrain, resolved_for, skip_without_hub, teacher_folder, tiny, under
from tutee.methods.frozen_teacher import FROZEN_GRID
from tutee.model_io.locate import open_pretrained
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.stage import Context, Network
from tutee.training.networks import build_method

SMALL = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "image_size": 32,
    "patch_size": 8,
}


def saved(model, folder):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    model.eval().save_pretrained(folder)
    return model


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def starting_features(images, init, inputs, method="dino"):
    """Through the student that the run would start with."""
    student = build_method(
        resolved_for(images, {"backbone.init": str(init), "method.name": method, "views.size": inputs.shape[2]})
    ).student
    backbone = Network(stage for stage in student.stages if stage.name.startswith("backbone")).eval()
    return backbone({"x": inputs}, Context(0, 0, np.arange(len(inputs)), CPU))["x"]


@pytest.mark.parametrize(
    ("build", "feature"),
    [
        (lambda: hf.ViTModel(hf.ViTConfig(**SMALL)), lambda out: out.last_hidden_state[:, 0]),
        (lambda: hf.Dinov2Model(hf.Dinov2Config(**SMALL | {"image_size": 56})), lambda out: out.pooler_output),
        (
            lambda: hf.ResNetModel(hf.ResNetConfig(hidden_sizes=[16, 32, 32, 64], depths=[1, 2, 1, 1])),
            lambda out: out.pooler_output.flatten(1),
        ),
    ],
    ids=["vit", "dinov2 at a new size", "resnet"],
)
def test_init_from_a_transformers_folder(images, tmp_path, build, feature):
    source, inputs = saved(build(), tmp_path), torch.randn(2, 3, 32, 32)
    assert relative_error(starting_features(images, tmp_path, inputs, "byol"), feature(source(inputs))) < 1e-3


@pytest.mark.parametrize("number", range(6))
def test_mit_has_segformers_published_shapes(number):
    depths = [[2, 2, 2, 2], [2, 2, 2, 2], [3, 4, 6, 3], [3, 4, 18, 3], [3, 8, 27, 3], [3, 6, 40, 3]][number]
    with torch.device("meta"):
        theirs = hf.SegformerModel(
            hf.SegformerConfig(depths=depths, hidden_sizes=[64, 128, 320, 512] if number else [32, 64, 160, 256])
        )
    ours = Architecture.named(f"mit_b{number}").meta_model
    assert sum(w.numel() for w in ours.parameters()) == sum(w.numel() for w in theirs.parameters())


@pytest.mark.parametrize(
    "config", [{}, {"hidden_sizes": [64, 128, 320, 512], "depths": [3, 4, 6, 3]}], ids=["b0", "b2"]
)
def test_mit_computes_what_segformer_does(tmp_path, config):
    theirs, inputs = saved(hf.SegformerModel(hf.SegformerConfig(**config)), tmp_path), torch.randn(1, 3, 64, 96)
    ours = Architecture.named("mit_b2" if config else "mit_b0").create().eval()
    open_pretrained(tmp_path).load_into(ours)
    for module in (*ours.modules(), *theirs.modules()):
        if isinstance(module, nn.LayerNorm):
            module.eps = 1e-6
    assert relative_error(ours.forward_features(inputs), theirs(inputs).last_hidden_state) < 2e-5


@pytest.mark.parametrize("whole", [True, False], ids=["CLIPModel", "vision tower"])
def test_clip_targets_are_its_projected_patch_features(images, tmp_path, whole):
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    clip = saved(
        hf.CLIPModel(hf.CLIPConfig(vision_config=SMALL, text_config=text, projection_dim=12))
        if whole
        else hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**SMALL, projection_dim=12)),
        tmp_path / "clip",
    )
    settings = tiny("hpm", {"teacher.model": str(tmp_path / "clip"), "views.size": 32, "backbone.args.patch_size": 8})
    method, context, views = (
        build_method(resolved_for(images, settings)),
        Context(0, 0, np.arange(2), CPU),
        torch.rand(2, 3, 32, 32),
    )
    found = method.teacher(method.teacher_input({"image": views}, context), context)[FROZEN_GRID].flatten(1, 2)
    mean, std = (
        torch.tensor(values).view(3, 1, 1)
        for values in (hf.image_utils.OPENAI_CLIP_MEAN, hf.image_utils.OPENAI_CLIP_STD)
    )
    tokens = clip.vision_model((views - mean) / std).last_hidden_state
    torch.testing.assert_close(found, clip.visual_projection(clip.vision_model.post_layernorm(tokens))[:, 1:])
    assert pretrain(images, tmp_path / "run", settings, steps=2)["status"] == "finished"


def test_init_from_an_earlier_run_at_a_new_size(images, tmp_path):
    pretrain(images, tmp_path, tiny("dino"))
    resolved = resolved_for(images, {"backbone.init": str(tmp_path), "views.size": "24x32"})
    weights, before = (
        under("backbone.", build_method(resolved).student.weights()),
        under("teacher.backbone.", final_state(tmp_path)),
    )
    expected = timm.layers.resample_abs_pos_embed(before["pos_embed"], [6, 8], [4, 4])
    torch.testing.assert_close(weights.pop("pos_embed"), expected)
    assert all(torch.equal(weights[name], before[name]) for name in weights)


def test_weights_that_do_not_fit_are_named(images, tmp_path):
    folder = shutil.copytree(teacher_folder("vit"), tmp_path / "model")
    with pytest.raises(tutee.InputError, match=r"missing: blocks\.2\..*of another shape: blocks\.0\."):
        pretrain(images, tmp_path / "run", {}, init=folder, backbone="vit_mini")
    state = load_file(folder / "model.safetensors")
    state["stranger"] = state.pop("norm.bias")
    save_file(state, folder / "model.safetensors")
    with pytest.raises(tutee.InputError, match=r"missing: norm\.bias; unexpected: stranger"):
        tutee.load(folder)


def test_a_teacher_that_would_go_unused_is_refused(images, tmp_path):
    with pytest.raises(tutee.InputError, match="uses no frozen teacher"):
        pretrain(images, tmp_path, tiny("byol", {"teacher.model": "vit"}))


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(tutee.InputError, match=r"no route.*give its folder"):
        tutee.load("facebook/dinov2-small")


@pytest.mark.heavy
def test_init_from_the_real_resnet18(images):
    inputs = torch.randn(2, 3, 64, 64)
    with skip_without_hub():
        found = starting_features(images, "timm/resnet18.a1_in1k", inputs)
    assert (
        relative_error(found, timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()(inputs))
        < 1e-5
    )


@pytest.mark.heavy
@torch.no_grad()
def test_init_from_the_real_mae(images):
    inputs = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with skip_without_hub():
        found = starting_features(images, "facebook/vit-mae-base", inputs, "byol")
    source = hf.ViTMAEModel.from_pretrained("facebook/vit-mae-base", mask_ratio=0.0).eval()
    assert relative_error(found, source(inputs).last_hidden_state[:, 0]) < 1e-3


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["hpm", "distill"])
def test_training_from_the_real_dinov2(images, tmp_path, method):
    settings = tiny(method, {"teacher.model": "facebook/dinov2-small"})
    settings.pop("method.teacher_size", None)
    with skip_without_hub():
        summary = pretrain(images, tmp_path, settings | {"train.steps": 2, "monitor.sample": 4})
    assert 0 < summary["loss"] < 5


def test_a_run_knows_its_init_by_content(images, tmp_path):
    settings = {"method.name": "byol", "train.steps": 1}
    pretrain(images, tmp_path / "run", settings, init=teacher_folder("vit"))
    assert pretrain(images, tmp_path / "run", settings, init=shutil.copytree(teacher_folder("vit"), tmp_path / "moved"))
    with pytest.raises(tutee.InputError, match="other weights for --init"):
        pretrain(images, tmp_path / "run", settings, init=teacher_folder("convnext"))
