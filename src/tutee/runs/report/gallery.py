"""The report's pictures. They need the model and the images, so a run stores them at each evaluation."""

from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from tutee.data.images.pixels import to_unit
from tutee.data.thumbnails import as_rgb, data_uri
from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet
from tutee.features.extractor import Extractor
from tutee.features.neighbours import nearest
from tutee.features.pictures import map_cells, patch_colours

_SHOWN = 8
_QUERIES = 6
_NEIGHBOURS = 7
_MAPPED = 280
_SMALL_SIDE = 96
_LARGE_SIDE = 224


def make_gallery(extractor: Extractor, sample: CropSet, validation: Mapping[str, Tensor], step: int) -> dict[str, Any]:
    """Return the content of gallery.json. Its neighbours and its map refer to "images" by number."""
    images = []
    features: list[Tensor] = []
    patches = {}
    for crops, (pooled,) in extractor.stream(sample):
        if not features:
            patches = _patches(extractor.backbone, crops.pixels[:_SHOWN])
        features.append(pooled.cpu().nan_to_num(0, 0, 0))
        thumbnails = _thumbnails(to_unit(crops.pixels), _SMALL_SIDE)
        for number, thumbnail in zip(crops.numbers.tolist(), thumbnails, strict=True):
            label = sample.source.index.label(number)
            images.append({"name": sample.source.path(number), "label": label, "thumbnail": thumbnail})

    gallery: dict[str, Any] = {
        "step": step,
        "validation": {name: _thumbnails(row[:_SHOWN], _LARGE_SIDE) for name, row in validation.items()},
        "images": images,
        "neighbours": [],
        "patches": patches,
        "map": None,
    }
    if len(images) > 1:
        table = torch.cat(features)
        side, cells = map_cells(table[:_MAPPED])
        gallery["map"] = {"side": side, "cells": cells.tolist()}
        gallery["neighbours"] = _neighbours(table)
    return gallery


def _thumbnails(images: Tensor, side: int) -> list[str]:
    pixels = as_rgb(images.cpu()).nan_to_num(0).mul(255).round().byte().permute(0, 2, 3, 1).numpy()
    return [data_uri(Image.fromarray(image), side) for image in pixels]


def _patches(backbone: Backbone, crops: Tensor) -> dict[str, list[str]]:
    inputs = backbone.preprocessing.inputs(crops, next(backbone.module.parameters()))
    colours = patch_colours(backbone.module, inputs)
    if colours is None:
        return {}
    return {"image": _thumbnails(to_unit(crops), _LARGE_SIDE), "features": _thumbnails(colours, _LARGE_SIDE)}


def _neighbours(features: Tensor) -> list[dict[str, Any]]:
    found = nearest(features, features[:_QUERIES], _NEIGHBOURS + 1)
    queries = []
    for query in range(len(found.rows)):
        pairs = zip(found.rows[query].tolist(), found.similarities[query].tolist(), strict=True)
        others = [[row, round(similarity, 3)] for row, similarity in pairs if row != query]
        queries.append({"query": query, "nearest": others[:_NEIGHBOURS]})
    return queries
