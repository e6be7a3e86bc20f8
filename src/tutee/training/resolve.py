"""From a request to a run that is known to be possible.

The order is: `Request`, then `inputs.open_inputs` for the data and models that it names, then `resolve` for the
defaults and the checks, and then `build.build_run` for the networks.
"""

import functools
import json
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tutee.config import defaults
from tutee.config.presets import PUBLIC_MODEL
from tutee.config.settings import Reading, Section, Settings, Train
from tutee.config.tables import SECTIONS, Table, flatten, merge, validate
from tutee.config.timeline import Timeline
from tutee.data.sources.derived import Subset
from tutee.data.sources.source import Source
from tutee.evaluation.cost import cost_of
from tutee.evaluation.labelled import shuffled
from tutee.methods.base import Method, StoredTargets
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.architecture import AS_INIT, Architecture
from tutee.nets.backbones.blocks import block_count
from tutee.nets.backbones.families import EXAMPLES, adaptor_for, check_size, fitted, has_batch_norm
from tutee.request import Request
from tutee.system.devices import choose_device, quickest_precision
from tutee.system.errors import InputError
from tutee.training.inputs import OpenedInputs
from tutee.training.targets import advise_on_targets


@dataclass
class ResolvedRun:
    """A run with every setting chosen and checked, and no network built yet."""

    settings: Settings
    method_type: type[Method[Any]]
    architecture: Architecture
    inputs: OpenedInputs
    timeline: Timeline
    changed: frozenset[str] = frozenset()
    """The settings that the user spelt out with another value than their default."""
    copied: frozenset[str] = frozenset()
    """The same among the settings of a run's whole config.toml."""
    targets: Tensor | None = None
    """The stored targets, once the teachers have made them."""

    @property
    def options(self) -> Section:
        return self.method_type.options_from(self.settings.method)

    @property
    def stored_targets(self) -> StoredTargets | None:
        return self.method_type.stored_targets(self.options)

    @property
    def online_teacher(self) -> Pretrained | None:
        """The frozen teacher that runs in every step."""
        return None if self.stored_targets else next(iter(self.inputs.teachers), None)

    @functools.cached_property
    def trained_on(self) -> Source:
        source, most = self.inputs.train, self.settings.train.images
        return Subset(source, shuffled(source)[:most].tolist()) if most and most < len(source) else source


def _base_architecture(method_type: type[Method[Any]], backbone: Table, init: Pretrained | None) -> Architecture:
    own = init and backbone["name"] in (init.architecture.label, AS_INIT)
    architecture = init.architecture if init and own else Architecture.named(backbone["name"])
    from_scratch = {} if init else method_type.backbone_args(adaptor_for(architecture.meta_model).family)
    if getattr(architecture.meta_model, "drop_rate", 0):  # A classifier's dropout, which some models have by default.
        from_scratch = from_scratch | {"drop_rate": 0.0}
    architecture = architecture.with_args(from_scratch | backbone.get("args", {}))
    family = adaptor_for(architecture.meta_model).family
    if method_type.families and family not in method_type.families:
        raise InputError(
            f"{method_type.name} does not work with {backbone['name']}; "
            f"it takes {' and '.join(EXAMPLES.get(name, name) for name in method_type.families)}"
        )
    return architecture


def _data(method_type: type[Method[Any]], inputs: OpenedInputs, given: Table) -> Table:
    """Measured on the images, except that trained weights keep the input they know wherever it fits."""
    given, init = given.get("data", {}), inputs.init
    if init:
        known = init.preprocessing.pixel_format
        same_type = known.range and known.dtype == inputs.survey.depth(given.get("range"))[0]
        given = ({"range": known.range} if same_type else {}) | ({"bands": known.bands} if known.bands else {}) | given
        if "channels" not in given and {inputs.survey.channels(), init.channels} <= {1, 3}:
            given["channels"] = init.channels
            if init.channels < inputs.survey.channels():
                inputs.survey.warnings.append(f"{init.name} takes one channel, so the images are read as grey.")
    data = inputs.survey.measure(Reading.of(given)) | ({"bands": given["bands"]} if "bands" in given else {})
    if init and data["channels"] == init.channels:
        return data | {"mean": init.preprocessing.mean, "std": init.preprocessing.std}
    if method_type.standardises:
        return data
    return data | {"mean": (0.0,) * data["channels"], "std": (1.0,) * data["channels"]}


def _changed(request: Request, settings: Settings, sized: Table) -> tuple[frozenset[str], frozenset[str]]:
    sections = SECTIONS | {"method": request.method_type.Options}
    base = {f"{name}.{key}": f.default for name, model in sections.items() for key, f in model.model_fields.items()}
    default, now = base | flatten(sized), flatten(settings.table())
    same = {
        name
        for name in request.spelt_out | request.copied
        if now.get(name) == json.loads(json.dumps(default.get(name), default=str))
    }
    return request.spelt_out - same, request.copied - same


def resolve(
    request: Request, inputs: OpenedInputs, given: Table | None = None, gflop: float | None = None
) -> ResolvedRun:
    """Fill in what the request leaves out, and check the whole.

    `given` stands in for the request's own settings, and `gflop` is the work that a time budget affords.
    """
    method_type = request.method_type
    given = merge(request.given if given is None else given)
    given.get("train", {}).pop("time", None)  # The clock is not a setting: what it chooses is.
    count = min(len(inputs.train), given.get("train", {}).get("images") or len(inputs.train))

    def asked(section: str, name: str) -> Any:
        return given.get(section, {}).get(name)

    init = inputs.init
    size = asked("views", "size") or (
        init.preprocessing.size if init else defaults.default_size(inputs.survey.typical_size)
    )
    name = (init.architecture.label or AS_INIT) if init else method_type.default_backbone(count, size)
    backbone = {"name": name} | given.get("backbone", {})
    architecture = _base_architecture(method_type, backbone, init)
    adaptor = adaptor_for(architecture.meta_model)
    multiple = adaptor.multiple(architecture.meta_model)
    size = tuple(asked("views", "size") or defaults.round_size(size, multiple))
    check_size(architecture, size, "the image size")

    batch_size = asked("train", "batch_size") or defaults.default_batch_size(count, size)
    if batch_size > count:
        raise InputError(f"the batch size {batch_size} is larger than the data, which has {count} images")
    length = {"train": {"batch_size": batch_size, "epochs": defaults.default_epochs(count, batch_size, size)}}
    train = validate(Train, merge(length, given)["train"], "train")
    timeline = Timeline.of(train, count)
    data, stored, teacher_size = _data(method_type, inputs, given), False, None
    if inputs.teachers and method_type.stored_targets.__func__ is not Method.stored_targets.__func__:  # type: ignore[attr-defined]
        student = cost_of(architecture, size, data["channels"]).gflop
        stored, teacher_size = advise_on_targets(inputs, student, timeline.epochs, gflop)
    scale = defaults.Scale(
        images=count,
        size=size,
        batch_size=batch_size,
        steps=timeline.steps,
        family=adaptor.family,
        batch_norm=has_batch_norm(architecture.meta_model),
        width=architecture.meta_model.num_features,
        multiple=multiple,
        one_size=adaptor.size_args(architecture.meta_model, size).keys() == {"img_size"},
        pretrained=bool(init),
        options=given.get("method", {}),
        optimizer=asked("optimizer", "name"),
        frozen_teacher=bool(asked("teacher", "model")),
        blocks=block_count(architecture.meta_model),
        stored_targets=stored,
        teacher_size=teacher_size,
    )
    chosen: Table = {"backbone": backbone, "views": {"size": size}, "data": data}
    if asked("views", "eval_crop") not in (None, 1):
        chosen["views"]["fit"] = "crop"
    if init and data["channels"] not in (1, init.channels):  # A first layer that is spread over new bands must learn.
        chosen["backbone"] = {"trained_blocks": "all"} | backbone
    if init and timeline.steps * batch_size >= 10 * count:  # Choosing among checkpoints is then cheap beside training.
        chosen["monitor"] = {"select_every": timeline.steps // 4}
    sized = defaults.sized_recipe(method_type.defaults(scale), scale)
    table = merge(sized, chosen, length, given, inputs.paths)
    options = method_type.options_from(table.get("method", {}))
    table["method"] = {"name": method_type.name} | options.model_dump(mode="json", exclude_none=True)
    if (precision := asked("runtime", "precision")) in (None, "auto"):
        device = choose_device(asked("runtime", "device") or "auto")
        if precision or device.type == "cuda":
            table = merge(table, {"runtime": {"precision": quickest_precision(device)}})
    settings = validate(Settings, table)
    if settings.data.shrink and settings.data.shrink < min(size):
        raise InputError(
            f"data.shrink = {settings.data.shrink} is below the image size {min(size)}; try {2 * min(size)}"
        )
    if settings.train.hold_from and settings.train.hold_from != timeline.steps:
        raise InputError("train.hold_from is 0, or the end of a cosine over train.horizon steps")
    if method_type.stored_targets(options) and not settings.teacher.models:
        raise InputError(
            f"{method_type.name} needs a frozen teacher here; give one with --teacher, such as {PUBLIC_MODEL}"
        )
    if settings.views.local_crops:
        check_size(architecture, settings.views.local_size, "views.local_size")
    architecture = fitted(architecture, size, settings.data.channels)
    return ResolvedRun(settings, method_type, architecture, inputs, timeline, *_changed(request, settings, sized))
