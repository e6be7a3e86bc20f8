"""timm's ConvNeXt: the stem, then one stage for each downsampling layer and each block."""

from typing import Any

from timm.models.convnext import ConvNeXt
from torch import Tensor, nn

from tutee.nets.backbones.adaptor import Adaptor, Pool
from tutee.nets.stage import Stage


def _pool(chain: list[Any], x: Tensor) -> tuple[Tensor, Tensor]:
    norm, head = chain
    x = norm(x)
    return head(x), x.permute(0, 2, 3, 1)


class ConvNeXtAdaptor(Adaptor):
    """Cuts a ConvNeXt into stages."""

    family = "convnext"
    channels_first = True

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return type(model) is ConvNeXt

    def stages(self, grid: bool = False) -> list[Stage]:
        stages = [self.stage("stem")]
        for number, level in enumerate(self.model.stages):
            if not isinstance(level.downsample, nn.Identity):
                stages.append(self.stage(f"stages.{number}.downsample"))
            stages += self.each(f"stages.{number}.blocks")
        return [*stages, Pool(f"{self.prefix}.pool", self.parts("norm_pre", "head"), _pool, grid)]
