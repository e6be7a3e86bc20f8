"""timm's Eva classes, which are ViTs with rotary positions: EVA-02 and DINOv3."""

from typing import Any

from timm.layers import PatchEmbed
from timm.models.eva import Eva, EvaBlock
from torch import Tensor, nn

from tutee.nets.backbones.vit import VISIBLE, BlockStage, Embed, ViTAdaptor
from tutee.nets.stage import PACKED, Flow


def _rotation_of(stream: str) -> str:
    """The entry that carries the angles of a stream's own patch grid."""
    return f"{PACKED}rotation.{stream}"


class _RotaryEmbed(Embed):
    """Also makes the angles that every block turns its queries and keys by."""

    def further_parts(self, vit: ViTAdaptor) -> dict[str, nn.Module]:
        self.any_size = vit.model.dynamic_img_size
        return {} if vit.model.rope is None else vit.parts("rope")

    def run(self, stream: str, flow: Flow) -> Flow:
        written = super().run(stream, flow)
        if len(self.chain) == 3:
            return written
        rope: Any = self.chain[3]
        if self.any_size or not hasattr(rope, "feat_shape"):
            angles = rope.get_embed(shape=self.grid(flow[stream]))
        else:
            angles = rope.get_embed()
        angles = angles.to(flow[stream].device)
        if VISIBLE in flow:
            angles = angles[flow[VISIBLE]][:, None]
        return written | {_rotation_of(stream): angles}


class _RotaryBlock(BlockStage):
    """A block that takes the angles."""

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
