"""A ViT or a MiT in a folder that transformers loads by itself, as a ViTModel or a SegformerModel."""

from pathlib import Path
from typing import Any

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

Converted = tuple[dict[str, Any], dict[str, Tensor], dict[str, Tensor]]
"""The configuration, tensors under timm's names, and tensors that only transformers has."""

_ACTIVATIONS = {"GELU": "gelu", "QuickGELU": "quick_gelu", "GELUTanh": "gelu_pytorch_tanh"}


def _refusal(reason: str) -> InputError:
    return InputError(f"--format hf takes plain ViTs and MiT, and this backbone {reason}; use timm or onnx")


def _vit(model: Any, size: tuple[int, int]) -> Converted:
    if model.cls_token is None or model.global_pool != "token":
        raise _refusal("does not pool by a class token, as transformers' ViT does")
    state, block, width = dict(model.state_dict()), model.blocks[0], model.embed_dim
    if type(block.mlp.act).__name__ not in _ACTIVATIONS:
        raise _refusal(f"has the activation {type(block.mlp.act).__name__}")
    if model.no_embed_class:
        state["pos_embed"] = nn.functional.pad(state["pos_embed"], (0, 0, 1, 0))
    for number in range(len(model.blocks)):  # LayerScale folds into the linear layer before it.
        for scale, layer in (("ls1", "attn.proj"), ("ls2", "mlp.fc2")):
            if (gamma := state.pop(f"blocks.{number}.{scale}.gamma", None)) is not None:
                for name, factor in (("weight", gamma[:, None]), ("bias", gamma)):
                    state[f"blocks.{number}.{layer}.{name}"] = state[f"blocks.{number}.{layer}.{name}"] * factor
    patch = list(model.patch_embed.patch_size)
    config = {
        "model_type": "vit",
        "architectures": ["ViTModel"],
        "image_size": size[0] if size[0] == size[1] else list(size),
        "patch_size": patch[0] if patch[0] == patch[1] else patch,
        "hidden_size": width,
        "num_hidden_layers": len(model.blocks),
        "num_attention_heads": block.attn.num_heads,
        "intermediate_size": block.mlp.fc1.out_features,
        "hidden_act": _ACTIVATIONS[type(block.mlp.act).__name__],
        "qkv_bias": block.attn.qkv.bias is not None,
        "layer_norm_eps": block.norm1.eps,
        "pooler_act": "linear",
    }
    # Left out, the pooler would be made up at random. As the identity, pooler_output is the feature.
    return config, state, {"pooler.dense.weight": torch.eye(width), "pooler.dense.bias": torch.zeros(width)}


def _segformer(model: Any, size: tuple[int, int]) -> Converted:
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
    return config, dict(model.state_dict()), {}


def _processor(preprocessing: Preprocessing) -> dict[str, Any]:
    """ViT's own processor cannot crop. This is the one that DINOv2 uses."""
    (height, width), (mean, std) = preprocessing.resized, preprocessing.folded()
    keeps_shape = height == width and preprocessing.crop_mode != "squash"
    pixel_format = preprocessing.pixel_format
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": height} if keeps_shape else {"height": height, "width": width},
        "resample": int(Image.Resampling[preprocessing.interpolation.upper()]),
        "do_center_crop": True,
        "crop_size": dict(zip(("height", "width"), preprocessing.size, strict=True)),
        "rescale_factor": 1 / full_scale(pixel_format.dtype),
        "image_mean": mean,
        "image_std": std,
        "do_convert_rgb": pixel_format.channels == 3 and pixel_format.fits_pillow,
    }


def write_hf_folder(folder: Path, model: Any, preprocessing: Preprocessing) -> None:
    convert = {"vit": _vit, "mit": _segformer}.get(adaptor_for(model).family)
    if convert is None:
        raise _refusal(f"is a {type(model).__name__}")
    config, state, tensors = convert(model, preprocessing.size)
    names = {key: their_keys(key, FAMILIES[config["model_type"]].rules) for key in state}
    if homeless := [key for key, theirs in names.items() if not theirs or key.startswith("norm_pre")]:
        raise _refusal(f"has tensors that transformers has no place for ({some(homeless, 2)})")
    for key, theirs in names.items():
        tensors |= {
            name: part.contiguous().clone() for name, part in zip(theirs, state[key].chunk(len(theirs)), strict=True)
        }
    config |= {"num_channels": preprocessing.pixel_format.channels, "tutee": reading_record(preprocessing)}
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", _processor(preprocessing))
    save_checked(tensors, folder / "model.safetensors", {"format": "pt"})
