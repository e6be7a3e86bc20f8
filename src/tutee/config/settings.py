"""Every setting, with its type, limits and meaning. Values that depend on the data come from `defaults`."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tutee.config.limits import USUAL, Limits
from tutee.system.migrations import SETTINGS

# These decide the result, so a run resumes only with the values it started with.
RECIPE_SECTIONS = ("method", "backbone", "teacher", "data", "views", "train", "optimizer")


_SECONDS_IN = {"h": 3600, "m": 60, "min": 60, "s": 1}


def parse_size(value: Any) -> Any:
    """Return 224, "224" or "192x256" as (height, width). Anything else is left for pydantic to judge."""
    if isinstance(value, int):
        return value, value
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d+)\s*(?:[xX\u00d7]\s*(\d+)\s*)?", value)
    if not match:
        raise ValueError("write a size as 224 or as height x width, like 192x256")
    height, width = match.groups()
    return int(height), int(width or height)


def parse_seconds(value: Any) -> Any:
    """Return a time such as "90s" or "1h30m" in seconds. A bare number is refused, as its unit would be a guess."""
    text = str(value).lower().replace(" ", "")
    if not re.fullmatch(r"(\d+(\.\d+)?(h|min|m|s))+", text):
        raise ValueError("give a time with its unit, such as 90s, 10m or 1h30m")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(r"([\d.]+)([a-z]+)", text))


def _steps_or_time(value: int | str) -> int | str:
    text = str(value).strip()
    if text.isdecimal():
        return int(text)
    try:
        parse_seconds(text)
    except ValueError:
        raise ValueError("give a number of steps, or a time such as 30s, 10m or 1h30m") from None
    return text


def _same_for_each_view(value: Any) -> Any:
    if isinstance(value, int | float):
        return value, value, value
    return value


def _one_or_several_names(value: Any) -> Any:
    if isinstance(value, str):
        return (value,)
    return value


def _one_or_several_values(value: Any) -> Any:
    if isinstance(value, int | str):
        return (value,)
    return value


def _number_as_text(value: Any) -> Any:
    if isinstance(value, int):
        return str(value)
    return value


def _bare_if_single(names: str | tuple[str, ...]) -> str | tuple[str, ...]:
    if isinstance(names, tuple) and len(names) == 1:
        return names[0]
    return names


def _rising(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the smaller number comes first")
    return pair


def _apart(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("black must be below white")
    return pair


Count = Annotated[int, Field(gt=0, lt=2**53)]
Side = Annotated[int, Field(gt=0, le=2**14)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Size = Annotated[tuple[Side, Side], BeforeValidator(parse_size)]
Span = Annotated[tuple[Positive, Positive], AfterValidator(_rising)]
Area = Annotated[tuple[Annotated[float, Field(gt=0, le=1)], Share], AfterValidator(_rising)]
Interval = Annotated[int | str, AfterValidator(_steps_or_time)]
PerView = Annotated[tuple[Share, Share, Share], BeforeValidator(_same_for_each_view)]
Paths = Annotated[tuple[str, ...], BeforeValidator(_one_or_several_names)]
ColumnName = Annotated[str | None, BeforeValidator(_number_as_text)]
Channels = Annotated[int, Field(gt=0, le=2**16)]
SampleType = Literal[
    "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
]
LabelType = Literal["class", "tags", "number"]
Models = Annotated[str | tuple[str, ...], AfterValidator(_bare_if_single)]


class Section(BaseModel):
    """A table of the settings file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Backbone(Section):
    """The network that is trained and kept."""

    name: str
    """A timm architecture, one of tutee's own names, torchvision/NAME, or the name of a network that was given."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Any arguments of the timm model."""
    drop_path: BelowOne = 0.0
    """Stochastic depth of the student's last block. With 0 an architecture keeps its own, such as Swin's 0.1."""
    init: str | None = None
    """Weights to start from: a run, a timm name, a Hugging Face id or a model folder."""
    size: Size | None = None
    """The input size at which it is judged and exported, if that is not `views.size`."""
    trained_blocks: Count | Literal["all"] = "all"
    """How many of the last blocks train. The others are frozen, and cost no backward pass."""
    freeze_statistics: bool = False
    """Keep the statistics of the backbone's BatchNorm as they start."""


class Teacher(Section):
    """The network that gives the targets: a frozen model, or the student's moving average."""

    model: Models | None = None
    """A frozen teacher, named like `backbone.init`; or several, for stored targets."""
    momentum: Share = 0.996
    """EMA momentum at the first step."""
    final_momentum: Share = 1.0
    """EMA momentum at the end of its ramp."""
    ramp: Literal["cosine", "linear"] = "cosine"
    """The shape of the ramp."""
    ramp_epochs: Positive | None = None
    """Its length; the whole run if absent."""

    @property
    def models(self) -> tuple[str, ...]:
        """The names of the frozen teachers, however many there are."""
        if isinstance(self.model, str):
            return (self.model,)
        return self.model or ()


class Layout(Section):
    """Where the images are, and what each is for."""

    train: Paths = ()
    """The training images."""
    layout: str | None = None
    """The reader of the files; the one that explains them if absent."""
    val: Paths = ()
    """Held-out images."""
    val_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this share of each class instead, as `--val 0.2` does."""
    group: str | None = None
    """Images that belong together, such as one patient's: a column of the labels, or a pattern for their paths."""
    splits: bool = True
    """Recognise train, val and test. False trains on all of them."""
    labels: Paths = ()
    """Tables of labels; or where the classes are: "names", "top-folders", "deepest-folders" or "none"."""
    image_column: ColumnName = None
    """The heading of the images in a table, or their column's number."""
    label_column: ColumnName = None
    """The heading of the labels in a table, or their column's number."""
    label_type: LabelType | None = None
    """Whether a table's cell is one class, several labels or a measurement; told from the cells if absent."""
    good: ColumnName = None
    """The label of the images without a defect, for anomalies; one such as "good" or "ok" if absent."""
    masks: Paths = ()
    """Folders of masks; or "none" to take no file for a mask."""
    mask_values: Literal["classes", "instances"] | None = None
    """Whether a mask's values are classes, or each is one object; told from the masks if absent."""
    ignore: Annotated[tuple[int | str, ...], BeforeValidator(_one_or_several_values)] = ()
    """The values in masks that mark unlabelled pixels: numbers, or colours such as "#e0e0c0"."""
    exclude: Paths = ()
    """Shell patterns of paths to leave out, or tables that list them."""
    frame_rate: Annotated[float, Field(ge=0, le=1000)] = 2.0
    """The frames that are taken of each second of a video. With 0, the videos in a folder are passed over."""
    max_classes: Count = 100_000
    """The most classes that are scored or fitted."""
    max_compared: Count = 300_000
    """The most images that are searched for twins across your own split. A share of --val searches any number."""


class Reading(Layout):
    """What is needed to open images. Whatever is None here is measured on them."""

    channels: Channels | None = None
    dtype: SampleType | None = None
    bands: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1)] | None = None
    """The bands to keep of each image, counted from 0."""
    range: Annotated[tuple[float, float], AfterValidator(_apart)] | None = None
    """The values that count as black and white in files deeper than 8 bits; the type's full range if absent."""
    tile: Size | None = None
    """Cut each image into tiles of this size, and train on those."""
    shrink: Count | None = None
    """Train on copies whose shorter side is at most this, kept decoded in the cache. It changes the pixels."""
    max_pixels: Annotated[int, Field(gt=0)] = USUAL.max_pixels
    """Images with more pixels are refused from their header."""
    max_bands: Count = USUAL.max_bands
    """Images with more bands are refused."""
    max_aspect: Count = USUAL.max_aspect
    """Images whose longer side is more than this many times the shorter are refused."""
    max_bytes: Count = USUAL.max_bytes
    """Larger files and members of archives are refused unread."""
    max_expansion: Count = USUAL.max_expansion
    """A zip's member of over 256 MB is refused if it is more than this many times its packed size."""
    max_unreadable: Share = 0.2
    """The run stops when more than this share of the images cannot be read."""

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "Reading":
        """Pick these settings out of a table of `data` settings, which may hold others too."""
        return Reading(**{name: value for name, value in data.items() if name in Reading.model_fields})

    @property
    def limits(self) -> Limits:
        return Limits.among(dict(self))

    def stated(self) -> dict[str, Any]:
        """Return the settings that were given, without those that were left to their defaults."""
        return self.model_dump(exclude_unset=True, exclude_none=True)


class Data(Reading):
    """Where the images are, and how their samples are read."""

    channels: Channels
    """Channels that the network takes. Grey and colour images are converted to fit."""
    dtype: SampleType = "uint8"
    """The sample type of the files, which sets the unit of the exported mean and deviation."""
    mean: tuple[Share, ...]
    """Mean of each channel, on the scale from black (0) to white (1)."""
    std: tuple[Positive, ...]
    """Deviation of each channel, on the same scale."""
    shuffle: Literal["global", "shards"] = "global"
    """Shuffle all images, or read shards in sequence, which suits remote and Parquet data larger than the cache."""
    lanes: Count = 256
    """With `shuffle = "shards"`: the places in the data that one batch reads from, at most one for each image."""
    window: Count = 64
    """With `shuffle = "shards"`: the consecutive images of a lane that are shuffled among themselves."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not len(self.mean) == len(self.std) == self.channels:
            raise ValueError(f"mean and std need one value for each of the {self.channels} channels")
        return self


class Views(Section):
    """Augmentation: the crops and colour changes that make each view."""

    size: Size
    """Height and width of the main views."""
    preset: Literal["natural", "microscopy", "satellite", "industrial"] = "natural"
    """Fills in the flips, turns and colour changes that suit this kind of image."""
    area: Area = (0.08, 1.0)
    """Share of the image that a main view covers."""
    aspect: Span = (3 / 4, 4 / 3)
    """Stretch of a crop's width against its height."""
    local_crops: Annotated[int, Field(ge=0, le=256)] = 0
    """Small extra views, for methods that take them."""
    local_size: Size = (96, 96)
    """Their height and width."""
    local_area: Area = (0.05, 0.4)
    """Share of the image that one covers."""
    flip: Share = 0.5
    """Chance of a left-right flip."""
    vertical_flip: Share = 0.0
    """Chance of a top-bottom flip."""
    quarter_turns: bool = False
    """Turn each view by a random multiple of 90 degrees."""
    jitter: Share = 0.8
    """Chance of the next four changes, made in random order."""
    brightness: Share = 0.4
    """Largest relative change of brightness."""
    contrast: Share = 0.4
    """Largest relative change of contrast."""
    saturation: Share = 0.2
    """Largest relative change of saturation."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Largest shift of hue, in turns; three-channel images only."""
    grey: Share = 0.2
    """Chance of losing all colour."""
    blur: PerView = (1.0, 0.1, 0.5)
    """Chance of blur in the first, second and local views."""
    blur_sigma: Annotated[tuple[Positive, Annotated[Positive, Field(le=1000)]], AfterValidator(_rising)] = (0.1, 2.0)
    """Its deviation, in pixels."""
    solarise: PerView = (0.0, 0.2, 0.0)
    """Chance of inverting the bright half of the range, in the same views."""
    eval_crop: Annotated[float, Field(gt=0, le=1)] = 0.875
    """Share of each side that evaluation's centre crop keeps."""
    fit: Literal["crop", "squash"] = "crop"
    """How an image of another shape is made to fit: by cutting it, or by squashing the whole of it."""


class Train(Section):
    """The length of a run, its batch and its seed."""

    epochs: Count | None = None
    """Length of the run in passes over the data."""
    steps: Count | None = None
    """Length of the run in optimiser steps, instead of epochs."""
    time: Annotated[Positive, BeforeValidator(parse_seconds)] | None = None
    """Length of the whole command, such as 10m, instead of epochs. A run stores the steps that it came to."""
    horizon: Count | None = None
    """The steps that warm-up and the method's own schedules are sized for; the whole run if absent."""
    hold_from: Annotated[int, Field(ge=0)] | None = None
    """From this step on the rate warms up, holds and cools down, rather than follow a cosine."""
    images: Count | None = None
    """Train on only this many of the images, chosen at random; all if absent."""
    batch_size: Count
    """Images in one optimiser step, over all devices."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the starting weights and every random draw."""


class Optimizer(Section):
    """The update rule and its schedules."""

    name: Literal["adamw", "lars", "sgd"] = "adamw"
    """The update rule."""
    lr: NonNegative
    """Peak learning rate for a batch of 256; scaled to the real batch."""
    scaling: Literal["linear", "sqrt"] = "linear"
    """How the rate follows the batch."""
    final_lr: NonNegative = 0.0
    """Where the cosine ends; not scaled."""
    warmup: Share = 0.1
    """Share of the steps spent warming up."""
    warmup_from_zero: bool = False
    """Give the first step a rate of zero, rather than one part of the peak."""
    cooldown: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """Share of the steps from `train.hold_from` on that is spent cooling down."""
    head_steps: Annotated[int, Field(ge=0)] = 0
    """First steps in which only the heads train."""
    head_lr_factor: Positive = 1.0
    """The heads' rate against the backbone's."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each block's rate against the next one's."""
    weight_decay: NonNegative = 0.05
    """Decay of tensors with two or more dimensions."""
    final_weight_decay: NonNegative | None = None
    """Where the decay's cosine ends; constant if absent."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    """AdamW's moment decays."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    momentum: BelowOne = 0.9
    """Momentum of LARS and SGD."""
    trust: Positive = 0.001
    """LARS's trust coefficient."""
    lr_in_momentum: bool = False
    """For LARS and SGD: multiply by the rate before the momentum adds the step up, rather than after."""
    clip: NonNegative = 0.0
    """Largest norm of a gradient; 0 for no limit."""
    clip_by: Literal["tensor", "network"] = "tensor"
    """Whether that is each tensor's, or the whole backbone's and each whole head's."""


class Runtime(Section):
    """Where and how a run computes. None of it is part of the recipe."""

    micro_batch_size: Count | None = None
    """Images in one forward pass, over all data-parallel devices; the whole batch if absent."""
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    """Loading processes for each device; chosen from the cores if absent."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16", "fp64", "int8"] = "fp32"
    """auto is bf16 where the hardware has it. bf16 and fp16 keep fp32 weights. int8 is for `embed` and `predict`."""
    deterministic: bool = True
    """False lets cuDNN time its convolutions and take the quickest, so that runs repeat only up to rounding."""
    compile: bool = False
    """Compile the networks with torch.compile. A new run of 10,000 steps or more on CUDA does so by default."""
    replay: bool = False
    """With `compile` on one GPU, replay the networks as CUDA graphs."""
    recompute: bool = False
    """Recompute activations in the backward pass, to save memory."""
    fast: bool = True
    """False runs the plain twin of every fast path."""
    devices: Annotated[int, Field(gt=0, le=256)] | None = None
    """Ranks to start on this machine."""
    plan: Literal["ddp", "fsdp", "pipeline"] | None = None
    """How several ranks share the work; ddp if absent."""
    stages: Count | None = None
    """Ranks in one pipeline; all of them if absent. The others are data-parallel replicas."""
    schedule: Literal["gpipe", "1f1b", "tspipe"] | None = None
    """If absent: tspipe for a frozen teacher, where it is exact, and 1f1b otherwise."""
    cut: Paths | None = None
    """The name of the first stage of each later rank; balanced by cost if absent."""
    sync_steps: Annotated[int, Field(ge=0)] = 0
    """First steps in which tspipe waits for the fresh teacher."""
    strict: bool = False
    """Make every pipeline message block, as NCCL's may at worst; for testing."""
    max_skips: Count = 5
    """Non-finite steps in a row that stop the run."""


class Checkpoint(Section):
    """How often a run saves its state."""

    every: Interval = "10m"
    """Steps or time between checkpoints; 0 for the end only."""
    keep: Count = 2
    """Checkpoints to keep."""


class Monitor(Section):
    """What is measured and logged while a run trains."""

    eval_every: Interval = 0
    """Steps or time between evaluations; 0 for the end only."""
    log_every: Count = 10
    """Steps between lines of metrics.jsonl."""
    profile: Annotated[int, Field(ge=0)] = 0
    """Steps to record in trace.json, for Perfetto."""
    select: bool = False
    """With `backbone.init` and labels, keep whichever of the start and the trained weights does best on them."""
    select_every: Annotated[int, Field(ge=0)] = 0
    """Steps between the checkpoints that compete with the starting weights on the training labels; 0 for none."""
    guard_images: Annotated[int, Field(ge=0, le=10_000)] = 0
    """Images whose neighbours under `backbone.init` decide how much of the weights' change is kept; 0 keeps all."""
    baselines: Paths = ()
    """Further models that the verdict compares with, named like `backbone.init`."""
    queries: Count | None = None
    """Most held-out images that are scored; all if absent."""
    bank: Count = 50_000
    """Most training images that the kNN monitor compares with."""
    sample: Count = 512
    """Most images that a method's own validation and the report's pictures look at."""
    mask_images: Annotated[int, Field(ge=0)] = 200
    """Most training images, and most held-out ones, on whose masks a segmentation probe judges the weights."""
    head_images: Annotated[int, Field(ge=0)] = 1000
    """The same for tags, numbers, boxes and anomalies, whose own heads judge the weights."""
    health_images: Annotated[int, Field(ge=0)] = 256
    """Images whose features give the effective rank and the spread; 0 turns the health checks off."""
    stop_on_collapse: bool = False
    """Stop a run that has collapsed, rather than only warn."""
    report: bool = True
    """Refresh report.html at each evaluation."""
    wandb: Annotated[str, Field(min_length=1)] | None = None
    """Also log to this Weights & Biases project, or entity/project."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.stop_on_collapse and not self.health_images:
            raise ValueError("stop_on_collapse needs the health checks, which health_images = 0 turns off")
        return self


class Settings(Section):
    """Every resolved setting of a run, as its config.toml holds them."""

    format: int = SETTINGS.version
    method: dict[str, Any]
    """`name`, and the options of that method."""
    backbone: Backbone
    teacher: Teacher = Teacher()
    data: Data
    views: Views
    train: Train
    optimizer: Optimizer
    runtime: Runtime = Runtime()
    checkpoint: Checkpoint = Checkpoint()
    monitor: Monitor = Monitor()

    @property
    def input_size(self) -> tuple[int, int]:
        """Of the exported backbone."""
        return self.backbone.size or self.views.size

    @property
    def micro_batch_size(self) -> int:
        return min(self.runtime.micro_batch_size or self.train.batch_size, self.train.batch_size)

    @property
    def peak_lr(self) -> float:
        """The highest learning rate of the run, scaled to its batch."""
        if self.optimizer.scaling == "sqrt":
            return self.optimizer.lr * math.sqrt(self.train.batch_size / 256)
        return self.optimizer.lr * self.train.batch_size / 256

    def table(self) -> dict[str, Any]:
        """Return the settings as nested JSON values, without the absent ones."""
        return self.model_dump(mode="json", exclude_none=True)
