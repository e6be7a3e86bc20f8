"""A small ViT behind a convolutional stem (Xiao et al. 2021), which learns from far fewer images than a plain one."""

from typing import Any

from timm.layers import HybridEmbed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from tutee.nets.backbones.adaptor import Size
from tutee.nets.backbones.vit import Embed, ViTAdaptor

_CELLS = (2, 2)  # Of the stem's output in one patch. The published hybrids have other numbers, and stay whole.


class _StemEmbed(Embed):
    """Its patches are those of the stem's output. Their fields overlap, so it cannot leave any out."""

    def grid(self, images: Tensor) -> Size:
        embed: Any = self.chain[0]
        return embed.dynamic_feat_size(images.shape[2:])

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        table, _, hidden = args
        embed: Any = self.chain[0]
        x = self._mask(embed.proj(embed.backbone(x)).flatten(2).transpose(1, 2), hidden)
        patches = x.shape[1]
        x = self._prepend_tokens(x + table[:, -patches:], table, patches)
        return self.chain[2](self.chain[1](x))


class HybridAdaptor(ViTAdaptor):
    """Cuts it as a plain ViT is cut, with the stem in the embedding."""

    family = "hybrid"
    embedding = _StemEmbed

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return (
            type(model) is VisionTransformer
            and type(model.patch_embed) is HybridEmbed
            and model.patch_embed.patch_size == _CELLS
            and model.pos_embed is not None
            and model.global_pool in ("token", "avg")
            and isinstance(model.patch_drop, nn.Identity)
        )

    @classmethod
    def multiple(cls, model: Any) -> Size:
        return model.patch_embed.feat_ratio(as_scalar=False)
