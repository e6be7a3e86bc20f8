"""Decoders that turn a backbone's features back into patches or pixels."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from timm.layers import LayerNorm
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.nets.backbones.mit import scale_of
from tutee.nets.backbones.vit import VISIBLE, BlockStage, ViTAdaptor
from tutee.nets.layers.dropping import KeyedDropout
from tutee.nets.layers.linear import linear
from tutee.nets.layers.positions import sine_cosine
from tutee.nets.layers.resizing import bilinear
from tutee.nets.stage import Flow, Stage

WANTED = "_wanted"
"""(rows, k) numbers of the tokens to decode. Without this entry, all patches are."""
FEATURES = "_features"
SKETCH = "_sketch"


def patchify(images: Tensor, patch: tuple[int, int]) -> Tensor:
    """Cut (N, C, H, W) images into (N, patches, values). A patch's values run by row, column and channel."""
    cut = images.unflatten(3, (-1, patch[1])).unflatten(2, (-1, patch[0]))
    return cut.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def unpatchify(patches: Tensor, grid: tuple[int, int], patch: tuple[int, int]) -> Tensor:
    cut = patches.reshape(len(patches), *grid, *patch, -1)
    return cut.permute(0, 5, 1, 3, 2, 4).flatten(4, 5).flatten(2, 3)


def xavier(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class EncoderNorm(Stage):
    """A ViT's last norm. With `keep_features`, its patch tokens are carried on as `FEATURES`."""

    def __init__(self, vit: ViTAdaptor) -> None:
        if not isinstance(vit.model.fc_norm, nn.Identity):  # timm moves the norm there when it pools by averaging.
            super().__init__(f"{vit.prefix}.norm", vit.parts("fc_norm"))
        else:
            super().__init__(f"{vit.prefix}.norm", vit.parts("norm"))
        self.extra = vit.model.num_prefix_tokens
        self.keep_features = False

    def run(self, stream: str, flow: Flow) -> Flow:
        tokens = self.compute(flow[stream])
        if self.keep_features:
            return {stream: tokens, FEATURES: tokens[:, self.extra :]}
        return {stream: tokens}


class Bridge(Stage):
    """Narrows the encoder's tokens, fills the hidden places with the mask token, and starts each decoder's stream."""

    def __init__(self, vit: ViTAdaptor, width: int, streams: Sequence[str]) -> None:
        self.extra = vit.model.num_prefix_tokens
        parts: dict[str, Any] = {
            "bridge.embed": nn.Linear(vit.model.embed_dim, width),
            "bridge.mask_token": nn.Parameter(0.02 * torch.randn(1, 1, width)),
            "bridge.positions": sine_cosine(vit.grid, width, self.extra),
        }
        super().__init__("bridge", parts)
        self.streams = streams
        xavier(self)

    def spent(self, stream: str) -> tuple[str, ...]:
        return stream, VISIBLE

    def run(self, stream: str, flow: Flow) -> Flow:
        x = self.compute(flow[stream])
        positions = self.tensor("bridge.positions")
        token = self.tensor("bridge.mask_token")
        assert positions is not None and token is not None
        if VISIBLE in flow:
            hidden = token.to(x.dtype).expand(len(x), positions.shape[1] - self.extra, -1)
            places = flow[VISIBLE][..., None].expand(-1, -1, x.shape[2])
            x = torch.cat([x[:, : self.extra], hidden.scatter(1, places, x[:, self.extra :])], 1)
        return dict.fromkeys(self.streams, x + positions.to(token.dtype))


class PatchOutput(Stage):
    """A patch decoder's last norm and linear layer."""

    def __init__(self, stream: str, width: int, values: int, extra: int, average: bool, fast: bool) -> None:
        super().__init__(
            f"{stream}.out", {f"{stream}.norm": LayerNorm(width), f"{stream}.out": nn.Linear(width, values)}, stream
        )
        self.extra = extra
        self.average = average
        self.fast = fast

    def run(self, stream: str, flow: Flow) -> Flow:
        tokens = flow[stream]
        if WANTED not in flow:
            tokens = tokens[:, self.extra :]
        return {stream: self.compute(tokens)}

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        norm: Any = self.chain[0]
        out: Any = self.chain[1]
        if self.average and self.fast:  # The mean of a linear layer's outputs is one dot product.
            return F.linear(norm(x), out.weight.mean(0, keepdim=True), out.bias.mean(0, keepdim=True))[..., 0]
        values = out(norm(x))
        return values.mean(-1) if self.average else values


def patch_decoder(
    vit: ViTAdaptor, stream: str, width: int, depth: int, heads: int, values: int, average: bool = False
) -> list[Stage]:
    """Return the stages of a transformer decoder for one of the bridge's streams.

    They give (rows, patches, values), or with `average` the mean of each patch's values.
    """
    stages: list[Stage] = [
        BlockStage(
            f"{stream}.blocks.{n}",
            Block(width, heads, qkv_bias=True),
            vit.fast,
            WANTED if n == depth - 1 else None,
            stream,
        )
        for n in range(depth)
    ]
    stages.append(PatchOutput(stream, width, values, vit.model.num_prefix_tokens, average, vit.fast))
    for stage in stages:
        xavier(stage)
    return stages


class Sketcher(Stage):
    """Carries a linear map of the mean over an encoder's last grid, or over its tokens, along as `SKETCH`."""

    def __init__(self, width: int, values: int) -> None:
        super().__init__("sketch", {"sketch": nn.Linear(width, values)})

    def run(self, stream: str, flow: Flow) -> Flow:
        return {SKETCH: self.compute(flow[stream].flatten(1, -2).mean(1))}


class TokenPainter(Stage):
    """Turns a ViT's tokens into pixels, with a linear layer that starts at zero."""

    def __init__(self, vit: ViTAdaptor, channels: int) -> None:
        out = nn.Linear(vit.model.embed_dim, vit.patch[0] * vit.patch[1] * channels)
        nn.init.zeros_(out.weight)
        nn.init.zeros_(out.bias)
        super().__init__("decoder", {"decoder.out": out})
        self.grid = vit.grid
        self.patch = vit.patch
        self.extra = vit.model.num_prefix_tokens

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        return unpatchify(self.chain[0](x[:, self.extra :]), self.grid, self.patch)


class ScalePainter(Stage):
    """Turns a MiT's levels into pixels with SegFormer's all-MLP head, which gives 4x4 for each finest cell."""

    def __init__(self, widths: Sequence[int], width: int, channels: int, dropout: float, fast: bool) -> None:
        parts = {
            "decoder.scales": nn.ModuleList(nn.Linear(inputs, width) for inputs in widths),
            "decoder.fuse": nn.Conv2d(len(widths) * width, width, 1, bias=False),
            "decoder.finish": nn.Sequential(
                nn.BatchNorm2d(width),
                nn.ReLU(),
                KeyedDropout(dropout, channels=True) if dropout else nn.Identity(),
                out := nn.Conv2d(width, 16 * channels, 1),
            ),
        }
        super().__init__("decoder", parts)
        # Start as plain grey: unlearning a random picture takes a short run much of its length.
        nn.init.zeros_(out.weight)
        nn.init.constant_(cast(Tensor, out.bias), 0.5)
        self.carried = tuple(scale_of(level) for level in range(len(widths) - 1))
        self.fast = fast

    def spent(self, stream: str) -> tuple[str, ...]:
        return self.carried

    def run(self, stream: str, flow: Flow) -> Flow:
        return {stream: self.compute(*(flow[name] for name in (*self.carried, stream)))}

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        linears: Any = self.chain[0]
        fuse: Any = self.chain[1]
        scales = (x, *args)
        finest = (x.shape[1], x.shape[2])

        def enlarged(features: Tensor) -> Tensor:
            features = features.permute(0, 3, 1, 2)
            if features.shape[2:] == finest:
                return features
            return bilinear(features, finest)

        if self.fast:  # A 1x1 convolution commutes with resizing, so it folds into each scale's linear map.
            blocks = fuse.weight.flatten(1).chunk(len(scales), 1)
            parts = [
                enlarged(linear(scale, block @ layer.weight, block @ layer.bias))
                for scale, layer, block in zip(scales, linears, blocks, strict=True)
            ]
            fused = sum(parts[1:], parts[0])
        else:
            fused = fuse(torch.cat([enlarged(layer(scale)) for scale, layer in zip(scales, linears, strict=True)], 1))
        return unpatchify(self.chain[2](fused).permute(0, 2, 3, 1), finest, (4, 4))
