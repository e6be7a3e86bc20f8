"""The settings that were given for a run, before any default is filled in."""

from dataclasses import dataclass
from typing import Self

from tutee.config.settings import Monitor, Reading, Runtime, Teacher
from tutee.config.tables import Table, merge
from tutee.nets.backbones.adaptor import Size


@dataclass(frozen=True)
class Given:
    """A table of checked settings, with those that the stages consult as attributes. None means "not given"."""

    table: Table
    """All of them, for laying over the defaults."""
    method: Table
    """The method's name and options."""
    backbone: Table
    data: Table
    init: str | None
    teachers: tuple[str, ...]
    size: Size | None
    eval_crop: float | None
    epochs: int | None
    steps: int | None
    time: float | None
    images: int | None
    batch_size: int | None
    seed: int | None
    optimizer: str | None
    precision: str | None
    runtime: Runtime
    """With base values for whatever was not given, as `monitor` has too. Their `model_fields_set` tells which."""
    monitor: Monitor

    @classmethod
    def of(cls, table: Table) -> Self:
        backbone = table.get("backbone", {})
        views = table.get("views", {})
        train = table.get("train", {})
        runtime = table.get("runtime", {})
        size = views.get("size")
        return cls(
            table=table,
            method=table.get("method", {}),
            backbone=backbone,
            data=table.get("data", {}),
            init=backbone.get("init"),
            teachers=Teacher(model=table.get("teacher", {}).get("model")).models,
            size=tuple(size) if size else None,
            eval_crop=views.get("eval_crop"),
            epochs=train.get("epochs"),
            steps=train.get("steps"),
            time=train.get("time"),
            images=train.get("images"),
            batch_size=train.get("batch_size"),
            seed=train.get("seed"),
            optimizer=table.get("optimizer", {}).get("name"),
            precision=runtime.get("precision"),
            # Each value has been checked. Whether they fit together is checked once the defaults are in.
            runtime=Runtime.model_construct(**runtime),
            monitor=Monitor.model_construct(**table.get("monitor", {})),
        )

    @property
    def method_name(self) -> str | None:
        return self.method.get("name")

    @property
    def reading(self) -> Reading:
        return Reading.of(self.data)

    def over(self, defaults: Table) -> Self:
        """Return these settings on top of `defaults`."""
        return self.of(merge(defaults, self.table))

    def without(self, section: str, name: str) -> Self:
        table = merge(self.table)
        table.get(section, {}).pop(name, None)
        return self.of(table)

    def over_choices(self, chosen: Table) -> Self:
        """Return these settings on top of what was chosen for the run. A time gives way to the steps chosen from it."""
        return self.without("train", "time").over(chosen)
