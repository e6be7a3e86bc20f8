"""The third stage: filling in every setting that the request and the plan leave open, and checking the whole."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tutee.config import defaults
from tutee.config.presets import PUBLIC_MODEL
from tutee.config.settings import Section, Settings
from tutee.config.tables import SECTIONS, Table, flatten, merge, validate
from tutee.config.timeline import Timeline
from tutee.data.sources.derived import Subset
from tutee.data.sources.source import Source
from tutee.methods.base import Method, Partners, StoredTargets
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import check_size, fitted
from tutee.system.devices import can_compile_for, choose_device, quickest_precision
from tutee.system.errors import InputError
from tutee.tasks.judge import sampling_order
from tutee.training.allowance import Allowance
from tutee.training.given import Given
from tutee.training.inputs import OpenedInputs
from tutee.training.request import TrainingRequest
from tutee.training.sizing import Sizing, size_run

# From this many epochs on, choosing among checkpoints is cheap beside the training.
_EPOCHS_FOR_CANDIDATES = 10
_CANDIDATES = 4
_STEPS_THAT_REPAY_COMPILING = 10_000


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
    sizing: Sizing | None = None
    """What the defaults were sized for. A set-up that was read from a record has none."""
    targets: Tensor | None = None
    """The stored targets, once the teachers have made them."""
    neighbours: Tensor | None = None
    """Each trained image's nearest ones, once they have been found."""
    head: Mapping[str, Tensor] | None = None
    """The starting weights of the method's last stage, where they are not to be random."""

    @property
    def options(self) -> Section:
        return self.method_type.options_from(self.settings.method)

    @property
    def stored_targets(self) -> StoredTargets | None:
        return self.method_type.stored_targets(self.options)

    @property
    def partners(self) -> Partners | None:
        return self.method_type.partners(self.options)

    @property
    def online_teacher(self) -> Pretrained | None:
        """The frozen teacher that runs in every step."""
        if self.stored_targets or not self.inputs.teachers:
            return None
        return self.inputs.teachers[0]

    @functools.cached_property
    def trained_on(self) -> Source:
        """The training images, or the random part of them that `train.images` asks for."""
        source = self.inputs.train
        most = self.settings.train.images
        if most and most < len(source):
            return Subset(source, sampling_order(source)[:most].tolist())
        return source


def resolve(
    request: TrainingRequest, inputs: OpenedInputs, chosen: Table | None = None, allowance: Allowance | None = None
) -> ResolvedRun:
    """Return the run with the user's settings over the `chosen` ones, and those over the defaults."""
    given = request.given.over_choices(chosen or {})
    sizing = size_run(request.method_type, inputs, given, allowance)
    return _with_recipe(request, inputs, given, sizing)


def with_length(resolved: ResolvedRun, request: TrainingRequest, chosen: Table) -> ResolvedRun:
    """Return the same run with the length that a timed step has led to, and the rates and ramps that suit it."""
    assert resolved.sizing
    given = request.given.over_choices(chosen)
    return _with_recipe(request, resolved.inputs, given, resolved.sizing.with_length(given))


def automatic_precision(given: Given) -> str | None:
    """Return the precision that the hardware decides: where `auto` was asked for, and by default on CUDA."""
    if given.precision not in (None, "auto"):
        return None
    device = choose_device(given.runtime.device or "auto")
    if given.precision == "auto" or device.type == "cuda":
        return quickest_precision(device)
    return None


def _repays_compiling(request: TrainingRequest, given: Given, sizing: Sizing) -> bool:
    """The user's own code may not compile, and a pipeline overlaps its passes only without the compiler."""
    runtime = given.runtime
    is_own_code = sizing.architecture.own_maker or not request.method_type.__module__.startswith("tutee.")
    is_pipeline = runtime.plan == "pipeline" or runtime.stages or runtime.schedule or runtime.cut
    if sizing.timeline.steps < _STEPS_THAT_REPAY_COMPILING or is_own_code or is_pipeline or not runtime.fast:
        return False
    return can_compile_for(choose_device(runtime.device))


def _with_recipe(request: TrainingRequest, inputs: OpenedInputs, given: Given, sizing: Sizing) -> ResolvedRun:
    method_type = request.method_type
    scale = sizing.scale
    recipe = defaults.sized_recipe(method_type.defaults(scale), scale)
    table = merge(recipe, _sized_settings(sizing, inputs.init, given), given.table, inputs.paths)
    options = method_type.options_from(table.get("method", {}))
    table["method"] = {"name": method_type.name} | options.model_dump(mode="json", exclude_none=True)
    precision = automatic_precision(given)
    if precision:
        table = merge(table, {"runtime": {"precision": precision}})

    if _repays_compiling(request, given, sizing):
        table = merge({"runtime": {"compile": True}}, table)

    settings = validate(Settings, table)
    _check_consistent(settings, sizing)
    if method_type.stored_targets(options) and not settings.teacher.models:
        raise InputError(
            f"{method_type.name} needs a frozen teacher here; give one with --teacher, such as {PUBLIC_MODEL}"
        )
    if not inputs.init and (method_type.partners(options) or settings.monitor.guard_images):
        raise InputError("neighbours are found by trained weights; give those with --init")

    unchanged = _at_their_default(request.spelt_out | request.copied, settings, method_type, recipe)
    return ResolvedRun(
        settings=settings,
        method_type=method_type,
        architecture=fitted(sizing.architecture, settings.input_size, settings.data.channels),
        inputs=inputs,
        timeline=sizing.timeline,
        changed=request.spelt_out - unchanged,
        copied=request.copied - unchanged,
        sizing=sizing,
        head=request.head,
    )


def _sized_settings(sizing: Sizing, init: Pretrained | None, given: Given) -> Table:
    """Return the sizing as settings, with the few defaults that follow from it whatever the method."""
    scale = sizing.scale
    table: Table = {
        "backbone": sizing.backbone,
        "views": {"size": scale.size},
        "data": sizing.data,
        "train": sizing.train,
    }
    if given.eval_crop not in (None, 1):
        table["views"]["fit"] = "crop"
    if init is None:
        return table

    if sizing.data["channels"] not in (1, init.channels):  # A first layer that is spread over new bands must learn.
        table["backbone"] = {"trained_blocks": "all"} | sizing.backbone
    if scale.steps * scale.batch_size >= _EPOCHS_FOR_CANDIDATES * scale.images:
        table["monitor"] = {"select_every": scale.steps // _CANDIDATES}
    return table


def _check_consistent(settings: Settings, sizing: Sizing) -> None:
    if settings.runtime.precision == "int8":
        raise InputError("--precision int8 is for embed, predict and export; training takes bf16")
    side = min(sizing.scale.size)
    shrink = settings.data.shrink
    if shrink and shrink < side:
        raise InputError(f"data.shrink = {shrink} is below the image size {side}; try {2 * side}")
    if settings.train.hold_from and settings.train.hold_from != sizing.timeline.steps:
        raise InputError("train.hold_from is 0, or the end of a cosine over train.horizon steps")
    if settings.backbone.size:
        check_size(sizing.architecture, settings.backbone.size, "backbone.size")
        if sizing.scale.one_size and settings.backbone.size != settings.views.size:
            raise InputError(f"{settings.backbone.name} takes one size only, so backbone.size must be views.size")
    if settings.views.local_crops:
        check_size(sizing.architecture, settings.views.local_size, "views.local_size")


def _at_their_default(
    names: frozenset[str], settings: Settings, method_type: type[Method[Any]], recipe: Table
) -> set[str]:
    """Return those of the named settings that have the value which they would have had anyway."""
    default = {}
    for section, model in (SECTIONS | {"method": method_type.Options}).items():
        for key, field in model.model_fields.items():
            default[f"{section}.{key}"] = field.default
    default |= flatten(recipe)

    actual = flatten(settings.table())
    # The actual values are in JSON's types, so the defaults are put into them too.
    return {name for name in names if actual.get(name) == json.loads(json.dumps(default.get(name), default=str))}
