"""timm's Swin: the embedding, then one stage for each merging layer and each block."""

from typing import Any

from timm.models.swin_transformer import SwinTransformer
from torch import Tensor, nn

from tutee.nets.backbones.adaptor import Adaptor, Pool, Size
from tutee.nets.stage import Stage


def _pool(chain: list[Any], x: Tensor) -> tuple[Tensor, Tensor]:
    norm, head = chain
    x = norm(x)
    return head(x), x


class SwinAdaptor(Adaptor):
    """Cuts a Swin transformer into stages."""

    family = "swin"

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return type(model) is SwinTransformer

    @classmethod
    def size_args(cls, model: Any, size: Size) -> dict[str, Any]:
        return {"img_size": size, "strict_img_size": False}

    def stages(self, grid: bool = False) -> list[Stage]:
        stages = [self.stage("patch_embed")]
        for number, layer in enumerate(self.model.layers):
            if not isinstance(layer.downsample, nn.Identity):
                stages.append(self.stage(f"layers.{number}.downsample"))
            stages += self.each(f"layers.{number}.blocks")
        return [*stages, Pool(f"{self.prefix}.pool", self.parts("norm", "head"), _pool, grid)]
