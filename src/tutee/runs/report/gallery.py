"""The report's pictures. They need the model and the images, so a run stores them at each evaluation."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from tutee.data.images.pixels import to_unit
from tutee.evaluation.features import CropSet, model_encoder
from tutee.evaluation.knn import nearest
from tutee.evaluation.pictures import map_cells, patch_colours
from tutee.runs.pictures import as_rgb

_SHOWN, _QUERIES, _NEIGHBOURS, _MAPPED = 8, 6, 7, 280
_SMALL, _LARGE = 96, 224


def data_uri(image: Image.Image, side: int) -> str:
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    kind, buffer = "png" if max(image.size) <= 32 else "jpeg", io.BytesIO()
    image.save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _thumbnails(images: Tensor, side: int) -> list[str]:
    pixels = as_rgb(images.cpu()).nan_to_num(0).mul(255).round().byte().permute(0, 2, 3, 1).numpy()
    return [data_uri(Image.fromarray(image), side) for image in pixels]


def make_gallery(model: nn.Module, sample: CropSet, validation: Mapping[str, Tensor], step: int) -> dict[str, Any]:
    """Neighbours and the map refer to "images" by number."""
    rows = {name: _thumbnails(row[:_SHOWN], _LARGE) for name, row in validation.items()}
    gallery: dict[str, Any] = {
        "step": step,
        "validation": rows,
        "images": [],
        "neighbours": [],
        "patches": {},
        "map": None,
    }
    encode, source = model_encoder(model, sample.preprocessing), sample.source
    found: list[Tensor] = []
    for crops in sample:
        unit, inputs = (
            to_unit(crops.pixels),
            sample.preprocessing.inputs(crops.pixels[:_SHOWN], next(model.parameters())),
        )
        if not found and (colours := patch_colours(model, inputs)) is not None:
            gallery["patches"] = {"image": _thumbnails(unit[:_SHOWN], _LARGE), "features": _thumbnails(colours, _LARGE)}
        found.append(encode(crops.pixels).nan_to_num(0, 0, 0))
        gallery["images"] += [
            {"name": source.path(number), "label": source.index.label(number), "thumbnail": thumbnail}
            for number, thumbnail in zip(crops.numbers.tolist(), _thumbnails(unit, _SMALL), strict=True)
        ]
    if len(gallery["images"]) < 2:
        return gallery
    features = torch.cat(found)
    similarities, numbers = (x.tolist() for x in nearest(features, features[:_QUERIES], _NEIGHBOURS + 1))
    for query, row in enumerate(zip(numbers, similarities, strict=True)):
        others = [[number, round(similarity, 3)] for number, similarity in zip(*row, strict=True) if number != query]
        gallery["neighbours"].append({"query": query, "nearest": others[:_NEIGHBOURS]})
    side, cells = map_cells(features[:_MAPPED])
    return gallery | {"map": {"side": side, "cells": cells.tolist()}}
