import pytest

from tests.support import setup_for
from tutee.config import defaults
from tutee.config.recipes import RECIPES
from tutee.config.request import build_request, flatten, parse_assignments
from tutee.engine.setup import Job, open_sources, resolve


def test_layers_override_in_order(tmp_path):
    (tmp_path / "a.toml").write_text("[train]\nsteps = 5\nseed = 1\n[optimizer]\nlr = 1.0\neps = 0.5")
    request = build_request(
        recipe="dino-vit-small", config=tmp_path / "a.toml", lr=2.0, seed=2, settings={"train.seed": 3}
    )
    assert request["train"] == {"steps": 5, "seed": 3, "batch_size": 512}
    assert (request["optimizer"]["lr"], request["optimizer"]["eps"], request["optimizer"]["clip"]) == (2.0, 0.5, 3.0)


def test_assignments_take_toml_or_text():
    parsed = parse_assignments(["a.b=1e-3", "a.c=[1, 2]", "a.d=lars", "a.e=False", "a.f = 192x256"])
    assert parsed == {"a.b": 1e-3, "a.c": [1, 2], "a.d": "lars", "a.e": False, "a.f": "192x256"}


def test_defaults_meet_the_published_recipe_at_imagenet_scale():
    scale = defaults.Scale(
        1_281_167, (224, 224), 512, 250_200, "vit", False, 384, (16, 16), False, False, None, None, False
    )
    sized, published = flatten(defaults.sized_recipe("dino", scale)), flatten(RECIPES["dino-vit-small"]())
    shared = sized.keys() & published.keys()
    assert len(shared) > 12
    assert {name: sized[name] for name in shared} == {name: published[name] for name in shared}


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_resolves(images, name):
    job = Job(build_request(data=images, recipe=name, batch_size=4))
    assert resolve(job, open_sources(job)).settings.views.size == (224, 224)


def test_small_images_get_a_small_backbone_and_larger_sizes_a_larger_one(images):
    small, large = (setup_for(images, settings).settings for settings in ({}, {"views.size": 128}))
    assert (small.backbone.name, small.views.size, large.backbone.name) == ("resnet_mini", (24, 24), "resnet18")
