import json

import pytest

import tutee
from tests.support import pretrain, resolved_for, tiny
from tutee.config.defaults import Scale, sized_recipe
from tutee.config.settings import Settings
from tutee.config.tables import flatten, merge, validate
from tutee.methods import METHODS, recipes
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import adaptor_for, has_batch_norm
from tutee.training.inputs import open_inputs
from tutee.training.request import TrainingRequest
from tutee.training.resolve import resolve

IMAGENET = 1_281_167


def whole(method, table):
    """Every setting, with the base values filled in."""
    data = {"channels": 1, "mean": [0.5], "std": [0.5]}
    settings = validate(Settings, merge({"method": {}}, table, {"data": data})).table()
    return flatten(settings | {"method": method.options_from(settings["method"]).model_dump(mode="json")})


@pytest.mark.parametrize("name", [name for name in recipes() if name != "dinov2-long"])
def test_defaults_meet_the_published_recipe_at_imagenet_scale(name):
    published = recipes()[name]
    method, train = METHODS[published["method"]["name"]], published["train"]
    model = Architecture.named(published["backbone"]["name"]).meta_model
    scale = Scale(
        images=IMAGENET,
        size=(224, 224),
        batch_size=train["batch_size"],
        steps=max(100_000, train.get("steps") or train["epochs"] * (IMAGENET // train["batch_size"])),
        family=adaptor_for(model).family,
        batch_norm=has_batch_norm(model),
        width=model.num_features,
        multiple=adaptor_for(model).multiple(model),
        one_size=False,
        pretrained=False,
        options={},
        optimizer=None,
        frozen_teacher=False,
    )
    backbone = {key: value for key, value in published["backbone"].items() if key in ("name", "args")}
    given = {"backbone": backbone, "train": train, "views": {"size": (224, 224)}}
    sized = merge(sized_recipe(method.defaults(scale), scale), given)
    ours, theirs = whole(method, sized), whole(method, merge(sized, published))
    # A recipe warms up for a number of epochs, and the defaults for a share of any run. They also show the whole image.
    assert {key for key in theirs if ours[key] != theirs[key]} <= {"optimizer.warmup", "views.fit", "views.eval_crop"}
    assert len(flatten(published)) > 12


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_resolves(images, name):
    request = TrainingRequest.of(images, recipe=name, batch_size=4)
    assert resolve(request, open_inputs(request)).settings.views.size == (224, 224)


@pytest.mark.parametrize(
    ("method", "small", "large"),
    [
        *((name, "resnet_mini", "resnet18") for name in ("dino", "byol", "moco", "simclr", "distill")),
        *((name, "vit_mini", "vit_small_patch16_224") for name in ("mae", "hpm")),
        ("inpaint", "vit_mini", "mit_b0"),
    ],
)
def test_small_images_get_a_small_backbone_and_larger_sizes_a_larger_one(images, method, small, large):
    found = [resolved_for(images, {"method.name": method} | size).settings for size in ({}, {"views.size": 128})]
    assert (found[0].backbone.name, found[0].views.size, found[1].backbone.name) == (small, (24, 24), large)


@pytest.mark.parametrize(
    ("method", "setting", "value"),
    [
        *((name, "views.local_crops", 2) for name in ("byol", "moco", "mae", "hpm", "inpaint", "distill")),
        ("byol", "views.local_size", 8),
        ("mae", "teacher.momentum", 0.5),
        ("distill", "teacher.ramp", "linear"),
        ("mae-ema", "method.normalise_pixels", False),
        ("inpaint", "method.decoder_dim", 8),
        ("dino", "method.temperature_warmup_epochs", 2),
    ],
)
def test_a_setting_that_the_method_would_ignore_is_refused(images, method, setting, value):
    with pytest.raises(tutee.InputError, match=f"does not use {setting}"):
        pretrain(images, None, tiny(method, {setting: value}), dry_run=True)


def test_a_run_that_was_stored_with_an_ignored_setting_still_resumes_and_repeats(images, tmp_path, capsys):
    def interrupt(row):
        if row["step"] == 3:
            raise KeyboardInterrupt

    run, settings = tmp_path / "run", tiny("byol", {"checkpoint.every": 2, "views.local_crops": 0})
    with pytest.raises(KeyboardInterrupt):
        pretrain(images, run, settings, callback=interrupt)
    (run / "config.toml").write_text((run / "config.toml").read_text().replace("local_crops = 0", "local_crops = 2"))
    assert json.loads((run / "run.json").read_text())["request"]["views"]["local_crops"] == 0
    assert pretrain(images, run, settings | {"views.local_crops": 2})["status"] == "finished"
    assert (
        pretrain(None, None, None, config=run / "config.toml", dry_run=True, quiet=False)["views"]["local_crops"] == 2
    )
    assert "Warning: byol with these settings does not use views.local_crops" in capsys.readouterr().out
