"""How large an input may be. Each limit is a setting of the same name under `data`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tutee.system.errors import UnreadableImage

MOST_BLOCKS = 1000
"""The most blocks of a backbone or a decoder. This limit has no setting."""
_ALWAYS_UNPACKED = 2**28  # A blank mask shrinks a thousandfold, and is no bomb.


@dataclass(frozen=True, kw_only=True)
class Limits:
    """An image past one of these is refused before its pixels are read."""

    max_pixels: int = 200_000_000
    max_bands: int = 4096
    max_aspect: int = 10_000
    max_bytes: int = 2**32
    max_expansion: int = 200

    @staticmethod
    def among(data: Mapping[str, Any]) -> "Limits":
        """Pick the limits out of a table of `data` settings. Those that it lacks keep their defaults."""
        return Limits(**{name: data[name] for name in LIMITS if name in data})

    def check_shape(self, height: int, width: int, bands: int = 1) -> None:
        """Refuse an image of this shape if it is over a limit. Each further 32 bands count its pixels once more."""
        if bands > self.max_bands:
            raise self._over(f"{bands:,} bands", "max_bands")
        if height * width * math.ceil(bands / 32) > self.max_pixels:
            shape = f"{height} x {width}"
            if bands > 32:
                shape += f" x {bands}"
            raise self._over(f"{shape} pixels", "max_pixels")
        if max(height, width) > self.max_aspect * min(height, width):
            raise self._over(f"the aspect ratio of {height} x {width}", "max_aspect")

    def check_bytes(self, size: int, packed: int | None = None) -> None:
        """Refuse a file of `size` bytes if it is over a limit. `packed` is its size within an archive."""
        if size > self.max_bytes:
            raise self._over(f"{size:,} bytes", "max_bytes")
        if packed is not None and size > max(_ALWAYS_UNPACKED, self.max_expansion * packed):
            raise self._over(f"unpacking {packed:,} bytes to {size:,}", "max_expansion")

    def _over(self, what: str, name: str) -> UnreadableImage:
        return UnreadableImage(f"{what} is over the limit of {getattr(self, name):,} (data.{name})")


LIMITS = tuple(field.name for field in fields(Limits))
USUAL = Limits()
