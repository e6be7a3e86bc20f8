"""SegFormer's Mix Transformer, which timm builds as a PVT v2. Between stages, features are (rows, h, w, width)."""

from typing import Any

from timm.models.pvt_v2 import PyramidVisionTransformerV2
from torch import Tensor

from tutee.nets.backbones.adaptor import Adaptor, Pool, Size
from tutee.nets.stage import Flow, Stage


def scale_of(level: int) -> str:
    """The entry that carries one level's output."""
    return f"_scale.{level}"


class _Block(Stage):
    """A transformer block, which works on the grid as a sequence."""

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        return self.chain[0](x.flatten(1, 2), (x.shape[1], x.shape[2])).reshape(x.shape)


class _Downsample(Stage):
    """The strided embedding that begins a level."""

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        return self.chain[0](x.permute(0, 3, 1, 2))


class _LevelEnd(Stage):
    """The norm that ends a level. It may carry that level's output along for a decoder."""

    carry: str | None = None

    def run(self, stream: str, flow: Flow) -> Flow:
        x = self.compute(flow[stream])
        if self.carry:
            return {stream: x, self.carry: x}
        return {stream: x}


def _pool(chain: list[Any], x: Tensor) -> tuple[Tensor, Tensor]:
    return chain[0](x.mean((1, 2))), x


class MiTAdaptor(Adaptor):
    """Cuts a MiT into its embeddings, blocks and norms."""

    family = "mit"

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return type(model) is PyramidVisionTransformerV2 and model.global_pool == "avg"

    @classmethod
    def multiple(cls, model: Any) -> Size:
        return 4, 4

    @property
    def widths(self) -> list[int]:
        return [level["num_chs"] for level in self.model.feature_info]

    def encoder(self, scales: bool = False) -> list[Stage]:
        """With `scales`, every level's output but the last is carried along under `scale_of`."""
        stages = [self.stage("patch_embed")]
        for number, level in enumerate(self.model.stages):
            path = f"stages.{number}"
            if level.downsample is not None:
                stages.append(self.stage(f"{path}.downsample", kind=_Downsample))
            stages += [self.stage(f"{path}.blocks.{block}", kind=_Block) for block in range(len(level.blocks))]
            end = _LevelEnd(f"{self.prefix}.{path}.norm", self.parts(f"{path}.norm"))
            end.carry = scale_of(number) if scales and level is not self.model.stages[-1] else None
            stages.append(end)
        return stages

    def stages(self, grid: bool = False) -> list[Stage]:
        return [*self.encoder(), Pool(f"{self.prefix}.pool", self.parts("head_drop"), _pool, grid)]
