"""Reading a model folder, in timm's layout or transformers', without running anything in it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from tutee.data.images.pixels import PixelFormat
from tutee.data.preprocess import Preprocessing
from tutee.errors import InputError
from tutee.files import check_format
from tutee.model_io.pretrained import Pretrained, mismatch
from tutee.model_io.transformers_names import FAMILIES, their_keys
from tutee.nets.backbones.architecture import Architecture

Fetch = Callable[[str], Path | None]
"""The path of one of the model's files; None if it has none of that name."""

BACKBONE_FORMAT = 1
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def read_folder(name: str, fetch: Fetch) -> Pretrained:
    if (path := fetch("config.json")) is None:
        raise InputError(f"{name} has no config.json, so it is not a run with a backbone yet, nor a model folder")
    config = json.loads(path.read_text(encoding="utf-8"))
    if "architecture" in config:
        architecture = Architecture.named(config["architecture"]).with_args(config.get("model_args") or {})
        return from_timm(
            name, architecture, config.get("pretrained_cfg", config), _tensors(name, fetch), config.get("tutee")
        )
    if config.get("model_type") not in FAMILIES:
        raise InputError(
            f"{name} is a transformers model of type '{config.get('model_type')}'; tutee reads {', '.join(FAMILIES)}, "
            "and every timm model, so look for timm's copy"
        )
    processor = fetch("preprocessor_config.json")
    return _from_transformers(
        name, config, json.loads(processor.read_text()) if processor else {}, _tensors(name, fetch)
    )


def _tensors(name: str, fetch: Fetch) -> dict[str, Tensor]:
    if path := fetch("model.safetensors"):
        return load_file(path)
    if index := fetch("model.safetensors.index.json"):
        shards = [
            fetch(Path(shard).name) for shard in sorted(set(json.loads(index.read_text())["weight_map"].values()))
        ]
        return {key: tensor for shard in shards if shard for key, tensor in load_file(shard).items()}
    if path := fetch("pytorch_model.bin"):
        return torch.load(path, map_location="cpu", weights_only=True)
    raise InputError(f"{name} has no model.safetensors")


def reading_record(preprocessing: Preprocessing) -> dict[str, Any]:
    """What other libraries' preprocessing cannot say: how files of any depth are read."""
    moments = {"mean": preprocessing.mean, "std": preprocessing.std}
    return {"format": BACKBONE_FORMAT, **moments, **asdict(preprocessing.pixel_format)}


def _as_recorded(name: str, preprocessing: Preprocessing, ours: Mapping[str, Any] | None) -> Preprocessing:
    if not ours:
        return preprocessing
    check_format(name, ours["format"], BACKBONE_FORMAT)
    value_range, bands = (tuple(ours[key]) if ours[key] else None for key in ("range", "bands"))
    pixel_format = PixelFormat(ours["channels"], ours["dtype"], value_range, bands, ours["max_pixels"])
    return replace(preprocessing, mean=tuple(ours["mean"]), std=tuple(ours["std"]), pixel_format=pixel_format)


def from_timm(
    name: str,
    architecture: Architecture,
    cfg: Mapping[str, Any],
    state: Mapping[str, Tensor],
    ours: Mapping[str, Any] | None = None,
) -> Pretrained:
    """`cfg` is timm's `pretrained_cfg`, and `ours` what tutee stores beside it."""
    cfg = architecture.meta_model.pretrained_cfg | dict(cfg)
    channels, height, width = cfg["input_size"]
    preprocessing = Preprocessing(
        (height, width),
        tuple(cfg["mean"]),
        tuple(cfg["std"]),
        cfg["crop_pct"],
        cfg["interpolation"],
        cfg["crop_mode"],
        PixelFormat(channels),
    )
    preprocessing = _as_recorded(name, preprocessing, ours)
    heads = cfg.get("classifier") or ()
    heads = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    # timm keeps CLIP's projection where a classifier would be, except in the copies that were fine-tuned.
    clip = "_clip_" in architecture.name and "ft_" not in (cfg.get("tag") or "")
    backbone = {key: tensor for key, tensor in state.items() if not key.startswith(heads)}
    projection = state.get("head.weight") if clip else None
    return Pretrained(name, architecture, backbone, preprocessing, projection, made_by_tutee=bool(ours))


def _from_transformers(
    name: str, config: Mapping[str, Any], processor: Mapping[str, Any], stored: Mapping[str, Tensor]
) -> Pretrained:
    family = FAMILIES[config["model_type"]]
    architecture = family.architecture(config)
    theirs = {key.removeprefix(family.prefix): tensor for key, tensor in stored.items()}
    state, missing = {}, []
    for key, like in architecture.meta_model.state_dict().items():
        keys = their_keys(key, family.rules)
        if absent := [k for k in keys if k not in theirs]:
            missing += [k for k in absent if not k.endswith("num_batches_tracked")]
            continue
        parts = [theirs.pop(k) for k in keys]
        tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
        state[key] = tensor.reshape(like.shape) if tensor.numel() == like.numel() else tensor
    unexpected = [key for key in theirs if not re.match(family.ignored, key)]
    if missing or unexpected:
        raise mismatch(name, missing=missing, unexpected=unexpected)
    moments = _CLIP if "clip" in config["model_type"] else _IMAGENET
    preprocessing = _preprocessing(
        processor, architecture.args.get("img_size", 224), architecture.args["in_chans"], moments
    )
    preprocessing = _as_recorded(name, preprocessing, config.get("tutee"))
    return Pretrained(name, architecture, state, preprocessing, theirs.get("visual_projection.weight"), antialias=False)


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, Mapping):
        return (size["height"], size["width"]) if size.get("height") else _sides(size["shortest_edge"])
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _preprocessing(processor: Mapping[str, Any], native: Any, channels: int, moments: Any) -> Preprocessing:
    resized = _sides(processor.get("size", native))
    cropped = bool(processor.get("crop_size")) and processor.get("do_center_crop", True)
    size = _sides(processor["crop_size"]) if cropped else resized
    mean, std = (
        tuple(processor.get(key, default)) for key, default in zip(("image_mean", "image_std"), moments, strict=True)
    )
    if len(mean) != channels:
        mean, std = (0.5,) * channels, (0.5,) * channels
    crop_pct = processor.get("crop_pct") or size[0] / resized[0]
    interpolation = Image.Resampling(processor.get("resample", Image.Resampling.BICUBIC)).name.lower()
    crop_mode = "center" if cropped or "crop_pct" in processor else "squash"
    return Preprocessing(size, mean, std, crop_pct, interpolation, crop_mode, PixelFormat(channels))
