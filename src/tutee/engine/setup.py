"""From a request to a run that is known to be possible: data opened, defaults chosen, every setting checked."""

import os
from dataclasses import dataclass, field
from typing import Any

from tutee.config import defaults
from tutee.config.request import Table, merge, validate
from tutee.config.settings import Section, Settings, Timeline, Train
from tutee.data.locate import check_apart, find_split, open_source
from tutee.data.source import Source
from tutee.data.survey import Survey
from tutee.errors import InputError, unknown
from tutee.methods import METHODS
from tutee.methods.base import Method
from tutee.nets.architecture import Architecture
from tutee.nets.backbone import adaptor_for, check_size, fitted, has_batch_norm


@dataclass
class Job:
    """What the user asked for."""

    request: Table
    method_type: type[Method[Any]] | None = None
    """The user's own method, if any."""
    train: Source | None = None
    """Images that were handed over rather than named."""
    val: Source | None = None


@dataclass
class Images:
    train: Source
    val: Source | None
    survey: Survey
    paths: Table
    """`data.train` and `data.val`, resolved."""
    notices: list[str] = field(default_factory=list)


@dataclass
class Setup:
    settings: Settings
    method_type: type[Method[Any]]
    architecture: Architecture
    images: Images

    @property
    def timeline(self) -> Timeline:
        return Timeline.of(self.settings.train, len(self.images.train))

    @property
    def options(self) -> Section:
        return method_options(self.method_type, self.settings.method)


def method_options(method_type: type[Method[Any]], table: Table) -> Section:
    return validate(method_type.options_type, {k: v for k, v in table.items() if k != "name"}, "method")


def method_type_of(job: Job) -> type[Method[Any]]:
    name = job.request.get("method", {}).get("name", "dino")
    if job.method_type is None and name not in METHODS:
        raise unknown("method", str(name), METHODS)
    return job.method_type or METHODS[name]


def open_images(job: Job) -> Images:
    given = job.request.get("data", {})
    train, val, notices = list(given.get("train", ())), list(given.get("val", ())), []
    if not train and job.train is None:
        raise InputError("no training images: name a folder")
    for number, path in enumerate(train):
        if split := find_split(path):
            train[number] = split[0]
            notices.append(f"Training on {split[0]} only; {split[1]} is held out.")
            val += [] if given.get("val") else [split[1]]
    check_apart(train, val)
    source = open_source(train) if job.train is None else job.train
    held_out = open_source(val) if val and job.val is None else job.val
    paths = {"train": [os.path.abspath(path) for path in train], "val": [os.path.abspath(path) for path in val]}
    return Images(source, held_out, Survey.of(source, given), paths, notices)


def _base_architecture(method_type: type[Method[Any]], backbone: Table) -> Architecture:
    architecture = Architecture.named(backbone["name"])
    family = adaptor_for(architecture.sketch).family
    architecture = architecture.with_args(method_type.backbone_args(family) | backbone.get("args", {}))
    family = adaptor_for(architecture.sketch).family
    if method_type.families and family not in method_type.families:
        raise InputError(
            f"{method_type.name} does not work with {backbone['name']}; "
            f"it takes these families: {', '.join(method_type.families)}"
        )
    return architecture


def resolve(job: Job, images: Images, request: Table | None = None) -> Setup:
    """Fill in what the request (by default the job's own) leaves out, and check the whole."""
    method_type = method_type_of(job)
    request = job.request if request is None else request
    count = len(images.train)

    def asked(section: str, name: str) -> Any:
        return request.get(section, {}).get(name)

    size = asked("views", "size") or defaults.default_size(images.survey.typical_size)
    backbone = {"name": defaults.default_backbone(method_type.name, count, size)} | request.get("backbone", {})
    architecture = _base_architecture(method_type, backbone)
    adaptor = adaptor_for(architecture.sketch)
    multiple = adaptor.multiple(architecture.sketch)
    size = tuple(asked("views", "size") or defaults.round_size(size, multiple))
    check_size(architecture, size, "the image size")

    batch_size = asked("train", "batch_size") or defaults.default_batch_size(count, size)
    if batch_size > count:
        raise InputError(f"the batch size {batch_size} is larger than the data, which has {count} images")
    length = {"train": {"batch_size": batch_size, "epochs": defaults.default_epochs(count, batch_size, size)}}
    train = validate(Train, merge(length, request)["train"], "train")
    scale = defaults.Scale(
        images=count,
        size=size,
        batch_size=batch_size,
        steps=Timeline.of(train, count).steps,
        family=adaptor.family,
        batch_norm=has_batch_norm(architecture.sketch),
        width=architecture.sketch.num_features,
        multiple=multiple,
        pretrained=False,
        optimizer=asked("optimizer", "name"),
        frozen_teacher=bool(asked("teacher", "model")),
    )
    chosen = {"backbone": backbone, "views": {"size": size}, "data": images.survey.measure(request.get("data", {}))}
    table = merge(defaults.sized_recipe(method_type.name, scale), chosen, length, request, {"data": images.paths})
    options = method_options(method_type, table.get("method", {}))
    table["method"] = {"name": method_type.name} | options.model_dump(mode="json", exclude_none=True)
    settings = validate(Settings, table)
    if settings.views.local_crops:
        check_size(architecture, settings.views.local_size, "views.local_size")
    return Setup(settings, method_type, fitted(architecture, size, settings.data.channels), images)
