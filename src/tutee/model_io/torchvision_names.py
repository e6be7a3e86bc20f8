"""torchvision's names for the tensors of its ViTs and ConvNeXts, as timm's. Its ResNets already have timm's."""

import re
from collections.abc import Callable, Mapping

from torch import Tensor

_Rules = Mapping[str, str | Callable[[re.Match[str]], str]]
_VIT: _Rules = {
    r"^class_token": "cls_token",
    r"^conv_proj": "patch_embed.proj",
    r"^encoder\.pos_embedding": "pos_embed",
    r"^encoder\.ln\.": "norm.",
    r"^encoder\.layers\.encoder_layer_": "blocks.",
    r"\.ln_(\d)": r".norm\1",
    r"self_attention\.in_proj_": "attn.qkv.",
    r"self_attention\.out_proj": "attn.proj",
    r"mlp\.(0|linear_1)\.": "mlp.fc1.",
    r"mlp\.(3|linear_2)\.": "mlp.fc2.",
}
_CONVNEXT_BLOCK = {"0": ".conv_dw", "2": ".norm", "3": ".mlp.fc1", "5": ".mlp.fc2"}
_CONVNEXT: _Rules = {
    r"^features\.0\.": "stem.",
    r"^features\.([1357])\.": lambda found: f"stages.{int(found[1]) // 2}.blocks.",
    r"^features\.([246])\.": lambda found: f"stages.{int(found[1]) // 2}.downsample.",
    r"\.block\.(\d)": lambda found: _CONVNEXT_BLOCK[found[1]],
    r"layer_scale": "gamma",
    r"^classifier\.0": "head.norm",
}


def as_timm(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a torchvision model's tensors under timm's names. Any other state is returned as it is."""
    if "class_token" in state:
        rules = _VIT
    elif "features.1.0.layer_scale" in state:
        rules = _CONVNEXT
    else:
        return state

    renamed = {}
    for key, tensor in state.items():
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)
        if key.endswith("gamma"):  # torchvision keeps LayerScale as C x 1 x 1.
            tensor = tensor.flatten()
        renamed[key] = tensor
    return renamed
