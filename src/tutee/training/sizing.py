"""The first half of resolving: the backbone, the input, the batch and the length that a recipe is then sized for."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from tutee.config import defaults
from tutee.config.settings import Reading, Train
from tutee.config.tables import Table, merge, validate
from tutee.config.timeline import Timeline
from tutee.features.cost import cost_of
from tutee.methods.base import Method
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.adaptor import Size
from tutee.nets.backbones.architecture import AS_INIT, Architecture
from tutee.nets.backbones.blocks import block_count
from tutee.nets.backbones.families import EXAMPLES, adaptor_for, check_size, has_batch_norm
from tutee.system.errors import InputError
from tutee.training.allowance import Allowance, held_length, images_afforded
from tutee.training.given import Given
from tutee.training.inputs import OpenedInputs
from tutee.training.targets import TargetAdvice, advise_on_targets

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sizing:
    """What a run trains, on what input and for how long."""

    backbone: Table
    """The `backbone` settings, with a name."""
    architecture: Architecture
    """Not yet fitted to the input."""
    data: Table
    """The `data` settings that were measured on the images."""
    train: Table
    """The default batch size and length."""
    timeline: Timeline
    scale: defaults.Scale

    def with_length(self, given: Given) -> "Sizing":
        """Return the same sizing for the length that `given` now states."""
        timeline = _timeline(self.train, given, self.scale.images)
        return replace(self, timeline=timeline, scale=replace(self.scale, steps=timeline.steps))


def size_run(
    method_type: type[Method[Any]], inputs: OpenedInputs, given: Given, allowance: Allowance | None = None
) -> Sizing:
    """Choose whichever of these `given` leaves open, and refuse a backbone, size or batch that cannot work."""
    images = min(len(inputs.train), given.images or len(inputs.train))
    wanted_size = given.size or _default_size(inputs)
    backbone = {"name": _default_backbone(method_type, inputs.init, images, wanted_size)} | given.backbone
    architecture = _architecture(method_type, backbone, inputs.init)
    model = architecture.meta_model
    adaptor = adaptor_for(model)
    if architecture.own_maker and not (inputs.init or model.traits.takes_any_size):
        wanted_size = model.traits.side, model.traits.side
    size = given.size or defaults.round_size(wanted_size, adaptor.multiple(model))
    check_size(architecture, size, "the image size")

    batch_size = given.batch_size or defaults.default_batch_size(images, size)
    if batch_size > images:
        raise InputError(f"the batch size {batch_size} is larger than the data, which has {images} images")
    train: Table = {"batch_size": batch_size}
    if allowance and inputs.init:
        # The blocks that train depend on the length, and must be known before a step can be timed.
        train |= held_length(images_afforded(inputs.init, size, allowance.training_gflop) / batch_size)
    else:
        train["epochs"] = defaults.default_epochs(images, batch_size, size)
    timeline = _timeline(train, given, images)

    data = measure_data(method_type, inputs, _with_channels_of(architecture, inputs, given))
    advice = TargetAdvice(store=False)
    if inputs.teachers and can_store_targets(method_type):
        student_gflop = cost_of(architecture, size, data["channels"]).gflop
        advice = advise_on_targets(inputs, student_gflop, timeline.epochs, allowance.gflop if allowance else None)

    scale = defaults.Scale(
        images=images,
        size=size,
        batch_size=batch_size,
        steps=timeline.steps,
        family=adaptor.family,
        batch_norm=has_batch_norm(model),
        width=model.num_features,
        multiple=adaptor.multiple(model),
        one_size=adaptor.size_args(model, size).keys() == {"img_size"},
        pretrained=inputs.init is not None,
        options=given.method,
        optimizer=given.optimizer,
        frozen_teacher=bool(given.teachers),
        blocks=block_count(model),
        stored_targets=advice.store,
        teacher_size=advice.size,
    )
    return Sizing(backbone, architecture, data, train, timeline, scale)


def can_store_targets(method_type: type[Method[Any]]) -> bool:
    """Whether the method asks for stored targets under any of its options."""
    return method_type.stored_targets.__func__ is not Method.stored_targets.__func__  # type: ignore[attr-defined]


def _timeline(default_train: Table, given: Given, images: int) -> Timeline:
    train = merge({"train": default_train}, given.table)["train"]
    return Timeline.of(validate(Train, train, "train"), images)


def _default_size(inputs: OpenedInputs) -> Size:
    if inputs.init:
        return inputs.init.preprocessing.size
    return defaults.default_size(inputs.survey.typical_size)


def _default_backbone(method_type: type[Method[Any]], init: Pretrained | None, images: int, size: Size) -> str:
    if init:
        return init.architecture.label or AS_INIT
    return method_type.default_backbone(images, size)


def _architecture(method_type: type[Method[Any]], backbone: Table, init: Pretrained | None) -> Architecture:
    name = backbone["name"]
    if init and name in (init.architecture.label, AS_INIT):
        architecture = init.architecture
    else:
        architecture = Architecture.named(name)

    args: Table = {}
    if init is None:
        args |= method_type.backbone_args(adaptor_for(architecture.meta_model).family)
    if getattr(architecture.meta_model, "drop_rate", 0):  # A classifier's dropout, which some models have by default.
        args["drop_rate"] = 0.0
    architecture = architecture.with_args(args | backbone.get("args", {}))

    families = method_type.families
    if families and architecture.own_maker:
        raise InputError(
            f"{method_type.name} needs a backbone's patches or blocks, and tutee knows nothing of the inside of "
            f"{architecture.own_maker.title}; take a method such as distill, simclr or dino"
        )
    if families and adaptor_for(architecture.meta_model).family not in families:
        examples = " and ".join(EXAMPLES.get(family, family) for family in families)
        raise InputError(f"{method_type.name} does not work with {name}; it takes {examples}")
    return architecture


def _with_channels_of(architecture: Architecture, inputs: OpenedInputs, given: Given) -> Given:
    """An own network's first layer stays as it is, so grey and colour images are converted to suit it."""
    if not architecture.own_maker or inputs.init:
        return given
    channels = architecture.own_maker.traits.channels
    if {channels, inputs.survey.channels()} != {1, 3}:
        return given
    if channels == 1 and given.reading.channels is None:
        logger.warning(f"{architecture.own_maker.title} takes one channel, so the images are read as grey.")
    return given.over({"data": {"channels": channels}})


def measure_data(method_type: type[Method[Any]], inputs: OpenedInputs, given: Given) -> Table:
    """Return the `data` settings that describe the pixels. Trained weights keep the input they know, if it fits."""
    init = inputs.init
    reading = given.data
    if init:
        reading = _known_input(init, inputs, given.reading) | reading
    data = inputs.survey.measure(Reading.of(reading))
    if "bands" in reading:
        data["bands"] = reading["bands"]

    channels = data["channels"]
    if init and channels == init.channels:
        return data | {"mean": init.preprocessing.mean, "std": init.preprocessing.std}
    if method_type.standardises:
        return data
    return data | {"mean": (0.0,) * channels, "std": (1.0,) * channels}


def _known_input(init: Pretrained, inputs: OpenedInputs, given: Reading) -> Table:
    """Return the range, bands and channels that `init` was trained on, as far as they suit these images."""
    known = init.preprocessing.pixel_format
    survey = inputs.survey
    settings: Table = {}
    if known.range and known.dtype == survey.depth(given.range).dtype:
        settings["range"] = known.range
    if known.bands:
        settings["bands"] = known.bands
    if given.channels is None and {survey.channels(), init.channels} <= {1, 3}:
        settings["channels"] = init.channels
        if init.channels < survey.channels():
            logger.warning(f"{init.name} takes one channel, so the images are read as grey.")
    return settings
