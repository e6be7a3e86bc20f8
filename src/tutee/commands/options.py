"""The typed options that all verbs share which run a model over images without training it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tutee.config.settings import Reading, Runtime
from tutee.config.tables import OPTIONS, Table, checked, flatten, from_options, from_settings, merge, read_config
from tutee.data.sources.memory import handed_over
from tutee.data.sources.source import Source
from tutee.model_io.given_networks import with_names
from tutee.system.arguments import PathLike, checking_arguments
from tutee.system.errors import InputError
from tutee.system.processes import check_main_guard


@dataclass(frozen=True, kw_only=True)
class SharedOptions:
    """What the user gave, by option, by setting or in a file. Everything else has its default."""

    data: Reading
    train: Source | None
    """The images, if they were handed over as a Dataset and not named in `data`."""
    val: Source | None
    runtime: Runtime
    image_size: tuple[int, int] | None
    architecture: Table
    """The `backbone` settings, which say what a checkpoint file holds."""
    seed: int
    overwrite: bool
    given: Table
    """All of the above that are settings, as they were given. Fine-tuning passes them on to its run."""

    @classmethod
    @checking_arguments
    def parse(
        cls,
        data: Any,
        *,
        val: Any = None,
        overwrite: bool = False,
        labelled: bool = False,
        config: PathLike | None = None,
        settings: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Layer, from weakest to strongest: a file, the options by name, and {"section.key": value} settings.

        A Dataset's labels are read only if it is `labelled` or there is a `val`, as that may decode every image.
        """
        check_main_guard()
        for name in ("method", "recipe"):
            if options.pop(name, None) is not None:
                raise InputError(f"--{name} is for pretrain and adapt; leave it out here")
        options = with_names(options)
        labelled = labelled or val is not None
        train_images = handed_over(data, "data", labelled)
        val_images = handed_over(val, "val", labelled)
        if train_images is None:
            options["data"] = data
        if val_images is None:
            options["val"] = val

        file = checked(read_config(Path(config))) if config else {}
        given = merge(file, from_options(options), from_settings(settings or {}))
        return cls(
            data=Reading.of(given.get("data", {})),
            train=train_images,
            val=val_images,
            runtime=Runtime(**given.get("runtime", {})),
            image_size=given.get("views", {}).get("size"),
            architecture=given.get("backbone", {}),
            seed=given.get("train", {}).get("seed", 0),
            overwrite=overwrite,
            given=given,
        )

    @property
    def names_images(self) -> bool:
        return self.train is not None or bool(self.data.train)

    def refuse(self, settings: Iterable[str], reason: str) -> None:
        """Refuse the first of these settings that was given. `reason` follows its name, as in "is for --model"."""
        given = flatten(self.given)
        for setting in settings:
            if setting in given:
                raise InputError(f"{spelt(setting)} {reason}")


def spelt(setting: str) -> str:
    """Return a setting as its option, if it has one."""
    for option, name in OPTIONS.items():
        if name == setting:
            return f"--{option.replace('_', '-')}"
    return setting
