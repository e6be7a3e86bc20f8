"""What the user asked for, before any data is opened. Every verb starts from one of these."""

import os
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tutee.config.presets import PUBLIC_MODEL
from tutee.config.tables import (
    Table,
    checked,
    flatten,
    from_options,
    from_settings,
    merge,
    migrated,
    read_toml,
    with_added,
)
from tutee.data.sources.memory import FromDataset
from tutee.data.sources.source import Source, is_dataset
from tutee.system.errors import InputError

if TYPE_CHECKING:  # The methods are imported only where one is asked about, since they wait for timm.
    from tutee.methods.base import Method

_ADAPTING_SECONDS = 600.0


@dataclass
class Request:
    """The settings that the user gave, and the objects that were handed over because no file can hold them."""

    given: Table
    spelt_out: frozenset[str] = frozenset()
    """The settings that were given one by one, and not as part of a recipe or of a run's whole config.toml."""
    copied: frozenset[str] = frozenset()
    """Those of such a config.toml."""
    own_method: "type[Method[Any]] | None" = None
    train: Source | None = None
    val: Source | None = None
    adapting: bool = False
    """Whether the size, the batch and the augmentation follow the data and the budget, as `tutee adapt` asks."""
    overwrite: bool = False
    """Whether an output may replace what is not the command's own."""
    began: float = field(default_factory=time.time)
    """When the command started, which is where a time budget counts from."""

    @classmethod
    def of(
        cls,
        data: Any = None,
        *,
        adapting: bool = False,
        labelled: bool = False,
        overwrite: bool | None = False,
        recipe: str | None = None,
        config: str | os.PathLike[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Layer, from weakest to strongest: a recipe, a file, options by name, and {"section.key": value} settings."""
        _check_main_guard()
        named, own = dict(options, data=data), _own_method(options.get("method"))
        # Reading a dataset's labels may decode every image, so it is done only where they score or choose weights.
        labelled = labelled or adapting or any(options.get(key) is not None for key in ("val", "init"))
        handed = {
            key: FromDataset(named.pop(key), labelled or "backbone.init" in (settings or {}), name=key)
            for key in ("data", "val")
            if is_dataset(named.get(key))
        }
        if own:
            named["method"] = own.name
        published = _recipe(recipe, own) if recipe else {}
        file = _settings_file(Path(config), own) if config else {}
        layers = [checked(file), from_options(named), from_settings(settings or {})]
        whole = "format" in file
        spelt_out, copied = frozenset(flatten(merge(*layers[whole:]))), frozenset(flatten(layers[0]) if whole else ())
        return cls(
            merge(published, *layers),
            spelt_out,
            copied,
            own,
            handed.get("data"),
            handed.get("val"),
            overwrite=bool(overwrite),
        )

    def for_adapting(self, resuming: bool) -> Self:
        """With `tutee adapt`'s defaults beneath what was given. A run that has started keeps its own time."""
        from tutee import methods

        defaults: Table = {"method": {"name": methods.CONTINUING.name}, "backbone": {"init": PUBLIC_MODEL}}
        if not resuming:
            defaults["train"] = {"time": _ADAPTING_SECONDS}
        return replace(self, given=merge(defaults, self.given), adapting=True)

    def asked(self, name: str) -> Any:
        """The given value of "section.key", or None."""
        section, key = name.split(".")
        return self.given.get(section, {}).get(key)

    @property
    def method_type(self) -> "type[Method[Any]]":
        from tutee import methods

        return self.own_method or methods.named(str(self.given.get("method", {}).get("name", methods.DEFAULT.name)))


def _check_main_guard() -> None:
    """A spawned worker or rank imports the user's script, under this name, and must not start the same work again."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    if any(frame.f_globals.get("__name__") == "__mp_main__" and frame.f_code.co_name == "<module>" for frame in frames):
        raise SystemExit(
            "error: a new process has imported this script and run it again; "
            "put its calls of tutee under `if __name__ == '__main__':`"
        )


def _recipe(name: str, own: "type[Method[Any]] | None") -> Table:
    from tutee import methods

    return checked(methods.recipe(name, own))


def _settings_file(path: Path, own: "type[Method[Any]] | None") -> Table:
    from tutee.methods import METHODS, Method

    file = migrated(read_toml(path))
    if "format" in file and isinstance(stored := file.get("method"), dict):
        known = METHODS | ({own.name: own} if own else {})
        return with_added(file, known.get(str(stored.get("name")), Method).Options)
    return file


def _own_method(method: Any) -> "type[Method[Any]] | None":
    if method is None or isinstance(method, str):
        return None
    from tutee.methods import Method

    if isinstance(method, type) and issubclass(method, Method) and hasattr(method, "name"):
        return method
    raise InputError("method must be a name, or a subclass of tutee.Method that has a `name`")
