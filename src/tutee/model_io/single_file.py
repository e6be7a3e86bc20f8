"""Reading a backbone out of one checkpoint file, as torchvision, Lightning or a paper's own code saved it."""

import argparse
import math
import pickle
import re
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from tutee.model_io.formats import from_timm
from tutee.model_io.pretrained import Pretrained, mismatch
from tutee.model_io.torchvision_names import as_timm
from tutee.nets.backbones.architecture import Architecture
from tutee.system.errors import InputError, first_line

SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".torch")
State = dict[str, Tensor]

# Plain data that training scripts store beside the weights. Building any of them runs no code of the file's.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    PosixPath,
    np.dtype,
    np.ndarray,
    *(type(np.dtype(kind)) for kind in ("f8", "f4", "i8", "i4", "u4", "u1", "?")),
    *((np.zeros(0).__reduce__()[0], f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((np.float64(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
# Lightning and Hydra keep their settings in these. They are never imported, and a plain dictionary stands in for each.
_SETTINGS = re.compile(
    r"(omegaconf|lightning|pytorch_lightning|lightning_fabric|easydict)\..*|typing\.Any|collections\.defaultdict"
    r"|(builtins|__builtin__)\.(dict|list|int|long)"
)
_FIRST_LAYERS = (
    "patch_embed.proj",
    "conv_proj",
    "features.0.0",
    "conv1",
    "conv_stem",
    "stem.0",
    "downsample_layers.0.0",
)
_OUTSIDE = re.compile(
    r"(\w*head\w*|fc|classifier|decoder\w*|projector|projection\w*|predictor|prototypes\w*)(\.|$)|mask_token|masked_embed"
)
_RESNET_CHILDREN = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
_CONVOLUTIONAL = (
    *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
    *("resnext50_32x4d", "resnext101_32x8d", "wide_resnet50_2", "wide_resnet101_2"),
    *(f"convnext_{size}" for size in ("tiny", "small", "base", "large")),
)
# Shapes do not show a ViT's number of heads, so only the usual sizes are recognised: by width and depth.
_VIT_HEADS = {(192, 12): 3, (384, 12): 6, (768, 12): 12, (1024, 24): 16, (1280, 32): 16, (1536, 40): 24}


class _StandIn:
    """Whatever it is built from, it is an empty dictionary."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def _tensors(stored: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(stored, Tensor):
        yield prefix.removesuffix("."), stored.detach()
    elif isinstance(stored, Mapping):
        for key, value in stored.items():
            yield from _tensors(value, f"{prefix}{key}.")


def _load(file: Path) -> State:
    if file.suffix.lower() == ".safetensors":
        return load_file(file)
    named = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipfile.is_zipfile(file) else []
    try:
        with torch.serialization.safe_globals([*_HARMLESS, *((_StandIn, n) for n in named if _SETTINGS.fullmatch(n))]):
            return dict(_tensors(torch.load(file, map_location="cpu", weights_only=True)))
    except pickle.UnpicklingError as error:
        if not (needed := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(f"{file} is damaged, or is not a PyTorch checkpoint") from None
        raise InputError(
            f"{file} holds the Python object {needed[1]}, and tutee runs no code from a checkpoint; where it was "
            "made, save the weights alone with torch.save(model.state_dict(), FILE)"
        ) from None


def _backbones(tensors: State, named: Architecture | None) -> Iterator[tuple[str, State]]:
    """Each network in the file with its prefix, the one that its method's authors evaluate first."""
    own = [key for key, x in named.meta_model.state_dict().items() if x.ndim == 4][:1] if named else []
    firsts = [*own, *(f"{layer}.weight" for layer in _FIRST_LAYERS)]
    prefixes = {key.removesuffix(first) for key in tensors for first in firsts if f".{key}".endswith(f".{first}")}
    # A ResNet's children in an nn.Sequential, which is how lightly's examples drop the classifier.
    numbered = {key.removesuffix("4.0.conv1.weight") for key in tensors if f".{key}".endswith(".4.0.conv1.weight")}
    prefixes |= numbered
    outermost = [p for p in prefixes if not any(p != other and p.startswith(other) for other in prefixes)] or [""]

    def rank(prefix: str) -> tuple[bool, bool, str]:
        return (
            not re.search(r"teacher|(\b|_)ema(\b|_)", prefix),
            bool(re.search("momentum|_k\\b|target", prefix)),
            prefix,
        )

    for prefix in sorted(outermost, key=rank):
        state = {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
        if prefix in numbered:
            state = {re.sub(r"^\d", lambda m: _RESNET_CHILDREN.get(m[0], m[0]), key): x for key, x in state.items()}
        state = as_timm(state)
        # DINOv2 trains its blocks in chunks, and numbers them through.
        yield prefix, {re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", key): x for key, x in state.items()}


def _guesses(state: State, prefix: str) -> list[Architecture]:
    if "cls_token" not in state or "patch_embed.proj.weight" not in state:
        return [Architecture(name) for name in _CONVOLUTIONAL]
    width, _, patch, _ = state["patch_embed.proj.weight"].shape
    depth = len({key.split(".")[1] for key in state if key.startswith("blocks.")})
    if (heads := _VIT_HEADS.get((width, depth))) is None:
        return []
    if width == 384 and re.search(r"(base|momentum)_encoder", prefix):  # The code that names it so doubles the heads.
        heads = 12
    args: dict[str, Any] = {"patch_size": patch, "embed_dim": width, "depth": depth, "num_heads": heads}
    if "blocks.0.ls1.gamma" in state:
        args["init_values"] = 1e-5
    if (registers := state.get("register_tokens", state.get("reg_token"))) is not None:
        args |= {"reg_tokens": registers.shape[1], "no_embed_class": True}
    if "fc_norm.weight" in state:
        args["global_pool"] = "avg"
    return [Architecture("vit_giant_patch14_dinov2" if width == 1536 else "vit_base_patch16_224", args)]


def _fitted(name: str, architecture: Architecture, state: State) -> tuple[Architecture, State]:
    """The architecture at the file's input size, and the tensors under timm's names."""
    first = next((state[key] for layer in _FIRST_LAYERS if (key := f"{layer}.weight") in state), None)
    if first is not None and first.ndim == 4 and first.shape[1] != 3:
        architecture = architecture.with_args({"in_chans": first.shape[1]})
    model = architecture.meta_model
    if isinstance(model, VisionTransformer) and "pos_embed" in state:
        side, (rows, columns) = math.isqrt(state["pos_embed"].shape[1]), model.patch_embed.grid_size
        if not 0 <= state["pos_embed"].shape[1] - rows * columns <= model.num_prefix_tokens:
            architecture = architecture.with_args({"img_size": [side * p for p in model.patch_embed.patch_size]})
            model = architecture.meta_model
    wanted = model.state_dict()
    if convert := getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None):
        try:
            state = convert(dict(state), model)  # timm knows how each architecture's authors name its tensors.
        except (KeyError, RuntimeError, AssertionError, ValueError) as error:
            raise InputError(f"the weights of {name} do not fit {architecture.name} ({first_line(error)})") from None
    state = {key: x for key, x in state.items() if key in wanted or not _OUTSIDE.match(key)}
    missing = [key for key in wanted.keys() - state.keys() if not key.endswith("num_batches_tracked")]
    reshaped = [key for key in state.keys() & wanted.keys() if state[key].shape != wanted[key].shape]
    if missing or reshaped or state.keys() - wanted.keys():
        raise mismatch(name, missing=missing, unexpected=state.keys() - wanted.keys(), reshaped=reshaped)
    return architecture, state


def _described(name: str, prefix: str, architecture: Architecture, state: State, tag: str | None) -> Pretrained:
    """A file does not say how its images were prepared. A timm name with a tag does."""
    model, cfg = architecture.meta_model, dict(timm.get_pretrained_cfg(tag).to_dict() if tag else {})
    if not (tag or re.search("clip", architecture.name + "_") or "siglip" in architecture.name):
        cfg = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD, "crop_pct": 0.875}
    if (channels := architecture.args.get("in_chans", 3)) != 3:
        cfg |= {"mean": (0.5,) * channels, "std": (0.5,) * channels}
    size = getattr(getattr(model, "patch_embed", None), "img_size", None) or model.pretrained_cfg["input_size"][1:]
    cfg["input_size"] = (channels, *((224, 224) if tuple(size) == (518, 518) and not tag else size))
    weights = from_timm(name, architecture, cfg, state)
    mean, std = (
        ", ".join(f"{x:.3g}" for x in values) for values in (weights.preprocessing.mean, weights.preprocessing.std)
    )
    heads = f" with {architecture.args['num_heads']} heads" if "num_heads" in architecture.args else ""
    notice = f"{name} is read as {'a ViT' if heads else architecture.name}{heads}" + (
        f", from {prefix}*." if prefix else "."
    )
    if not tag:
        notice += f" It does not state its normalisation, so the mean is taken as {mean} and the deviation as {std}."
    return replace(weights, notices=(notice,))


def read_file(name: str, file: Path, named: Architecture | None, tag: str | None = None) -> Pretrained:
    """`named` is the user's word for the architecture. Where it does not fit, the shapes may still settle it."""
    tensors, refusal = _load(file), None
    if not tensors:
        raise InputError(f"{file} holds no weights")
    for prefix, state in _backbones(tensors, named):
        for architecture in (*([named] if named else []), *_guesses(state, prefix)):
            try:
                return _described(name, prefix, *_fitted(name, architecture, state), tag)
            except InputError as error:
                meant = architecture is named or "cls_token" in state
                refusal = refusal or (error if meant else None)
    raise refusal or InputError(
        f"the shapes in {file} do not settle its architecture; name it with --backbone, or as {file.name}@ARCHITECTURE"
    )
