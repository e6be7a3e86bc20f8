"""The one extractor, against timm itself."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tutee
from tests.support import CPU, teacher_folder
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_images
from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet
from tutee.features.extractor import Extractor
from tutee.features.network import FeatureSpec
from tutee.features.placement import Placement
from tutee.model_io.locate import open_pretrained
from tutee.system.devices import inferring_in

HERE = Placement((CPU,))


def crops_for(backbone, folder):
    source = open_images(Reading(train=str(folder))).source
    return CropSet(source, np.arange(len(source)), backbone.preprocessing)


def inputs_of(crops):
    return crops.preprocessing.inputs(torch.cat([batch.pixels for batch in crops]), torch.zeros(1))


@pytest.fixture
def vit():
    return Backbone(open_pretrained(teacher_folder("vit")))


@torch.no_grad()
def test_features_from_any_depths_are_timms_intermediates(vit, images):
    crops = crops_for(vit, images)
    inputs = inputs_of(crops)
    (grid,) = vit.module.forward_intermediates(inputs, indices=[0], intermediates_only=True)
    grid = F.layer_norm(grid.permute(0, 2, 3, 1), grid.shape[1:2])

    depths = ("backbone.blocks.0",)
    pooled = Extractor(vit, HERE, FeatureSpec("pooled", depths)).table(crops).values
    torch.testing.assert_close(pooled, torch.cat([grid.mean((1, 2)), vit.module(inputs)], 1), atol=1e-4, rtol=1e-4)
    ((_, (dense, _)),) = Extractor(vit, HERE, FeatureSpec("dense", depths)).stream(crops)
    torch.testing.assert_close(dense, grid, atol=1e-4, rtol=1e-4)


def test_a_depth_that_the_backbone_lacks_is_refused(vit, images):
    with pytest.raises(tutee.InputError, match="unknown depth"):
        Extractor(vit, HERE, FeatureSpec("pooled", ("backbone.blocks.99",))).table(crops_for(vit, images))


def test_the_cache_answers_without_the_model_and_only_for_the_same_model_and_input(vit, images, monkeypatch, tmp_path):
    monkeypatch.setenv("TUTEE_CACHE", str(tmp_path))
    first = Extractor(vit, HERE, cached=True).table(crops_for(vit, images)).values
    torch.testing.assert_close(first, Extractor(vit, HERE).table(crops_for(vit, images)).values.half().float())

    other_weights = Backbone.of_module("other", vit.architecture, vit.weights.create(), vit.preprocessing)
    with torch.no_grad():
        other_weights.module.norm.bias += 1
    other_mean = Backbone(vit.weights, replace(vit.preprocessing, mean=(0, 0, 0)))
    for other in (other_weights, other_mean):
        assert not torch.equal(first, Extractor(other, HERE, cached=True).table(crops_for(other, images)).values)

    again = Backbone(vit.weights)
    monkeypatch.setattr(type(vit.weights), "create", None)
    assert torch.equal(first, Extractor(again, HERE, cached=True).table(crops_for(again, images)).values)


def test_features_that_are_not_finite_are_refused(vit, images):
    with torch.no_grad():
        vit.module.norm.bias[0] = torch.nan
    with pytest.raises(tutee.TrainingError, match="not finite"):
        Extractor(vit, HERE).table(crops_for(vit, images))


def test_features_in_one_precision_are_not_served_for_another(vit, images, monkeypatch, tmp_path):
    monkeypatch.setenv("TUTEE_CACHE", str(tmp_path))
    with inferring_in("bf16", fast=True):
        rough = Extractor(vit, HERE, cached=True).table(crops_for(vit, images)).values
    assert not torch.equal(rough, Extractor(vit, HERE, cached=True).table(crops_for(vit, images)).values)
