"""What the user asks of a training run, before any data is opened."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from tutee import methods
from tutee.config.presets import PUBLIC_MODEL
from tutee.config.tables import Table, checked, flatten, from_options, from_settings, merge, read_config
from tutee.data.sources.memory import handed_over
from tutee.data.sources.source import Source
from tutee.methods.base import Method
from tutee.model_io.given_networks import with_names
from tutee.runs.folder import RunFolder
from tutee.runs.loggers import Logger
from tutee.system import terminal
from tutee.system.arguments import PathLike, checking_arguments
from tutee.system.errors import InputError
from tutee.system.processes import check_main_guard
from tutee.training.given import Given

_ADAPTING_SECONDS = 600.0


@dataclass(frozen=True)
class Display:
    """What a run prints, and where."""

    quiet: bool = False
    stderr: bool = False
    data_notices: bool = True
    """Whether to say how the data and the models were read. Warnings about them are printed in any case."""

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        with terminal.showing(self.quiet, self.stderr), terminal.printing_messages():
            yield


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    """The settings that the user gave, and all that is asked of the run beside them. Each rank gets a copy."""

    given: Given
    spelt_out: frozenset[str] = frozenset()
    """The settings that were given one by one, and not as part of a recipe or of a run's whole config.toml."""
    copied: frozenset[str] = frozenset()
    """The settings that came from such a config.toml."""
    own_method: type[Method[Any]] | None = None
    """A method that was handed over as a class."""
    train: Source | None = None
    """Images that were handed over as an object, in place of `data.train`."""
    val: Source | None = None
    head: Mapping[str, Tensor] | None = None
    """The starting weights of the method's last stage, where they are not to be random."""
    adapting: bool = False
    """Whether the size, the batch and the augmentation follow the data and the budget, as `tutee adapt` asks."""

    out: Path | None = None
    """The run's folder. A dry run or a trial needs none."""
    overwrite: bool = False
    """Whether an output may replace what is not the command's own."""
    dry_run: bool = False
    display: Display = Display()
    loggers: Sequence[Logger] = ()
    """These get the metrics too, after the run's own files."""

    began: float = field(default_factory=time.time)
    """When the command started, which is where a time budget counts from."""
    reserved_seconds: float = 0.0
    """The end of a time budget that the run must leave for its caller."""

    @classmethod
    @checking_arguments
    def of(
        cls,
        data: Any = None,
        *,
        val: Any = None,
        method: Any = None,
        recipe: str | None = None,
        config: PathLike | None = None,
        settings: Mapping[str, Any] | None = None,
        overwrite: bool | None = False,
        adapting: bool = False,
        **options: Any,
    ) -> Self:
        """Check and layer the options of `pretrain`.

        From the weakest to the strongest, the layers are a recipe, a file, the options by name, and `settings`.
        """
        check_main_guard()
        settings = settings or {}
        own_method = _own_method(method)
        options = with_names(options)

        # Reading a dataset's labels may decode every image, so it is done only where they score or choose weights.
        has_init = options.get("init") is not None or "backbone.init" in settings
        labelled = adapting or has_init or val is not None
        train_images = handed_over(data, "data", labelled)
        val_images = handed_over(val, "val", labelled)
        if train_images is None:
            options["data"] = data
        if val_images is None:
            options["val"] = val
        options["method"] = own_method.name if own_method else method

        published = checked(methods.recipe(recipe, own_method)) if recipe else {}
        file = read_config(Path(config)) if config else {}
        from_file = checked(file)
        by_name = from_options(options)
        by_setting = from_settings(settings)
        if "format" in file:  # Only a run's own config.toml has a version.
            spelt_out = merge(by_name, by_setting)
            copied = from_file
        else:
            spelt_out = merge(from_file, by_name, by_setting)
            copied = {}
        return cls(
            given=Given.of(merge(published, from_file, by_name, by_setting)),
            spelt_out=frozenset(flatten(spelt_out)),
            copied=frozenset(flatten(copied)),
            own_method=own_method,
            train=train_images,
            val=val_images,
            adapting=adapting,
            overwrite=bool(overwrite),
        )

    @property
    def method_type(self) -> type[Method[Any]]:
        if self.own_method:
            return self.own_method
        return methods.named(str(self.given.method.get("name", methods.DEFAULT.name)))

    @property
    def deadline(self) -> float:
        """The time by which a new run with a budget must be done."""
        assert self.given.time
        return self.began + self.given.time - self.reserved_seconds

    def with_defaults(self, defaults: Table) -> Self:
        return replace(self, given=self.given.over(defaults))

    def with_adapt_defaults(self) -> Self:
        """Return the request with `tutee adapt`'s method, model and time. A run that has started keeps its own time."""
        defaults: Table = {"method": {"name": methods.CONTINUING.name}, "backbone": {"init": PUBLIC_MODEL}}
        if self.out is None or not RunFolder(self.out).started:
            defaults["train"] = {"time": _ADAPTING_SECONDS}
        return self.with_defaults(defaults)


def _own_method(method: Any) -> type[Method[Any]] | None:
    if method is None or isinstance(method, str):
        return None
    if isinstance(method, type) and issubclass(method, Method) and hasattr(method, "name"):
        return method
    raise InputError("method must be a name, or a subclass of tutee.Method that has a `name`")
