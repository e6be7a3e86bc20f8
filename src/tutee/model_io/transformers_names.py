"""How transformers' checkpoints spell timm's architectures and tensors. The same table serves import and export."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from tutee.model_io.processors import CLIP, HALVES, IMAGENET, Moments
from tutee.nets.backbones.architecture import Architecture
from tutee.system.errors import InputError

Config = Mapping[str, Any]
Rules = list[tuple[str, str]]
"""A pattern for the start of a timm key and its replacement. `{a,b}` marks tensors that timm stacks into one."""


class Family(NamedTuple):
    """How to read one of transformers' model types."""

    architecture: Callable[[Config], Architecture]
    rules: Rules
    prefix: str
    """What a model with a task head puts before the backbone's keys."""
    ignored: str
    """Keys outside the backbone."""
    processor: str
    """Its image processor, unless the model names another."""
    moments: Moments = IMAGENET
    """The mean and deviation that it was trained with, for a model that has no processor."""
    antialias: bool = False
    """Whether it filters its positions as it resizes them."""
    prepare: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict
    """What renaming alone cannot do."""


SWIGLU_VIT = "vit_giant_patch14_dinov2"
"""The name under which timm builds a ViT of any size with SwiGLU. No argument that JSON can hold asks for that."""


def ratio_for(hidden: int, width: int) -> float:
    """Return the `mlp_ratio` from which timm, which rounds down, gets this hidden width."""
    ratio = hidden / width
    if int(ratio * width) == hidden:
        return ratio
    return (hidden + 0.5) / width


_ACTIVATIONS = {"gelu": "gelu", "quick_gelu": "quick_gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def _vit_args(config: Config) -> dict[str, Any]:
    activation = config.get("hidden_act", "gelu")
    width = config.get("hidden_size", 768)
    if activation not in _ACTIVATIONS:
        raise InputError("this model's feed-forward layers are not supported; use timm's copy of it")
    return {
        "img_size": config.get("image_size", 224),
        "patch_size": config.get("patch_size", 16),
        "in_chans": config.get("num_channels", 3),
        "embed_dim": width,
        "depth": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 12),
        "mlp_ratio": config.get("mlp_ratio") or ratio_for(config.get("intermediate_size", 3072), width),
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": _ACTIVATIONS[activation],
    }


def _vit(config: Config) -> Architecture:
    return Architecture("vit_base_patch16_224").with_args(_vit_args(config))


def _dinov2(config: Config) -> Architecture:
    args = _vit_args(config) | {"init_values": 1.0}
    registers = config.get("num_register_tokens")
    if registers:
        args |= {"reg_tokens": registers, "no_embed_class": True}
    if not config.get("use_swiglu_ffn"):
        return Architecture("vit_base_patch16_224").with_args(args)

    # DINOv2's SwiGLU is two thirds as wide as a plain layer, rounded up to a multiple of 8. timm packs its two halves.
    width = int(args["embed_dim"])
    plain_hidden = int(width * args["mlp_ratio"])
    hidden = (int(plain_hidden * 2 / 3) + 7) // 8 * 8
    return Architecture(SWIGLU_VIT).with_args(args | {"mlp_ratio": ratio_for(2 * hidden, width), "act_layer": "silu"})


def _swiglu_renamed(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.replace("weights_in", "fc1").replace("weights_out", "fc2"): tensor for key, tensor in theirs.items()}


def _class_position_folded(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add the class token's position to the token itself.

    Registers have no position, and timm gives positions either to all of the leading tokens or to none.
    """
    table = theirs.get("embeddings.position_embeddings")
    if table is None or theirs["embeddings.register_tokens"].numel() == 0:
        return {key: tensor for key, tensor in theirs.items() if tensor.numel()}
    token = theirs["embeddings.cls_token"] + table[:, :1]
    return theirs | {"embeddings.cls_token": token, "embeddings.position_embeddings": table[:, 1:]}


def _dinov3(config: Config) -> Architecture:
    defaults = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    args = _vit_args({**defaults, **config, "hidden_act": "gelu"})  # The architecture's name decides the activation.
    del args["act_layer"]
    args |= {
        "qkv_bias": config.get("query_bias", True),
        "qkv_fused": False,
        "num_reg_tokens": config.get("num_register_tokens", 0),
        "rope_temperature": config.get("rope_theta", 100.0),
        "global_pool": "token",
    }
    if config.get("use_gated_mlp"):
        return Architecture("vit_small_plus_patch16_dinov3_qkvb").with_args(args)
    return Architecture("vit_small_patch16_dinov3_qkvb").with_args(args)


def _layers_at_top(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix("model."): tensor for key, tensor in theirs.items()}


def _siglip(config: Config) -> Architecture:
    vision = {"hidden_act": "gelu_pytorch_tanh", **config.get("vision_config", config)}
    if not vision.get("vision_use_head", True):
        raise InputError("this SigLIP model has no pooling head, and so no feature of a whole image")
    return Architecture("vit_base_patch16_siglip_224").with_args(_vit_args(vision))


def _pooling_unpacked(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """SigLIP's pooling head packs its queries, keys and values together, and timm keeps the queries apart."""
    for kind in ("weight", "bias"):
        packed = theirs.pop(f"head.attention.in_proj_{kind}", None)
        if packed is not None:
            theirs[f"head.q.{kind}"], theirs[f"head.kv.{kind}"] = packed.tensor_split([len(packed) // 3])
    return theirs


def _clip(config: Config) -> Architecture:
    vision = {"hidden_act": "quick_gelu", "patch_size": 32, **config.get("vision_config", config)}
    return Architecture("vit_base_patch16_clip_224").with_args(_vit_args(vision))


def _segformer(config: Config) -> Architecture:
    names = {
        "depths": "depths",
        "embed_dims": "hidden_sizes",
        "num_heads": "num_attention_heads",
        "sr_ratios": "sr_ratios",
        "mlp_ratios": "mlp_ratios",
        "in_chans": "num_channels",
    }
    return Architecture("pvt_v2_b0").with_args({ours: config[theirs] for ours, theirs in names.items()})


def _resnet(config: Config) -> Architecture:
    if config.get("downsample_in_first_stage") or config.get("downsample_in_bottleneck"):
        raise InputError("this ResNet's strides are not supported; use timm's copy of it")
    name = "resnet18"
    channels = list(config["hidden_sizes"])
    if config["layer_type"] == "bottleneck":
        name = "resnet50"
        channels = [width // 4 for width in channels]  # timm states the width inside a block.
    args = {"layers": config["depths"], "channels": channels, "in_chans": config.get("num_channels", 3)}
    return Architecture(name).with_args(args)


_LAYER = r"encoder.layer.\1."
_VIT_COMMON: Rules = [
    ("cls_token", "embeddings.cls_token"),
    ("pos_embed", "embeddings.position_embeddings"),
    ("patch_embed.proj", "embeddings.patch_embeddings.projection"),
    ("norm", "layernorm"),
    (r"blocks.(\d+).attn.qkv", _LAYER + "attention.attention.{query,key,value}"),
    (r"blocks.(\d+).attn.proj", _LAYER + "attention.output.dense"),
]
_VIT: Rules = [
    *_VIT_COMMON,
    (r"blocks.(\d+).norm1", _LAYER + "layernorm_before"),
    (r"blocks.(\d+).norm2", _LAYER + "layernorm_after"),
    (r"blocks.(\d+).mlp.fc1", _LAYER + "intermediate.dense"),
    (r"blocks.(\d+).mlp.fc2", _LAYER + "output.dense"),
]
_DINOV2: Rules = [
    *_VIT_COMMON,
    (r"blocks.(\d+).ls(\d).gamma", _LAYER + r"layer_scale\2.lambda1"),
    (r"blocks.(\d+).", _LAYER),
    ("reg_token", "embeddings.register_tokens"),
]
_DINOV3: Rules = [
    ("cls_token", "embeddings.cls_token"),
    ("reg_token", "embeddings.register_tokens"),
    ("patch_embed.proj", "embeddings.patch_embeddings"),
    ("norm", "norm"),
    *(
        (rf"blocks.(\d+).{ours}", rf"layer.\1.{theirs}")
        for ours, theirs in [
            (r"gamma_(\d)", r"layer_scale\2.lambda1"),
            ("attn.proj", "attention.o_proj"),
            ("attn.", "attention."),
            ("mlp.fc1_g", "mlp.gate_proj"),
            ("mlp.fc1(_x)?", "mlp.up_proj"),
            ("mlp.fc2", "mlp.down_proj"),
            ("", ""),
        ]
    ),
]
_CLIP: Rules = [
    ("cls_token", "embeddings.class_embedding"),
    ("pos_embed", "embeddings.position_embedding.weight"),
    ("patch_embed.proj", "embeddings.patch_embedding"),
    ("norm_pre", "pre_layrnorm"),
    ("norm", "post_layernorm"),
    (r"blocks.(\d+).attn.qkv", r"encoder.layers.\1.self_attn.{q,k,v}_proj"),
    (r"blocks.(\d+).attn.proj", r"encoder.layers.\1.self_attn.out_proj"),
    (r"blocks.(\d+).norm", r"encoder.layers.\1.layer_norm"),
    ("blocks", "encoder.layers"),
]
_SIGLIP: Rules = [
    ("attn_pool.latent", "head.probe"),
    ("attn_pool.proj", "head.attention.out_proj"),
    ("attn_pool.norm", "head.layernorm"),
    ("attn_pool", "head"),
    *_CLIP,
]
_MIX_BLOCK = {
    "norm": "layer_norm_",
    "attn.q.": "attention.self.query.",
    "attn.kv": "attention.self.{key,value}",
    "attn.sr": "attention.self.sr",
    "attn.norm": "attention.self.layer_norm",
    "attn.proj": "attention.output.dense",
    "mlp.fc": "mlp.dense",
    "mlp.dwconv": "mlp.dwconv.dwconv",
}
_SEGFORMER: Rules = [
    ("patch_embed.proj", "encoder.patch_embeddings.0.proj"),
    ("patch_embed.norm", "encoder.patch_embeddings.0.layer_norm"),
    (r"stages.(\d).downsample.proj", r"encoder.patch_embeddings.\1.proj"),
    (r"stages.(\d).downsample.norm", r"encoder.patch_embeddings.\1.layer_norm"),
    (r"stages.(\d).norm", r"encoder.layer_norm.\1"),
    *((rf"stages.(\d).blocks.(\d+).{ours}", rf"encoder.block.\1.\2.{theirs}") for ours, theirs in _MIX_BLOCK.items()),
]
_RESNET: Rules = [
    ("conv1", "embedder.embedder.convolution"),
    ("bn1", "embedder.embedder.normalization"),
    *(
        (rf"layer{level + 1}.(\d+).{ours}", rf"encoder.stages.{level}.layers.\1.{theirs}")
        for level in range(4)
        for ours, theirs in [
            ("downsample.0", "shortcut.convolution"),
            ("downsample.1", "shortcut.normalization"),
            *((f"conv{n + 1}", f"layer.{n}.convolution") for n in range(3)),
            *((f"bn{n + 1}", f"layer.{n}.normalization") for n in range(3)),
        ]
    ),
]

_HEADS = r"classifier\.|pooler\.|decoder\.|decode_head\.|embeddings\.mask_token"
_TEXT = r"text_|logit_|visual_projection|embeddings\.position_ids"
_CLIP_FAMILY = Family(_clip, _CLIP, "vision_model.", _TEXT, "CLIP", CLIP)
_SIGLIP_FAMILY = Family(_siglip, _SIGLIP, "vision_model.", _TEXT, "Siglip", HALVES, prepare=_pooling_unpacked)
FAMILIES = {
    "vit": Family(_vit, _VIT, "vit.", _HEADS, "ViT", HALVES),
    "vit_mae": Family(_vit, _VIT, "vit.", _HEADS, "ViT"),
    "dinov2": Family(_dinov2, _DINOV2, "dinov2.", _HEADS, "Bit", prepare=_swiglu_renamed),
    "dinov2_with_registers": Family(
        _dinov2,
        _DINOV2,
        "dinov2_with_registers.",
        _HEADS,
        "Bit",
        antialias=True,
        prepare=lambda theirs: _class_position_folded(_swiglu_renamed(theirs)),
    ),
    "dinov3_vit": Family(_dinov3, _DINOV3, "dinov3_vit.", _HEADS, "DINOv3ViT", prepare=_layers_at_top),
    "siglip": _SIGLIP_FAMILY,
    "siglip_vision_model": _SIGLIP_FAMILY,
    "clip": _CLIP_FAMILY,
    "clip_vision_model": _CLIP_FAMILY,
    "segformer": Family(_segformer, _SEGFORMER, "segformer.", _HEADS, "Segformer"),
    "resnet": Family(_resnet, _RESNET, "resnet.", _HEADS, "ConvNext"),
}


def their_keys(key: str, rules: Rules) -> list[str]:
    """Return transformers' names for the tensors that make up timm's `key`, in the order that timm stacks them.

    The list is empty if the key has no counterpart.
    """
    for pattern, replacement in rules:
        match = re.match(pattern.replace(".", r"\."), key)
        if match:
            return _expand_braces(match.expand(replacement) + key[match.end() :])
    return []


def _expand_braces(name: str) -> list[str]:
    """Turn "a.{b,c}.d" into ["a.b.d", "a.c.d"]."""
    braces = re.fullmatch(r"(.*)\{(.*)\}(.*)", name)
    if not braces:
        return [name]
    before, choices, after = braces.groups()
    return [before + choice + after for choice in choices.split(",")]
