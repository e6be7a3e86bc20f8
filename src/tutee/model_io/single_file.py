"""Reading a backbone out of one checkpoint file, as torchvision, Lightning or a paper's own code saved it."""

import argparse
import logging
import math
import pickle
import re
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path, PosixPath
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from tutee.model_io.formats import from_timm, rounded_values
from tutee.model_io.pretrained import Pretrained, mismatch
from tutee.model_io.torchvision_names import as_timm
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.own_makers import OWN, TORCHVISION
from tutee.system.errors import InputError, first_line

logger = logging.getLogger(__name__)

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
    "conv1.0",
    "conv_stem",
    "stem.0",
    "downsample_layers.0.0",
)
_NOT_BACKBONE = re.compile(
    r"(\w*head\w*|fc|classifier|decoder\w*|projector|projection\w*|predictor|prototypes\w*)(\.|$)|mask_token|masked_embed"
)
# A ResNet's children in an nn.Sequential, which is how lightly's examples drop the classifier.
_SEQUENTIAL_RESNET_KEY = "4.0.conv1.weight"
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


class _Weights(NamedTuple):
    """Tensors under timm's names, and the architecture that they fit."""

    architecture: Architecture
    state: State


def read_file(name: str, file: Path, named: Architecture | None, tag: str | None = None) -> Pretrained:
    """Read the backbone in a checkpoint file. Messages call it `name`.

    `named` is the architecture that the user gave. Where it does not fit, the tensors' shapes may still settle it.
    `tag` is a timm name with a tag, whose preprocessing is taken.
    """
    tensors = _load(file)
    if not tensors:
        raise InputError(f"{file} holds no weights")

    refusals = []
    for prefix in _backbone_prefixes(tensors, named):
        state = _state_under(prefix, tensors)
        if named and named.own_maker:  # Its tensors keep their names.
            state = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        candidates = _guess_architectures(state, prefix)
        if named:
            candidates.insert(0, named)
        for architecture in candidates:
            try:
                return _as_pretrained(name, prefix, _fit(name, architecture, state), tag)
            except InputError as error:
                # Convolutional networks are simply tried in turn, so why one does not fit tells the user nothing.
                if architecture is named or "cls_token" in state:
                    refusals.append(error)

    if refusals:
        raise refusals[0]
    raise InputError(
        f"the shapes in {file} do not settle its architecture; name it with --backbone, or as {file.name}@ARCHITECTURE"
    )


def _load(file: Path) -> State:
    """Return all tensors in the file, by their dotted paths, without running any code that it names."""
    if file.suffix.lower() == ".safetensors":
        return load_file(file)

    allowed = list(_HARMLESS)
    if zipfile.is_zipfile(file):
        for class_name in torch.serialization.get_unsafe_globals_in_checkpoint(file):
            if _SETTINGS.fullmatch(class_name):
                allowed.append((_StandIn, class_name))
    try:
        with torch.serialization.safe_globals(allowed):
            stored = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise _not_loadable(file, error) from None
    return dict(_nested_tensors(stored))


def _not_loadable(file: Path, error: pickle.UnpicklingError) -> InputError:
    needed = re.search(r"GLOBAL (\S+)", str(error))
    if not needed:
        return InputError(f"{file} is damaged, or is not a PyTorch checkpoint")
    return InputError(
        f"{file} holds the Python object {needed[1]}, and tutee runs no code from a checkpoint; where it was "
        "made, save the weights alone with torch.save(model.state_dict(), FILE)"
    )


def _nested_tensors(stored: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(stored, Tensor):
        yield prefix.removesuffix("."), stored.detach()
    elif isinstance(stored, Mapping):
        for key, value in stored.items():
            yield from _nested_tensors(value, f"{prefix}{key}.")


def _backbone_prefixes(tensors: State, named: Architecture | None) -> list[str]:
    """Return the prefix of each network in the file, beginning with the one that its method's authors evaluate."""
    first_keys = [_SEQUENTIAL_RESNET_KEY, *(f"{layer}.weight" for layer in _FIRST_LAYERS)]
    if named:
        wanted = named.stored_state(named.meta_model.state_dict())
        convolutions = [key for key, tensor in wanted.items() if tensor.ndim == 4]
        first_keys += convolutions[:1]

    prefixes = set()
    for key in tensors:
        for first_key in first_keys:
            if key == first_key or key.endswith(f".{first_key}"):
                prefixes.add(key.removesuffix(first_key))

    # A block within a network may have a "conv1" of its own.
    outermost = [prefix for prefix in prefixes if not prefix.startswith(tuple(prefixes - {prefix}))]
    return sorted(outermost, key=_preference) or [""]


def _preference(prefix: str) -> tuple[bool, bool, str]:
    """A sort key: DINO's teacher or an EMA comes first, and MoCo's or BYOL's momentum encoder last."""
    is_teacher = bool(re.search(r"teacher|(\b|_)ema(\b|_)", prefix))
    is_momentum_encoder = bool(re.search(r"momentum|_k\b|target", prefix))
    return not is_teacher, is_momentum_encoder, prefix


def _state_under(prefix: str, tensors: State) -> State:
    """Return the tensors of the network with this prefix, under names that timm knows."""
    state = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    if _SEQUENTIAL_RESNET_KEY in state:
        state = {_RESNET_CHILDREN.get(key[:1], key[:1]) + key[1:]: tensor for key, tensor in state.items()}
    state = as_timm(state)
    # DINOv2 trains its blocks in chunks, and numbers them through.
    return {re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", key): tensor for key, tensor in state.items()}


def _guess_architectures(state: State, prefix: str) -> list[Architecture]:
    """Return the architectures that are worth trying for these tensors."""
    if "cls_token" not in state or "patch_embed.proj.weight" not in state:
        return _among_torchvision(state) or [Architecture(name) for name in _CONVOLUTIONAL]

    width, _, patch, _ = state["patch_embed.proj.weight"].shape
    depth = len({key.split(".")[1] for key in state if key.startswith("blocks.")})
    heads = _VIT_HEADS.get((width, depth))
    if heads is None:
        return []
    if width == 384 and re.search(r"(base|momentum)_encoder", prefix):  # MoCo v3's small ViT has twice the heads.
        heads = 12

    args: dict[str, Any] = {"patch_size": patch, "embed_dim": width, "depth": depth, "num_heads": heads}
    if "blocks.0.ls1.gamma" in state:
        args["init_values"] = 1e-5
    registers = state.get("register_tokens", state.get("reg_token"))
    if registers is not None:
        args["reg_tokens"] = registers.shape[1]
        args["no_embed_class"] = True
    if "fc_norm.weight" in state:
        args["global_pool"] = "avg"

    if width == 1536:
        return [Architecture("vit_giant_patch14_dinov2", args)]
    return [Architecture("vit_base_patch16_224", args)]


def _among_torchvision(state: State) -> list[Architecture]:
    """Return torchvision's MobileNet, EfficientNet or ShuffleNet with these shapes. timm builds those differently."""
    if "features.0.1.running_mean" not in state and "conv1.1.running_mean" not in state:
        return []
    from torchvision import models

    def shapes(tensors: State) -> dict[str, torch.Size]:
        return {key: x.shape for key, x in tensors.items() if x.ndim and not _NOT_BACKBONE.match(key)}

    for name in models.list_models(models, include=["mobilenet*", "efficientnet*", "shufflenet*"]):
        with torch.device("meta"):
            if shapes(models.get_model(name).state_dict()) == shapes(state):
                return [Architecture(TORCHVISION + name)]
    return []


def _fit(name: str, architecture: Architecture, state: State) -> _Weights:
    """Match the architecture to the file's input, and the tensors to timm's names. Refuse any other difference."""
    architecture = _with_stored_channels(architecture, state)
    architecture = _with_stored_size(architecture, state)
    wanted = architecture.meta_model.state_dict()
    state = _converted_by_timm(name, architecture, state)
    stored_keys = architecture.stored_state(wanted).keys()
    state = {key: tensor for key, tensor in state.items() if key in stored_keys or not _NOT_BACKBONE.match(key)}
    state = architecture.held_state(state)

    missing = [key for key in wanted.keys() - state.keys() if not key.endswith("num_batches_tracked")]
    unexpected = state.keys() - wanted.keys()
    reshaped = [key for key in state.keys() & wanted.keys() if state[key].shape != wanted[key].shape]
    if missing or unexpected or reshaped:
        raise mismatch(name, missing=missing, unexpected=unexpected, reshaped=reshaped)
    return _Weights(architecture, state)


def _with_stored_channels(architecture: Architecture, state: State) -> Architecture:
    first_layers = [state[f"{layer}.weight"] for layer in _FIRST_LAYERS if f"{layer}.weight" in state]
    if not first_layers:
        return architecture
    weight = first_layers[0]
    if weight.ndim != 4 or weight.shape[1] == 3:
        return architecture
    return architecture.with_args({"in_chans": weight.shape[1]})


def _with_stored_size(architecture: Architecture, state: State) -> Architecture:
    """A ViT's table of positions shows the input size that it was trained at, if that was square."""
    model = architecture.meta_model
    if not isinstance(model, VisionTransformer) or "pos_embed" not in state:
        return architecture
    positions = state["pos_embed"].shape[1]
    rows, columns = model.patch_embed.grid_size
    if 0 <= positions - rows * columns <= model.num_prefix_tokens:
        return architecture
    grid_side = math.isqrt(positions)
    return architecture.with_args({"img_size": [grid_side * patch for patch in model.patch_embed.patch_size]})


def _converted_by_timm(name: str, architecture: Architecture, state: State) -> State:
    """timm knows how each architecture's authors name its tensors."""
    model = architecture.meta_model
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    if convert is None:
        return state
    try:
        return convert(dict(state), model)
    except (KeyError, RuntimeError, AssertionError, ValueError) as error:
        raise InputError(f"the weights of {name} do not fit {architecture.name} ({first_line(error)})") from None


def _as_pretrained(name: str, prefix: str, weights: _Weights, tag: str | None) -> Pretrained:
    """Give the weights a preprocessing, and tell the user what had to be assumed."""
    architecture, state = weights
    pretrained = from_timm(name, architecture, _assumed_cfg(architecture, tag), state)

    kind = architecture.name
    if "num_heads" in architecture.args:
        kind = f"a ViT with {architecture.args['num_heads']} heads"
    notice = f"{name} is read as {kind}"
    if prefix:
        notice += f", from {prefix}*"
    notice += "."
    if not tag:
        mean = rounded_values(pretrained.preprocessing.mean)
        std = rounded_values(pretrained.preprocessing.std)
        notice += f" It does not state its normalisation, so the mean is taken as {mean} and the deviation as {std}."
    logger.info(notice)
    return pretrained


def _assumed_cfg(architecture: Architecture, tag: str | None) -> dict[str, Any]:
    """Return a timm `pretrained_cfg`. A file does not say how its images were prepared, but a timm tag does."""
    cfg: dict[str, Any]
    if tag:
        cfg = dict(timm.get_pretrained_cfg(tag).to_dict())
    elif architecture.name.startswith(OWN) or "clip" in architecture.name or "siglip" in architecture.name:
        cfg = {}  # These families have their own normalisation, which is the architecture's default.
    else:
        cfg = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD, "crop_pct": 0.875}
        if architecture.own_maker:
            cfg["crop_mode"] = "center"

    model = architecture.meta_model
    channels = architecture.args.get("in_chans", model.pretrained_cfg["input_size"][0])
    if channels != 3:
        cfg["mean"] = (0.5,) * channels
        cfg["std"] = (0.5,) * channels

    patch_embed = getattr(model, "patch_embed", None)
    size = getattr(patch_embed, "img_size", None) or model.pretrained_cfg["input_size"][1:]
    if tuple(size) == (518, 518) and not tag:  # DINOv2 stores positions for 518 pixels, and is evaluated at 224.
        size = (224, 224)
    cfg["input_size"] = (channels, *size)
    return cfg
