"""A ViT or a MiT in a folder that transformers loads by itself, as a ViTModel or a SegformerModel."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from tutee.data.images.picture import full_scale
from tutee.data.preprocess import Preprocessing
from tutee.model_io.formats import reading_record
from tutee.model_io.transformers_names import FAMILIES, their_keys
from tutee.nets.backbones.families import adaptor_for
from tutee.system.errors import InputError, some
from tutee.system.files import write_json
from tutee.system.tensor_files import save_checked

_ACTIVATIONS = {"GELU": "gelu", "QuickGELU": "quick_gelu", "GELUTanh": "gelu_pytorch_tanh"}


class _Converted(NamedTuple):
    """A backbone as transformers describes it."""

    config: dict[str, Any]
    state: dict[str, Tensor]
    """The tensors, still under timm's names."""
    extra: dict[str, Tensor]
    """Tensors that only transformers has, under its names."""


def _refusal(reason: str) -> InputError:
    return InputError(f"--format hf takes plain ViTs and MiT, and this backbone {reason}; use timm or onnx")


def _number_or_pair(sides: tuple[int, int]) -> int | list[int]:
    if sides[0] == sides[1]:
        return sides[0]
    return list(sides)


def _fold_layer_scales(state: dict[str, Tensor], blocks: int) -> None:
    """transformers' ViT has no LayerScale, so each is multiplied into the linear layer before it."""
    for number in range(blocks):
        for scale, layer in (("ls1", "attn.proj"), ("ls2", "mlp.fc2")):
            gamma = state.pop(f"blocks.{number}.{scale}.gamma", None)
            if gamma is None:
                continue
            linear = f"blocks.{number}.{layer}"
            state[f"{linear}.weight"] = state[f"{linear}.weight"] * gamma[:, None]
            state[f"{linear}.bias"] = state[f"{linear}.bias"] * gamma


def _vit(model: Any, size: tuple[int, int]) -> _Converted:
    if model.cls_token is None or model.global_pool != "token":
        raise _refusal("does not pool by a class token, as transformers' ViT does")
    block = model.blocks[0]
    activation = type(block.mlp.act).__name__
    if activation not in _ACTIVATIONS:
        raise _refusal(f"has the activation {activation}")

    state = dict(model.state_dict())
    if model.no_embed_class:  # transformers always gives the class token a position, so that one is zero.
        state["pos_embed"] = nn.functional.pad(state["pos_embed"], (0, 0, 1, 0))
    _fold_layer_scales(state, len(model.blocks))

    width = model.embed_dim
    config = {
        "model_type": "vit",
        "architectures": ["ViTModel"],
        "image_size": _number_or_pair(size),
        "patch_size": _number_or_pair(model.patch_embed.patch_size),
        "hidden_size": width,
        "num_hidden_layers": len(model.blocks),
        "num_attention_heads": block.attn.num_heads,
        "intermediate_size": block.mlp.fc1.out_features,
        "hidden_act": _ACTIVATIONS[activation],
        "qkv_bias": block.attn.qkv.bias is not None,
        "layer_norm_eps": block.norm1.eps,
        "pooler_act": "linear",
    }
    # Left out, the pooler would be made up at random. As the identity, pooler_output is the feature.
    pooler = {"pooler.dense.weight": torch.eye(width), "pooler.dense.bias": torch.zeros(width)}
    return _Converted(config, state, pooler)


def _segformer(model: Any) -> _Converted:
    blocks = [level.blocks[0] for level in model.stages]
    config = {
        "model_type": "segformer",
        "architectures": ["SegformerModel"],
        "depths": [len(level.blocks) for level in model.stages],
        "hidden_sizes": [block.mlp.fc1.in_features for block in blocks],
        "num_attention_heads": [block.attn.num_heads for block in blocks],
        "sr_ratios": [block.attn.sr.stride[0] if block.attn.sr else 1 for block in blocks],
        "mlp_ratios": [block.mlp.fc1.out_features // block.mlp.fc1.in_features for block in blocks],
        "layer_norm_eps": blocks[0].norm1.eps,
    }
    return _Converted(config, dict(model.state_dict()), {})


def _processor(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the configuration of the processor that DINOv2 uses. ViT's own cannot crop."""
    height, width = preprocessing.resized
    size = {"height": height, "width": width}
    if height == width and preprocessing.crop_mode != "squash":
        size = {"shortest_edge": height}
    mean, std = preprocessing.folded()
    pixel_format = preprocessing.pixel_format
    return {
        "image_processor_type": "BitImageProcessor",
        "size": size,
        "resample": int(Image.Resampling[preprocessing.interpolation.upper()]),
        "do_center_crop": True,
        "crop_size": {"height": preprocessing.size[0], "width": preprocessing.size[1]},
        "rescale_factor": 1 / full_scale(pixel_format.dtype),
        "image_mean": mean,
        "image_std": std,
        "do_convert_rgb": pixel_format.channels == 3 and pixel_format.fits_pillow,
    }


def _convert(model: Any, size: tuple[int, int]) -> _Converted:
    family = adaptor_for(model).family
    if family == "vit":
        return _vit(model, size)
    if family == "mit":
        return _segformer(model)
    raise _refusal(f"is a {type(model).__name__}")


def _under_their_names(converted: _Converted) -> dict[str, Tensor]:
    """Rename the tensors, and split those that timm stacks, such as the queries, keys and values."""
    rules = FAMILIES[converted.config["model_type"]].rules
    names = {key: their_keys(key, rules) for key in converted.state}
    unplaced = [key for key, theirs in names.items() if not theirs or key.startswith("norm_pre")]
    if unplaced:
        raise _refusal(f"has tensors that transformers has no place for ({some(unplaced, 2)})")

    tensors = dict(converted.extra)
    for key, theirs in names.items():
        parts = converted.state[key].chunk(len(theirs))
        for name, part in zip(theirs, parts, strict=True):
            tensors[name] = part.contiguous().clone()
    return tensors


def write_hf_folder(folder: Path, model: Any, preprocessing: Preprocessing) -> None:
    """Write a timm model and its preprocessing in transformers' layout, or refuse a model that has none there."""
    converted = _convert(model, preprocessing.size)
    tensors = _under_their_names(converted)
    config = dict(converted.config)
    config["num_channels"] = preprocessing.pixel_format.channels
    config["tutee"] = reading_record(preprocessing)
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", _processor(preprocessing))
    save_checked(tensors, folder / "model.safetensors", {"format": "pt"})
