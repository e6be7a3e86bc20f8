"""Augmentation for each kind of image. A preset only fills in `views` settings, so each can still be set."""

from typing import Any

# Seen from above or through a lens there is no up, and colour is a stain, a band or a defect: it has meaning.
_NO_UP = {"vertical_flip": 0.5, "quarter_turns": True}
_TRUE_COLOUR = {"hue": 0.0, "grey": 0.0, "solarise": (0.0, 0.0, 0.0)}

PRESETS: dict[str, dict[str, Any]] = {
    "natural": {"vertical_flip": 0.0, "quarter_turns": False},
    "microscopy": _NO_UP | _TRUE_COLOUR | {"saturation": 0.1, "aspect": (0.9, 1.1)},
    "satellite": _NO_UP | _TRUE_COLOUR | {"saturation": 0.1, "brightness": 0.3, "contrast": 0.3},
    "industrial": _NO_UP
    | _TRUE_COLOUR
    | {"saturation": 0.0, "brightness": 0.2, "contrast": 0.2, "blur": (0.0, 0.0, 0.0)},
}
