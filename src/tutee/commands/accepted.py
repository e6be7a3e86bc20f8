"""The settings that each verb which does not train has a use for. Any other is refused, as it would do nothing."""

from tutee.commands.options import SharedOptions
from tutee.config.limits import LIMITS
from tutee.config.tables import OPTIONS, flatten
from tutee.system.errors import InputError, some


def _under(section: str, *names: str) -> frozenset[str]:
    return frozenset(f"{section}.{name}" for name in names)


_FILES = _under("data", "train", "layout", "labels", "masks", "exclude", "splits", "frame_rate")
_COLUMNS = _under("data", "image_column", "label_column", "label_type")
_PIXELS = _under("data", "bands", "range", "tile", *LIMITS)
_SCORING = _under("data", "val", "val_share", "group", "max_classes", "max_unreadable")
_TARGETS = _under("data", "ignore", "mask_values", "good")
_MODEL = frozenset(("backbone.name", "views.size"))
_RUNNING = _under("runtime", "device", "fast", "precision", "workers")
_READING = _FILES | _COLUMNS | _PIXELS | _RUNNING

ACCEPTED = {
    "check": _READING | _SCORING | _MODEL | _under("data", "channels", "dtype"),
    "embed": _READING | _MODEL | {"runtime.devices"},
    "search": _READING | _MODEL | {"runtime.devices"},
    "predict": _READING | {"runtime.devices", "backbone.name", "data.group", "data.ignore", "data.good"},
    "eval": _READING | _SCORING | _TARGETS | _MODEL | {"runtime.devices", "train.seed", "data.max_compared"},
    "fit": _READING | _SCORING | _TARGETS | _MODEL | {"train.seed", "data.max_compared", "data.shrink"},
}


def not_accepted(verb: str, options: SharedOptions) -> list[str]:
    """Return the settings that were given, and that the verb has no use for."""
    idle = flatten(options.given).keys() - ACCEPTED[verb]
    if ACCEPTED[verb] >= _MODEL:
        idle = {name for name in idle if not name.startswith("backbone.args.")}
    return sorted(idle)


def check_accepted(verb: str, options: SharedOptions) -> None:
    if idle := not_accepted(verb, options):
        settings = sorted(ACCEPTED[verb] - {*OPTIONS.values(), "data.val_share"})
        raise InputError(f"{some(idle)} has no effect here; the settings are {', '.join(settings)}")
