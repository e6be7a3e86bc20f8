"""Reading a model folder, in timm's layout or transformers', without running anything in it."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from timm.layers import Mlp
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from tutee.config.limits import Limits
from tutee.data.images.pixels import PixelFormat
from tutee.data.preprocess import Preprocessing
from tutee.model_io.pretrained import Pretrained, mismatch
from tutee.model_io.processors import read_processor
from tutee.model_io.transformers_names import FAMILIES, SWIGLU_VIT, ratio_for, their_keys
from tutee.nets.backbones.architecture import Architecture
from tutee.system.errors import InputError
from tutee.system.files import check_format
from tutee.system.tensor_files import load_checked

Fetch = Callable[[str], Path | None]
"""The path of one of the model's files; None if it has none of that name."""


class OutOfReach(InputError):
    """The hub does not answer, and the cache does not know whether a model has some file."""


BACKBONE_FORMAT = 1


def read_folder(name: str, fetch: Fetch) -> Pretrained:
    if (path := fetch("config.json")) is None:
        raise InputError(f"{name} has no config.json, so it is not a run with a backbone yet, nor a model folder")
    config = json.loads(path.read_text(encoding="utf-8"))
    if "architecture" in config:
        args = {key: value for key, value in (config.get("model_args") or {}).items() if key != "num_classes"}
        architecture = Architecture.named(config["architecture"]).with_args(args)
        state = _tensors(name, fetch)
        architecture = _as_its_card_says(architecture, state)
        return from_timm(name, architecture, config.get("pretrained_cfg", config), state, config.get("tutee"))
    if config.get("model_type") not in FAMILIES:
        raise InputError(
            f"{name} is a transformers model of type '{config.get('model_type')}'; tutee reads {', '.join(FAMILIES)}, "
            "and every timm model, so look for timm's copy"
        )
    return _from_transformers(name, config, _processor(fetch), _tensors(name, fetch))


def _as_its_card_says(architecture: Architecture, state: Mapping[str, Tensor]) -> Architecture:
    """Pathology models leave to their description what JSON cannot hold, and to their users the pooling."""
    model = architecture.meta_model
    args = dict(architecture.args)
    if args.get("global_pool") == "":
        del args["global_pool"]
        if getattr(model, "cls_token", None) is not None:
            args["global_pool"] = "token"
    inner, outer = (state.get(f"blocks.0.mlp.{layer}.weight") for layer in ("fc1", "fc2"))
    gated = inner is not None and outer is not None and inner.shape[0] == 2 * outer.shape[1]
    if not (inner is not None and gated and type(model) is VisionTransformer and isinstance(model.blocks[0].mlp, Mlp)):
        return architecture if args == architecture.args else Architecture(architecture.name, args)
    shape = {
        "img_size": model.patch_embed.img_size,
        "patch_size": model.patch_embed.patch_size,
        "embed_dim": model.embed_dim,
        "depth": len(model.blocks),
        "num_heads": model.blocks[0].attn.num_heads,
        "init_values": float("blocks.0.ls1.gamma" in state),
        "reg_tokens": model.num_reg_tokens,
        "no_embed_class": model.no_embed_class,
    }
    return Architecture(SWIGLU_VIT).with_args(shape | args | {"mlp_ratio": ratio_for(inner.shape[0], model.embed_dim)})


def _first(fetch: Fetch, *files: str) -> Path | None:
    """The first of these that the model has. One that cannot be asked for matters only if no other is there."""
    unknown = None
    for file in files:
        try:
            if path := fetch(file):
                return path
        except OutOfReach as error:
            unknown = unknown or error
    if unknown:
        raise unknown
    return None


def _processor(fetch: Fetch) -> Mapping[str, Any]:
    """transformers 5 saves it within processor_config.json, and earlier releases in a file of its own."""
    with contextlib.suppress(OutOfReach):
        if (path := fetch("processor_config.json")) and (own := json.loads(path.read_bytes()).get("image_processor")):
            return own
    if path := fetch("preprocessor_config.json"):
        return json.loads(path.read_bytes())
    fetch("processor_config.json")  # If it is out of reach, the preprocessing is unknown rather than absent.
    return {}


def _tensors(name: str, fetch: Fetch) -> dict[str, Tensor]:
    if (path := _first(fetch, "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")) is None:
        raise InputError(f"{name} has no model.safetensors")
    if path.name.endswith(".json"):
        shards = [fetch(Path(shard).name) for shard in sorted(set(json.loads(path.read_text())["weight_map"].values()))]
        return {key: tensor for shard in shards if shard for key, tensor in load_file(shard).items()}
    if path.suffix == ".bin":
        return torch.load(path, map_location="cpu", weights_only=True)
    return load_checked(path, "copy or download it again").tensors


def reading_record(preprocessing: Preprocessing) -> dict[str, Any]:
    """What other libraries' preprocessing cannot say: how files of any depth are read."""
    moments = {"mean": preprocessing.mean, "std": preprocessing.std}
    return {"format": BACKBONE_FORMAT, **moments, **asdict(preprocessing.pixel_format)}


def _as_recorded(name: str, preprocessing: Preprocessing, ours: Mapping[str, Any] | None) -> Preprocessing:
    if not ours:
        return preprocessing
    check_format(name, ours["format"], BACKBONE_FORMAT)
    value_range, bands = (tuple(ours[key]) if ours[key] else None for key in ("range", "bands"))
    pixel_format = PixelFormat(ours["channels"], ours["dtype"], value_range, bands, **asdict(Limits.among(ours)))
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
    theirs = family.prepare({key.removeprefix(family.prefix): tensor for key, tensor in stored.items()})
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
    native, channels = architecture.args.get("img_size", 224), architecture.args["in_chans"]
    preprocessing = read_processor(name, processor, family.processor, family.moments, native, channels)
    preprocessing = _as_recorded(name, preprocessing, config.get("tutee"))
    notices = []
    if not (processor or config.get("tutee")):
        mean, std = (", ".join(f"{x:.3g}" for x in values) for values in (preprocessing.mean, preprocessing.std))
        notices.append(f"{name} has no image processor, so its family's mean ({mean}) and deviation ({std}) are used.")
    projection = theirs.get("visual_projection.weight")
    return Pretrained(name, architecture, state, preprocessing, projection, family.antialias, notices=tuple(notices))
