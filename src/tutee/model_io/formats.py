"""Reading a model folder, in timm's layout or transformers', without running anything in it."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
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
from tutee.model_io import own_folder
from tutee.model_io.pretrained import Pretrained, mismatch
from tutee.model_io.processors import read_processor
from tutee.model_io.transformers_names import FAMILIES, SWIGLU_VIT, Family, ratio_for, their_keys
from tutee.nets.backbones.architecture import Architecture
from tutee.system.errors import InputError
from tutee.system.migrations import BACKBONE
from tutee.system.tensor_files import load_checked

logger = logging.getLogger(__name__)

Fetch = Callable[[str], Path | None]
"""Gives the path of one of a model's files by its name, or None if the model has no such file."""


class OutOfReach(InputError):
    """The hub does not answer, and the cache does not know whether a model has some file."""


def read_folder(name: str, fetch: Fetch) -> Pretrained:
    """Read the model whose files `fetch` gives. Messages call it `name`."""
    path = fetch("config.json")
    if path is None:
        raise InputError(f"{name} has no config.json, so it is not a run with a backbone yet, nor a model folder")
    config = json.loads(path.read_text(encoding="utf-8"))

    if "architecture" in config:
        return _read_timm_folder(name, config, fetch)
    if config.get("model_type") in FAMILIES:
        return _read_transformers_folder(name, config, fetch)
    raise InputError(
        f"{name} is a transformers model of type '{config.get('model_type')}'; tutee reads {', '.join(FAMILIES)}, "
        "and every timm model, so look for timm's copy"
    )


def _first_present(fetch: Fetch, *files: str) -> Path | None:
    """Return the first of these files that the model has. One that is out of reach matters only if none is found."""
    failures = []
    for file in files:
        try:
            path = fetch(file)
        except OutOfReach as error:
            failures.append(error)
            continue
        if path:
            return path
    if failures:
        raise failures[0]
    return None


def _read_weights(name: str, fetch: Fetch) -> dict[str, Tensor]:
    path = _first_present(fetch, "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
    if path is None:
        raise InputError(f"{name} has no model.safetensors")
    if path.name.endswith(".json"):
        return _read_shards(path, fetch)
    if path.suffix == ".bin":
        return torch.load(path, map_location="cpu", weights_only=True)
    return load_checked(path, "copy or download it again").tensors


def _read_shards(index: Path, fetch: Fetch) -> dict[str, Tensor]:
    shards = set(json.loads(index.read_text())["weight_map"].values())
    tensors: dict[str, Tensor] = {}
    for shard in sorted(shards):
        path = fetch(Path(shard).name)
        if path:
            tensors |= load_file(path)
    return tensors


def reading_record(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the "tutee" table of a config.json: how to read files of any depth, which other libraries cannot say."""
    return BACKBONE.stamped({"mean": preprocessing.mean, "std": preprocessing.std} | asdict(preprocessing.pixel_format))


def _with_reading_record(name: str, preprocessing: Preprocessing, stored: Mapping[str, Any] | None) -> Preprocessing:
    """Apply what `reading_record` stored, if tutee wrote this model."""
    if not stored:
        return preprocessing
    record = BACKBONE.upgrade(stored, name, "copy or download it again")
    value_range = tuple(record["range"] or ()) or None
    bands = tuple(record["bands"] or ()) or None
    pixel_format = PixelFormat(record["channels"], record["dtype"], value_range, bands, **asdict(Limits.among(record)))
    return replace(preprocessing, mean=tuple(record["mean"]), std=tuple(record["std"]), pixel_format=pixel_format)


def rounded_values(values: Sequence[float]) -> str:
    """Return a mean or a deviation as a message shows it."""
    return ", ".join(f"{value:.3g}" for value in values)


# timm's layout


def _read_timm_folder(name: str, config: Mapping[str, Any], fetch: Fetch) -> Pretrained:
    args = dict(config.get("model_args") or {})
    args.pop("num_classes", None)
    architecture = Architecture.named(config["architecture"]).with_args(args)
    state = architecture.held_state(_read_weights(name, fetch))
    if architecture.own_maker and (record := fetch(own_folder.RECORD_FILE)):
        own_folder.check_record(name, record, architecture, state)
    architecture = _completed(architecture, state)
    return from_timm(name, architecture, config.get("pretrained_cfg", config), state, config.get("tutee"))


def _completed(architecture: Architecture, state: Mapping[str, Tensor]) -> Architecture:
    """Add what some models, notably those of pathology, leave out of their config.json.

    They leave the pooling to their users. And JSON cannot name a SwiGLU layer, so only their model card does.
    """
    model = architecture.meta_model
    args = dict(architecture.args)
    if args.get("global_pool") == "":
        del args["global_pool"]
        if getattr(model, "cls_token", None) is not None:
            args["global_pool"] = "token"

    if _needs_swiglu(model, state):
        return _as_swiglu_vit(model, args, state)
    if args == architecture.args:
        return architecture
    return Architecture(architecture.name, args)


def _needs_swiglu(model: Any, state: Mapping[str, Tensor]) -> bool:
    """Whether the weights are those of gated feed-forward layers, while the model has plain ones."""
    if type(model) is not VisionTransformer:
        return False
    first_layer = state.get("blocks.0.mlp.fc1.weight")
    second_layer = state.get("blocks.0.mlp.fc2.weight")
    if first_layer is None or second_layer is None:
        return False
    return first_layer.shape[0] == 2 * second_layer.shape[1] and isinstance(model.blocks[0].mlp, Mlp)


def _as_swiglu_vit(model: Any, args: dict[str, Any], state: Mapping[str, Tensor]) -> Architecture:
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
    hidden_width = state["blocks.0.mlp.fc1.weight"].shape[0]
    return Architecture(SWIGLU_VIT).with_args(shape | args | {"mlp_ratio": ratio_for(hidden_width, model.embed_dim)})


def from_timm(
    name: str,
    architecture: Architecture,
    cfg: Mapping[str, Any],
    state: Mapping[str, Tensor],
    record: Mapping[str, Any] | None = None,
) -> Pretrained:
    """Return timm's weights without their classifier.

    `cfg` is timm's `pretrained_cfg`, and `record` is what `reading_record` stored beside it.
    """
    cfg = architecture.meta_model.pretrained_cfg | dict(cfg)
    channels, height, width = cfg["input_size"]
    preprocessing = Preprocessing(
        size=(height, width),
        mean=tuple(cfg["mean"]),
        std=tuple(cfg["std"]),
        crop_pct=cfg["crop_pct"],
        interpolation=cfg["interpolation"],
        crop_mode=cfg["crop_mode"],
        pixel_format=PixelFormat(channels),
    )
    preprocessing = _with_reading_record(name, preprocessing, record)

    classifiers = cfg.get("classifier") or ()
    if isinstance(classifiers, str):
        classifiers = (classifiers,)
    classifier_prefixes = tuple(f"{classifier}." for classifier in classifiers)
    backbone = {key: tensor for key, tensor in state.items() if not key.startswith(classifier_prefixes)}

    # timm keeps CLIP's projection where a classifier would be, except in the copies that were fine-tuned.
    projection = None
    if "_clip_" in architecture.name and "ft_" not in (cfg.get("tag") or ""):
        projection = state.get("head.weight")
    return Pretrained(name, architecture, backbone, preprocessing, projection, made_by_tutee=bool(record))


# transformers' layout


def _read_transformers_folder(name: str, config: Mapping[str, Any], fetch: Fetch) -> Pretrained:
    processor = _read_processor_config(fetch)
    stored = _read_weights(name, fetch)
    family = FAMILIES[config["model_type"]]
    architecture = family.architecture(config)
    theirs = family.prepare({key.removeprefix(family.prefix): tensor for key, tensor in stored.items()})
    state = _under_timm_names(name, theirs, architecture, family)

    native_size = architecture.args.get("img_size", 224)
    channels = architecture.args["in_chans"]
    preprocessing = read_processor(name, processor, family.processor, family.moments, native_size, channels)
    preprocessing = _with_reading_record(name, preprocessing, config.get("tutee"))
    if not (processor or config.get("tutee")):
        logger.info(
            f"{name} has no image processor, so its family's mean ({rounded_values(preprocessing.mean)}) and "
            f"deviation ({rounded_values(preprocessing.std)}) are used."
        )

    projection = theirs.get("visual_projection.weight")
    return Pretrained(name, architecture, state, preprocessing, projection, family.antialias)


def _read_processor_config(fetch: Fetch) -> Mapping[str, Any]:
    """Return the image processor's configuration, which is empty if the model has none.

    transformers 5 saves it within processor_config.json, and earlier releases in a file of its own.
    """
    with contextlib.suppress(OutOfReach):
        path = fetch("processor_config.json")
        if path and (config := json.loads(path.read_bytes()).get("image_processor")):
            return config

    path = fetch("preprocessor_config.json")
    if path:
        return json.loads(path.read_bytes())

    fetch("processor_config.json")  # If it is out of reach, the preprocessing is unknown rather than absent.
    return {}


def _under_timm_names(
    name: str, theirs: Mapping[str, Tensor], architecture: Architecture, family: Family
) -> dict[str, Tensor]:
    """Rename and stack transformers' tensors into timm's. Refuse them if any is missing, or is left over."""
    unused = dict(theirs)
    state = {}
    missing = []
    for key, wanted in architecture.meta_model.state_dict().items():
        sources = their_keys(key, family.rules)
        absent = [source for source in sources if source not in unused]
        if absent:
            missing += [source for source in absent if not source.endswith("num_batches_tracked")]
        else:
            state[key] = _stacked([unused.pop(source) for source in sources], wanted)

    unexpected = [key for key in unused if not re.match(family.ignored, key)]
    if missing or unexpected:
        raise mismatch(name, missing=missing, unexpected=unexpected)
    return state


def _stacked(parts: list[Tensor], wanted: Tensor) -> Tensor:
    tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
    if tensor.numel() == wanted.numel():
        return tensor.reshape(wanted.shape)
    return tensor  # Loading it into a model adapts it, or refuses it.
