"""From a request to a run that is known to be possible: data opened, defaults chosen, every setting checked."""

from dataclasses import dataclass
from typing import Any

from tutee.config import defaults
from tutee.config.request import Table, merge, validate
from tutee.config.settings import Section, Settings, Timeline, Train
from tutee.data.locate import open_split
from tutee.data.source import Source
from tutee.data.survey import Survey
from tutee.errors import InputError, unknown
from tutee.methods import METHODS
from tutee.methods.base import Method
from tutee.nets.architecture import Architecture
from tutee.nets.backbone import EXAMPLES, adaptor_for, check_size, fitted, has_batch_norm
from tutee.pretrained.locate import lasting_name, open_pretrained
from tutee.pretrained.weights import Pretrained

_AS_INIT = "as-init"  # The name of a backbone that only its starting weights describe.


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
class Sources:
    """What a job names outside itself, opened."""

    train: Source
    val: Source | None
    survey: Survey
    paths: Table
    """The settings that name them, with absolute paths."""
    notices: list[str]
    init: Pretrained | None
    teacher: Pretrained | None

    def checksums(self) -> dict[str, int | None]:
        """Of the trained models that a run depends on but does not store."""
        return {
            "--init": self.init.checksum() if self.init else None,
            "--teacher": self.teacher.checksum() if self.teacher else None,
        }


@dataclass
class Setup:
    settings: Settings
    method_type: type[Method[Any]]
    architecture: Architecture
    sources: Sources
    timeline: Timeline

    @property
    def options(self) -> Section:
        return method_options(self.method_type, self.settings.method)


def method_options(method_type: type[Method[Any]], table: Table) -> Section:
    return validate(method_type.Options, {k: v for k, v in table.items() if k != "name"}, "method")


def method_type_of(job: Job) -> type[Method[Any]]:
    name = str(job.request.get("method", {}).get("name", "dino"))
    if job.method_type is None and name not in METHODS:
        raise unknown("method", name, METHODS)
    return job.method_type or METHODS[name]


def open_sources(job: Job) -> Sources:
    given = job.request.get("data", {})
    split = open_split(given, job.train, job.val)
    names = job.request.get("backbone", {}).get("init"), job.request.get("teacher", {}).get("model")
    init, teacher = (open_pretrained(name) if name else None for name in names)
    paths = {
        "data": split.paths,
        "backbone": {"init": lasting_name(init.name)} if init else {},
        "teacher": {"model": lasting_name(teacher.name)} if teacher else {},
    }
    if init and init.preprocessing.pixel_format.bands:
        given = {"bands": init.preprocessing.pixel_format.bands} | given
    return Sources(split.train, split.val, Survey.of(split.train, given), paths, split.notices, init, teacher)


def _base_architecture(method_type: type[Method[Any]], backbone: Table, init: Pretrained | None) -> Architecture:
    own = init and backbone["name"] in (init.architecture.label, _AS_INIT)
    architecture = init.architecture if init and own else Architecture.named(backbone["name"])
    from_scratch = {} if init else method_type.backbone_args(adaptor_for(architecture.sketch).family)
    if getattr(architecture.sketch, "drop_rate", 0):  # A classifier's dropout, which some models have by default.
        from_scratch = from_scratch | {"drop_rate": 0.0}
    architecture = architecture.with_args(from_scratch | backbone.get("args", {}))
    family = adaptor_for(architecture.sketch).family
    if method_type.families and family not in method_type.families:
        raise InputError(
            f"{method_type.name} does not work with {backbone['name']}; "
            f"it takes {' and '.join(EXAMPLES.get(name, name) for name in method_type.families)}"
        )
    return architecture


def _data(method_type: type[Method[Any]], sources: Sources, request: Table) -> Table:
    """Measured on the images, except that trained weights keep the input they know wherever it fits."""
    given, init = request.get("data", {}), sources.init
    if init:
        known = init.preprocessing.pixel_format
        same_type = known.range and known.dtype == sources.survey.depth(given.get("range"))[0]
        given = ({"range": known.range} if same_type else {}) | ({"bands": known.bands} if known.bands else {}) | given
        if "channels" not in given and {sources.survey.channels(), init.channels} <= {1, 3}:
            given["channels"] = init.channels
            if init.channels < sources.survey.channels():
                sources.survey.warnings.append(f"{init.name} takes one channel, so the images are read as grey.")
    data = sources.survey.measure(given) | ({"bands": given["bands"]} if "bands" in given else {})
    if init and data["channels"] == init.channels:
        return data | {"mean": init.preprocessing.mean, "std": init.preprocessing.std}
    return data | defaults.fixed_moments(method_type.name, data["channels"])


def resolve(job: Job, sources: Sources, request: Table | None = None) -> Setup:
    """Fill in what the request (by default the job's own) leaves out, and check the whole."""
    method_type = method_type_of(job)
    request = job.request if request is None else request
    count = len(sources.train)

    def asked(section: str, name: str) -> Any:
        return request.get(section, {}).get(name)

    init = sources.init
    size = asked("views", "size") or (
        init.preprocessing.size if init else defaults.default_size(sources.survey.typical_size)
    )
    name = (init.architecture.label or _AS_INIT) if init else defaults.default_backbone(method_type.name, count, size)
    backbone = {"name": name} | request.get("backbone", {})
    architecture = _base_architecture(method_type, backbone, init)
    adaptor = adaptor_for(architecture.sketch)
    multiple = adaptor.multiple(architecture.sketch)
    size = tuple(asked("views", "size") or defaults.round_size(size, multiple))
    check_size(architecture, size, "the image size")

    batch_size = asked("train", "batch_size") or defaults.default_batch_size(count, size)
    if batch_size > count:
        raise InputError(f"the batch size {batch_size} is larger than the data, which has {count} images")
    length = {"train": {"batch_size": batch_size, "epochs": defaults.default_epochs(count, batch_size, size)}}
    train = validate(Train, merge(length, request)["train"], "train")
    timeline = Timeline.of(train, count)
    scale = defaults.Scale(
        images=count,
        size=size,
        batch_size=batch_size,
        steps=timeline.steps,
        family=adaptor.family,
        batch_norm=has_batch_norm(architecture.sketch),
        width=architecture.sketch.num_features,
        multiple=multiple,
        one_size=adaptor.size_args(architecture.sketch, size).keys() == {"img_size"},
        pretrained=bool(init),
        mask=asked("method", "mask"),
        optimizer=asked("optimizer", "name"),
        frozen_teacher=bool(asked("teacher", "model")),
    )
    chosen = {"backbone": backbone, "views": {"size": size}, "data": _data(method_type, sources, request)}
    table = merge(defaults.sized_recipe(method_type.name, scale), chosen, length, request, sources.paths)
    options = method_options(method_type, table.get("method", {}))
    table["method"] = {"name": method_type.name} | options.model_dump(mode="json", exclude_none=True)
    settings = validate(Settings, table)
    if settings.data.shrink and settings.data.shrink < min(size):
        raise InputError(
            f"data.shrink = {settings.data.shrink} is below the image size {min(size)}; try {2 * min(size)}"
        )
    if settings.views.local_crops:
        check_size(architecture, settings.views.local_size, "views.local_size")
    return Setup(settings, method_type, fitted(architecture, size, settings.data.channels), sources, timeline)
