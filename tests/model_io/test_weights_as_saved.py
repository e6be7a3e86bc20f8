"""Weights as people have them, against the features of the library that saved them."""

import json
import os
import shutil

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError

import tutee
from tests.support import FIXTURES, pretrain, tiny
from tutee.model_io.locate import open_pretrained

CASES = FIXTURES / "failing"
TINY = {"img_size": 32, "patch_size": 16, "embed_dim": 16, "depth": 1, "num_heads": 2}
FILES = {
    "w_bare_safetensors/model.safetensors": {"name": "vit_small_patch16_224", "args": TINY},
    "w_dino_checkpoint/model.pth": {"name": "vit_small_patch16_224", "args": TINY},
    "w_dinov2_pth/model.pth": {"name": "vit_small_patch14_dinov2", "args": TINY},
    "w_torchvision_pth/model.pth": {"name": "resnet18", "args": {"layers": [1] * 4, "channels": [8] * 4}},
}
FOLDERS = sorted(f"{path.parent.name}/model" for path in CASES.glob("w_*/model"))
pytestmark = pytest.mark.filterwarnings("ignore:.*(no image processor|is read as)")


def assert_near(actual, expected):
    assert (actual - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.parametrize("case", [*FILES, *FOLDERS])
def test_a_model_gives_its_sources_features_and_continues(case, images, tmp_path):
    inputs, expected = (torch.from_numpy(np.load((CASES / case).with_name(f"{n}.npy"))) for n in ("input", "expected"))
    assert_near(open_pretrained(CASES / case, FILES.get(case)).create()(inputs), expected)
    named = {f"backbone.{key}": value for key, value in FILES.get(case, {}).items()}
    settings = {"runtime.workers": 0, "monitor.report": False, "monitor.select": False, "views.size": 32} | named
    pretrain(images, tmp_path / "run", settings, method="simclr", init=CASES / case, steps=1, lr=0)
    assert_near(timm.create_model(f"local-dir:{tmp_path}/run/backbone", pretrained=True).eval()(inputs), expected)


def test_a_file_teaches_and_embeds(images, tmp_path):
    file, named = CASES / "w_dinov2_pth/model.pth", {"backbone.name": "vit_small_patch14_dinov2", "backbone.args": TINY}
    settings = tiny("distill", named | {"teacher.model": str(file), "views.size": 32, "train.steps": 1})
    assert pretrain(images, tmp_path / "run", settings)["status"] == "finished"
    assert tutee.embed(file, images, tmp_path / "out.npz", settings=named, workers=0)["width"] == 16
    with pytest.raises(tutee.InputError, match="--backbone"):
        tutee.load(file)
    with pytest.raises(tutee.InputError, match="do not fit"):
        tutee.load(f"{file}@vit_tiny_patch16_224")


def _lightning(model):
    state = {f"backbone.{key}": x for key, x in torch.nn.Sequential(*list(model.children())[:-1]).state_dict().items()}
    other = {key.replace("backbone", "backbone_momentum"): x * 0 for key, x in state.items()}
    return {"state_dict": other | state | {"head.0.weight": torch.ones(1)}, "best": np.float64(1)}


def _mae(model):
    return {"model": model.state_dict() | {"mask_token": torch.ones(1), "decoder_blocks.0.norm1.weight": torch.ones(1)}}


@pytest.mark.parametrize(
    ("build", "save"),
    [
        (torchvision.models.resnet18, _lightning),
        (torchvision.models.resnet18, lambda model: {f"module.{key}": x for key, x in model.state_dict().items()}),
        (lambda: timm.create_model("vit_tiny_patch16_224", img_size=64, num_classes=0), _mae),
    ],
)
def test_the_architecture_is_inferred_where_the_shapes_settle_it(build, save, tmp_path):
    torch.save(save(model := build().eval()), tmp_path / "last.ckpt")
    model.fc, inputs = torch.nn.Identity(), torch.randn(1, 3, 64, 64)
    with pytest.warns(UserWarning, match="does not state its normalisation"):
        assert_near(tutee.load(tmp_path / "last.ckpt")(inputs), model(inputs))


def test_a_key_that_does_not_match_is_an_error(tmp_path):
    state = torch.load(CASES / "w_torchvision_pth/model.pth") | {"layer1.0.extra.weight": torch.ones(1)}
    torch.save(state, tmp_path / "model.pth")
    with pytest.raises(tutee.InputError, match=r"unexpected: layer1\.0\.extra"):
        open_pretrained(tmp_path / "model.pth", FILES["w_torchvision_pth/model.pth"])


def test_no_code_of_a_checkpoint_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    torch.save({"extra": MakesAFolder()}, tmp_path / "model.pth")
    with pytest.raises(tutee.InputError, match="runs no code"):
        tutee.load(tmp_path / "model.pth")
    assert not (tmp_path / "made").exists()


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4, "image_size": 32}


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("Dinov2", {}, {}),
        ("Dinov2WithRegisters", {"num_register_tokens": 2}, {}),
        ("Dinov2WithRegisters", {"num_register_tokens": 2, "use_swiglu_ffn": True}, {}),
        (
            "DINOv3ViT",
            {"num_register_tokens": 2, "intermediate_size": 40, "use_gated_mlp": True, "hidden_act": "silu"},
            {},
        ),
        ("SiglipVision", {"intermediate_size": 43}, {"interpolate_pos_encoding": True}),
    ],
)
def test_any_input_size_gives_transformers_features(family, config, options, tmp_path):
    torch.manual_seed(0)
    theirs = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**SMALL, **config)).eval()
    for weight in theirs.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"height": 20, "width": 20}, "crop_size": 20}')
    ours = tutee.load(tmp_path)
    for size in ((8, 8), (20, 20), (32, 32), (12, 40)):
        assert_near(ours(inputs := torch.randn(2, 3, *size)), theirs(inputs, **options).pooler_output)


def test_the_image_processor_is_honoured(tmp_path):
    def moments(folder):
        return tuple(getattr(open_pretrained(folder).preprocessing, name)[0] for name in ("mean", "std"))

    assert moments(CASES / "w_hf_clip_processor/model") == (0.3, 0.1)
    folder = shutil.copytree(CASES / "w_hf_vit_no_processor/model", tmp_path / "model")
    assert moments(folder) == (0.5, 0.5)
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_normalize": False, "image_mean": [0.4] * 3}))
    assert moments(folder) == (0, 1)


def test_a_revision_is_asked_for_and_a_silent_hub_changes_no_preprocessing(monkeypatch):
    asked = set()

    def from_the_cache(name, file, revision):
        asked.add((name, revision))
        if not (path := CASES / "w_hf_vit_no_processor/model" / file).is_file():
            raise LocalEntryNotFoundError("offline")
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", from_the_cache)
    with pytest.raises(tutee.InputError, match=r"preprocessor_config\.json .*could not be downloaded"):
        tutee.load("nobody/model@v2")
    assert asked == {("nobody/model", "v2")}


@pytest.mark.parametrize("family", ["vit", "convnext"])
def test_torchvisions_own_vit_and_convnext(tmp_path, family):
    if family == "vit":
        theirs, backbone = (
            torchvision.models.VisionTransformer(32, 16, 1, 2, 16, 64),
            {"name": "vit_small_patch16_224", "args": TINY},
        )
    else:
        stages = [torchvision.models.convnext.CNBlockConfig(8, out, 1) for out in (8, 8, 8, None)]
        theirs = torchvision.models.ConvNeXt(stages, layer_scale=0.5)
        backbone = {"name": "convnext_tiny", "args": {"dims": [8] * 4, "depths": [1] * 4}}
    torch.save(theirs.state_dict(), tmp_path / "model.pth")
    (theirs.heads if family == "vit" else theirs.classifier)[-1] = torch.nn.Identity()
    images = torch.randn(2, 3, 32, 32)
    ours = open_pretrained(tmp_path / "model.pth", backbone).create()
    torch.testing.assert_close(ours(images), theirs.eval()(images), atol=1e-4, rtol=1e-4)


def test_lightnings_settings_are_passed_over_without_importing_them(tmp_path, monkeypatch):
    from lightning_fabric.utilities.data import AttributeDict

    state = {f"backbone.{name}": x for name, x in torch.load(CASES / "w_torchvision_pth/model.pth").items()}
    stored = {"state_dict": state, "hyper_parameters": AttributeDict(lr=0.1), "random": np.arange(3)}
    torch.save(stored, tmp_path / "last.ckpt")
    monkeypatch.setattr(AttributeDict, "__setitem__", None)
    opened = open_pretrained(tmp_path / "last.ckpt", FILES["w_torchvision_pth/model.pth"])
    assert torch.equal(opened.state["conv1.weight"], state["backbone.conv1.weight"])
