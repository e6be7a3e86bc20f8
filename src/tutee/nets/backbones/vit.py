"""timm's ViT: the embedding, one stage for each block, and the pooling."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from timm.layers import Attention, Mlp, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.nets.backbones.adaptor import Adaptor, Size, grid_of
from tutee.nets.layers.dropping import KeyedDropout, KeyedDropPath
from tutee.nets.layers.linear import is_bare, linear
from tutee.nets.layers.positions import resize_positions, sine_cosine
from tutee.nets.layers.remade import layer_after
from tutee.nets.stage import Flow, Stage

VISIBLE = "_visible"
"""(rows, kept) numbers of the patches that the encoder sees. Without this entry it sees all."""


def hidden_in(stream: str) -> str:
    """The entry with the (rows, patches) flags of those patches that the mask token stands in for."""
    return f"_hidden.{stream}"


def take(tokens: Tensor, index: Tensor) -> Tensor:
    """Return the tokens numbered `index` (rows, k) from each row of `tokens` (rows, n, width)."""
    return tokens.gather(1, index[..., None].expand(-1, -1, tokens.shape[2]))


class Embed(Stage):
    """Turns images into tokens: first the class and register tokens, then the patches."""

    def __init__(self, vit: "ViTAdaptor", mask_token: nn.Parameter | None = None) -> None:
        model = vit.model
        self.prefix = vit.prefix
        tensors = {f"{vit.prefix}.{name}": getattr(model, name) for name in ("cls_token", "reg_token", "pos_embed")}
        parts = tensors | {"mask_token": mask_token} | vit.parts("patch_embed", "pos_drop", "norm_pre")
        super().__init__(f"{vit.prefix}.embed", parts | self.further_parts(vit))
        self.fast = vit.fast
        self.fixed_rows = vit.fixed_position_rows

    def further_parts(self, vit: "ViTAdaptor") -> dict[str, nn.Module]:
        return {}

    def grid(self, images: Tensor) -> Size:
        patch: Any = self.chain[0].patch_size
        return images.shape[2] // patch[0], images.shape[3] // patch[1]

    def run(self, stream: str, flow: Flow) -> Flow:
        images = flow[stream]
        table = self.tensor(f"{self.prefix}.pos_embed")
        if table is not None:
            rows = self.fixed_rows
            if rows:
                table = torch.cat([table[:, : rows.start], table[:, rows].detach(), table[:, rows.stop :]], 1)
            table = resize_positions(table, self.chain[0].grid_size, self.grid(images))  # type: ignore[arg-type]
        return {stream: self.compute(images, table, flow.get(VISIBLE), flow.get(hidden_in(stream)))}

    def spent(self, stream: str) -> tuple[str, ...]:
        return (hidden_in(stream),)

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        table, visible, hidden = args
        embed: Any = self.chain[0]
        height, width = embed.patch_size
        rows = x.shape[0]
        patches = x.shape[2] // height * (x.shape[3] // width)
        if visible is not None and self.fast and is_bare(embed.proj):  # The others are not embedded at all.
            pixels = x.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
            pixels = take(pixels.reshape(rows, patches, -1), visible)
            x = embed.norm(linear(pixels, embed.proj.weight.flatten(1), embed.proj.bias))
            if table is not None:
                x = x + take(table[:, -patches:].expand(rows, -1, -1), visible)
        else:
            x = embed.norm(embed.proj(x).flatten(2).transpose(1, 2))
            x = self._mask(x, hidden)
            if table is not None:
                x = x + table[:, -patches:]
            if visible is not None:
                x = take(x, visible)
        x = self._prepend_tokens(x, table, patches)
        return self.chain[2](self.chain[1](x))

    def _mask(self, x: Tensor, hidden: Tensor | None) -> Tensor:
        """Put the mask token, if there is one, in the place of the hidden patches."""
        if hidden is None:
            return x
        token = self.tensor("mask_token")
        if token is None:
            return x
        return torch.where(hidden[..., None], token.to(x.dtype), x)

    def _prepend_tokens(self, x: Tensor, table: Tensor | None, patches: int) -> Tensor:
        """Put the class and register tokens before the patches, with their positions if the table has them."""
        mounted = [self.tensor(f"{self.prefix}.{name}") for name in ("cls_token", "reg_token")]
        tokens = [token for token in mounted if token is not None]
        if not tokens:
            return x
        leading = torch.cat(tokens, 1)
        if table is not None and table.shape[1] > patches:
            leading = leading + table[:, :-patches]
        return torch.cat([leading.expand(x.shape[0], -1, -1), x], 1)


def _add_branch(x: Tensor, branch: Callable[[Tensor], Tensor], drop: nn.Module) -> Tensor:
    """Return x + drop(branch(x)), without computing the rows that are dropped."""
    if not (isinstance(drop, KeyedDropPath) and drop.training):
        return x + branch(x)
    # With every row kept there is nothing to save, and with none the weights would get no gradient at all.
    # On a GPU, shapes that vary from step to step cost more than the rows do.
    if not x.is_cpu or drop.factors.all() or not drop.factors.any():
        return drop.added_to(x, branch(x))
    rows = drop.factors.nonzero()[:, 0]
    return x.index_add(0, rows, branch(x.index_select(0, rows)).to(x.dtype), alpha=drop.factor)


def _attend(attention: Any, x: Tensor, wanted: Callable[[Tensor], Tensor]) -> Tensor:
    """Return attention's output for the wanted tokens alone, which still attend to all the others."""
    if is_bare(attention.qkv):
        width = attention.qkv.out_features // 3
        weight = attention.qkv.weight
        bias = attention.qkv.bias
        query = linear(wanted(x), weight[:width], None if bias is None else bias[:width])
        key, value = linear(x, weight[width:], None if bias is None else bias[width:]).chunk(2, -1)
    else:
        query, key, value = attention.qkv(x).chunk(3, -1)
        query = wanted(query)
    return _mix(attention, query, key, value)


def _mix(attention: Any, *inputs: Tensor) -> Tensor:
    query, key, value = (t.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for t in inputs)
    mixed = F.scaled_dot_product_attention(attention.q_norm(query), attention.k_norm(key), value)
    return attention.proj(attention.norm(mixed.transpose(1, 2).flatten(2)))


def _attention_branch(block: Any, x: Tensor) -> Tensor:
    return block.ls1(_mix(block.attn, *layer_after(block.attn.qkv, block.norm1, x).chunk(3, -1)))


def _mlp_branch(block: Any, x: Tensor) -> Tensor:
    mlp = block.mlp
    if not (type(mlp) is Mlp and type(mlp.norm) is nn.Identity):
        return block.ls2(mlp(block.norm2(x)))
    return block.ls2(layer_after(mlp.fc2, mlp.act, layer_after(mlp.fc1, block.norm2, x)))


class BlockStage(Stage):
    """A transformer block.

    `keep` says which outputs are used: it is a count of leading tokens, or the entry that holds their numbers.
    """

    def __init__(
        self, path: str, block: Any, fast: bool, keep: int | str | None = None, only: str | None = None
    ) -> None:
        super().__init__(path, {path: block}, only)
        self.keep = keep
        self.whole: str | None = None
        """A stream of which all outputs are used nevertheless."""
        # The short cuts rewrite the standard block, and element-wise dropout is keyed to whole rows.
        standard = type(block) is Block and type(block.attn) is Attention and getattr(block.attn, "gate", None) is None
        self.fast = fast and standard and not any(isinstance(drop, KeyedDropout) for _, drop in self.drops)

    def run(self, stream: str, flow: Flow) -> Flow:
        return {stream: self.compute(flow[stream], self.kept(stream, flow))}

    def kept(self, stream: str, flow: Flow) -> Tensor | int | None:
        """Return the numbers or the count of a stream's tokens whose outputs are used, or None if all are."""
        if stream == self.whole:
            return None
        if isinstance(self.keep, str):
            return flow.get(self.keep)
        return self.keep

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        block: Any = self.chain[0]
        (keep,) = args

        def wanted(tokens: Tensor) -> Tensor:
            if isinstance(keep, Tensor):
                return take(tokens, keep)
            return tokens[:, :keep]

        if self.fast and keep is not None:
            x = wanted(x) + block.drop_path1(block.ls1(_attend(block.attn, block.norm1(x), wanted)))
            return x + block.drop_path2(block.ls2(block.mlp(block.norm2(x))))
        if self.fast and not torch.compiler.is_compiling():  # Compiled blocks need stable shapes.
            x = _add_branch(x, lambda t: _attention_branch(block, t), block.drop_path1)
            return _add_branch(x, lambda t: _mlp_branch(block, t), block.drop_path2)
        if keep is None:
            return block(x)
        return wanted(block(x))


class TokenPool(Stage):
    """A ViT's last norm, and its pooling by the class token or the mean."""

    def __init__(self, vit: "ViTAdaptor", grid: bool, stream: str | None = None) -> None:
        """With a `stream`, only that one gets a grid, since the others may have another size."""
        super().__init__(f"{vit.prefix}.pool", vit.parts("norm", "fc_norm", "head_drop"))
        self.extra = vit.model.num_prefix_tokens
        self.by_token = vit.model.global_pool == "token"
        self.grid = vit.grid if grid else None
        self.stream = stream

    def run(self, stream: str, flow: Flow) -> Flow:
        norm, pooled_norm, drop = self.chain
        tokens = norm(flow[stream])
        if self.by_token:
            pooled = tokens[:, 0]
        else:
            pooled = tokens[:, self.extra :].mean(1)
        pooled = drop(pooled_norm(pooled))
        if not self.grid or self.stream not in (None, stream):
            return {stream: pooled}
        return {stream: pooled, grid_of(stream): pooled_norm(tokens[:, self.extra :]).unflatten(1, self.grid)}


class ViTAdaptor(Adaptor):
    """Cuts a plain ViT into stages, and tells methods about its patch grid."""

    family = "vit"
    embedding: ClassVar[type[Embed]] = Embed
    block: ClassVar[type[BlockStage]] = BlockStage
    fixed_position_rows: slice | None = None

    @classmethod
    def accepts(cls, model: Any) -> bool:
        return (
            type(model) is VisionTransformer
            and type(model.patch_embed) is PatchEmbed
            and model.pos_embed is not None
            and model.global_pool in ("token", "avg")
            and isinstance(model.patch_drop, nn.Identity)
            and not (model.patch_embed.dynamic_img_pad or model.pool_include_prefix)
        )

    @property
    def patch(self) -> Size:
        return self.multiple(self.model)

    @property
    def grid(self) -> Size:
        return self.size[0] // self.patch[0], self.size[1] // self.patch[1]

    def level_ends(self) -> list[str]:
        """Return the blocks at half and three quarters of the depth, which know more of edges than the last."""
        return self._blocks_at(quarters=(2, 3))

    def pooled_depths(self) -> tuple[str, ...]:
        return tuple(self._blocks_at(quarters=(1, 2, 3)))

    def _blocks_at(self, quarters: tuple[int, ...]) -> list[str]:
        counts = sorted({quarter * len(self.model.blocks) // 4 for quarter in quarters})
        return [f"{self.prefix}.blocks.{count - 1}" for count in counts if count]

    def as_grid(self, x: Tensor) -> Tensor:
        return x[:, self.model.num_prefix_tokens :].unflatten(1, self.grid)

    def fix_positions(self, sine: bool) -> None:
        """Stop learning the position table; with `sine`, after filling it with the 2-D sine-cosine code."""
        if self.model.pos_embed is None:
            return
        table = self.model.pos_embed.requires_grad_(False)
        if sine:
            table.copy_(sine_cosine(self.grid, table.shape[2], table.shape[1] - self.grid[0] * self.grid[1]))

    def fix_register_positions(self, zero: bool) -> None:
        """Stop learning the registers' rows of the position table, if it has any. With `zero`, also clear them."""
        model = self.model
        if model.reg_token is not None and model.pos_embed is not None and not model.no_embed_class:
            self.fixed_position_rows = slice(int(model.cls_token is not None), model.num_prefix_tokens)
            if zero:
                model.pos_embed.data[:, self.fixed_position_rows] = 0

    def level_drop_path(self, rate: float) -> None:
        """Give all blocks the same rate of stochastic depth, which timm would let rise with the depth."""
        if not rate:
            return
        for block in self.model.blocks:
            block.drop_path1 = KeyedDropPath(rate)
            block.drop_path2 = KeyedDropPath(rate)

    def encoder(
        self, keep: int | None = None, whole: str | None = None, mask_token: nn.Parameter | None = None
    ) -> list[Stage]:
        """Return the stages that turn images into tokens, up to the last norm.

        With `keep` they give only that many leading tokens, except in the stream named `whole`.
        """
        blocks = [
            self.block(f"{self.prefix}.blocks.{n}", block, self.fast) for n, block in enumerate(self.model.blocks)
        ]
        blocks[-1].keep = keep
        blocks[-1].whole = whole
        return [self.embedding(self, mask_token), *blocks]

    def stages(self, grid: bool = False) -> list[Stage]:
        class_token_only = self.model.global_pool == "token" and not grid
        return [*self.encoder(keep=1 if class_token_only else None), TokenPool(self, grid)]

    def masked_stages(self, stream: str) -> list[Stage]:
        """As `stages`, where one stream gets a grid, and a learnt token in place of the patches in `hidden_in`.

        Behind a frozen embedding the token stays zero, since it would need a backward pass through the whole trunk.
        """
        learns = any(weight.requires_grad for weight in self.model.patch_embed.parameters())
        token = nn.Parameter(torch.zeros(1, self.model.embed_dim), requires_grad=learns)
        keep = 1 if self.model.global_pool == "token" else None
        return [*self.encoder(keep, stream, token), TokenPool(self, True, stream)]
