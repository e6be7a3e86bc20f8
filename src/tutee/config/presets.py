"""Groups of settings that go together: augmentation for each kind of image, and what ImageNet's recipes share."""

from typing import Any

# Seen from above or through a lens there is no up, and colour is a stain, a band or a defect: it has meaning.
_NO_UP = {"vertical_flip": 0.5, "quarter_turns": True}
_TRUE_COLOUR = {"hue": 0.0, "grey": 0.0, "solarise": (0.0, 0.0, 0.0)}

# A preset only fills in `views` settings, so each can still be set.
PRESETS: dict[str, dict[str, Any]] = {
    "natural": {"vertical_flip": 0.0, "quarter_turns": False},
    "microscopy": _NO_UP | _TRUE_COLOUR | {"saturation": 0.1, "aspect": (0.9, 1.1)},
    "satellite": _NO_UP | _TRUE_COLOUR | {"saturation": 0.1, "brightness": 0.3, "contrast": 0.3},
    "industrial": _NO_UP
    | _TRUE_COLOUR
    | {"saturation": 0.0, "brightness": 0.2, "contrast": 0.2, "blur": (0.0, 0.0, 0.0)},
}

GEOMETRY_ONLY = {"jitter": 0.0, "grey": 0.0, "blur": 0.0, "solarise": 0.0}

IMAGENET_DATA = {"channels": 3, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
IMAGENET_SIZE = {"size": (224, 224), "eval_crop": 0.875, "fit": "crop"}
IMAGENET_COLOUR = {
    "jitter": 0.8,
    "grey": 0.2,
    "blur": (1.0, 0.1, 0.5),
    "blur_sigma": (0.1, 2.0),
    "solarise": (0.0, 0.2, 0.0),
}

PUBLIC_MODEL = "facebook/dinov2-small"
"""The download that `tutee adapt` starts from, and that a run from scratch is told to compare itself with."""
