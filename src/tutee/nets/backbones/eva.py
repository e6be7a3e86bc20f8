"""timm's Eva classes, which are ViTs with rotary positions: EVA-02 and DINOv3."""

from typing import Any, cast

import torch
from timm.layers import PatchEmbed
from timm.models.eva import Eva, EvaBlock
from torch import Tensor, nn

from tutee.nets.backbones.adaptor import Size
from tutee.nets.backbones.vit import VISIBLE, BlockStage, Embed, ViTAdaptor
from tutee.nets.stage import PACKED, Flow, Stage


def _rotation_of(stream: str) -> str:
    """The entry that carries the angles of a stream's own patch grid."""
    return f"{PACKED}rotation.{stream}"


class _RotaryEmbed(Embed):
    """Also makes the angles that every block turns its queries and keys by."""

    def further_parts(self, vit: ViTAdaptor) -> dict[str, nn.Module]:
        self.any_size = vit.model.dynamic_img_size
        self._kept_angles: dict[tuple[Size, torch.device], Tensor] = {}
        return {} if vit.model.rope is None else vit.parts("rope")

    def run(self, stream: str, flow: Flow) -> Flow:
        written = super().run(stream, flow)
        if len(self.chain) == 3:
            return written
        angles = self._angles(self.grid(flow[stream]), flow[stream].device)
        if VISIBLE in flow:
            angles = angles[flow[VISIBLE]][:, None]
        return written | {_rotation_of(stream): angles}

    def _angles(self, grid: Size, device: torch.device) -> Tensor:
        """timm makes them partly on the CPU, so they are kept for each grid."""
        if torch.compiler.is_compiling():
            return self._made_angles(grid).to(device)
        if (grid, device) not in self._kept_angles:
            with torch.inference_mode(False):
                self._kept_angles[grid, device] = self._made_angles(grid).to(device)
        return self._kept_angles[grid, device]

    def _made_angles(self, grid: Size) -> Tensor:
        rope: Any = self.chain[3]
        if self.any_size or not hasattr(rope, "feat_shape"):
            return rope.get_embed(shape=grid)
        return rope.get_embed()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """torch calls this to change the type or the device."""
        self._kept_angles.clear()
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]


class _RotaryBlock(BlockStage):
    """A block that takes the angles."""

    is_last = False

    def spent(self, stream: str) -> tuple[str, ...]:
        return (_rotation_of(stream),) if self.is_last else ()

    def run(self, stream: str, flow: Flow) -> Flow:
        return {stream: self.compute(flow[stream], self.kept(stream, flow), flow.get(_rotation_of(stream)))}

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        keep, angles = args
        return self.chain[0](x, rope=angles)[:, :keep]


class EvaAdaptor(ViTAdaptor):
    """Cuts an Eva as a plain ViT is cut."""

    family = "eva"
    embedding = _RotaryEmbed
    block = _RotaryBlock

    def encoder(
        self, keep: int | None = None, whole: str | None = None, mask_token: nn.Parameter | None = None
    ) -> list[Stage]:
        stages = super().encoder(keep, whole, mask_token)
        cast(_RotaryBlock, stages[-1]).is_last = True
        return stages

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return (
            type(model) is Eva
            and type(model.patch_embed) is PatchEmbed
            and all(type(block) is EvaBlock for block in model.blocks)
            and model.global_pool in ("token", "avg")
            and model.patch_drop is None
            and not (model.patch_embed.dynamic_img_pad or getattr(model, "rope_mixed", False))
        )
