"""Networks whose insides tutee does not know, and therefore never rearranges."""

from collections.abc import Iterator

from torch import nn


class Opaque(nn.Module):
    """Its `forward` may use its layers in any order, and may rely on their outputs' layout in memory."""


def known_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules of `model`, without those inside an opaque one."""
    yield model
    if not isinstance(model, Opaque):
        for child in model.children():
            yield from known_modules(child)
