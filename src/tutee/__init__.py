"""Turn a folder of unlabelled images into a trained vision backbone, with evidence that it is good.

Only the names in `__all__`, here and in `tutee.methods`, are public. They are imported on first use, so that
`tutee --help` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tutee.api import adapt, align, check, embed, evaluate, export, fit, predict, pretrain, search
    from tutee.commands.load import load
    from tutee.data.images.decode import read_image
    from tutee.methods.base import Method
    from tutee.system.errors import InputError, TrainingError

__all__ = [
    "InputError",
    "Method",
    "TrainingError",
    "adapt",
    "align",
    "check",
    "embed",
    "evaluate",
    "export",
    "fit",
    "load",
    "predict",
    "pretrain",
    "read_image",
    "search",
]

_HOMES = {
    "InputError": "system.errors",
    "TrainingError": "system.errors",
    "Method": "methods.base",
    "load": "commands.load",
    "read_image": "data.images.decode",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tutee' has no attribute '{name}'")
    return getattr(importlib.import_module(f"tutee.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
