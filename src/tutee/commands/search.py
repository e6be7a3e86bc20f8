"""`tutee search`: the images that are most like some examples."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.commands.accepted import check_accepted
from tutee.commands.named_model import NamedModel
from tutee.commands.options import SharedOptions
from tutee.commands.own_inputs import check_not_among_inputs
from tutee.commands.placement import placement_of, running_backbones
from tutee.commands.results import Result
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_images
from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.derived import Joined
from tutee.data.sources.locate import Opener
from tutee.data.sources.source import Source
from tutee.data.tables.headings import Wanted
from tutee.data.thumbnails import thumbnail
from tutee.features.crops import CropSet, FeatureTable, none_readable
from tutee.features.extractor import Extractor
from tutee.features.stored import StoredFeatures
from tutee.model_io.locate import check_architecture_is_needed
from tutee.runs.report.page import unreadable_notes, write_page
from tutee.system import messages
from tutee.system.errors import InputError, require
from tutee.system.outputs import OutputFile
from tutee.tasks.answer_files import AnswerTable
from tutee.tasks.panels import Card, Cards, ReportPanel

_MOST_ON_A_PAGE = 1000
_MOST_EXAMPLES_SHOWN = 24
_TABLE = AnswerTable({"similarity": float})


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """The model, the examples, and how many images are wanted. Without `out` they are only returned."""

    model: str
    like: Sequence[str]
    top: int
    out: Path | None
    shared: SharedOptions

    @property
    def writes_page(self) -> bool:
        return self.out is not None and self.out.suffix.lower() == ".html"


class SearchResult(Result):
    """The nearest images, with the most similar first."""

    out: str | None
    paths: list[str]
    similarities: list[float]
    images: int
    """How many were searched."""
    embedded: int
    """How many of those had no stored features."""


def search(options: SearchOptions) -> SearchResult:
    shared = options.shared
    _check_options(options)
    with contextlib.ExitStack() as stack:
        stack.enter_context(running_backbones(shared.runtime))
        said = stack.enter_context(messages.recorded())
        output = None
        if options.out:
            output = stack.enter_context(OutputFile(options.out, "search", shared.overwrite).claimed())

        model = NamedModel(options.model, shared.image_size, shared.architecture)
        data = model.reading(shared.data)
        examples = _open_examples(options.like, data)
        images = open_images(data, shared.train).source
        if options.out:
            check_not_among_inputs(options.out, [*data.train, *options.like], images)

        extractor = Extractor(model.backbone_for(images, shared.data), placement_of(shared.runtime))
        queries = _features_of(examples, extractor)
        features = StoredFeatures(extractor, images)
        found = _most_similar(features, queries, options.top)
        if not len(found.numbers):
            raise none_readable(images, features.unreadable)

        if output:
            with output.writing() as draft:
                if options.writes_page:
                    notices = [*said.texts, *unreadable_notes(features.unreadable)]
                    _write_page(draft, examples, images, found, extractor.backbone.preprocessing.pixel_format, notices)
                else:
                    rows = ({"similarity": value} for value in found.values.tolist())
                    _TABLE.write_some(draft, output.path, images, zip(found.numbers.tolist(), rows, strict=True))
    return SearchResult(
        out=os.fspath(options.out) if options.out else None,
        paths=list(map(images.path, found.numbers.tolist())),
        similarities=found.values.tolist(),
        images=len(images) - len(features.unreadable),
        embedded=features.computed,
        skip_reasons=features.unreadable,
        notices=said.texts,
    )


def _check_options(options: SearchOptions) -> None:
    check_accepted("search", options.shared)
    check_architecture_is_needed([options.model], options.shared.architecture)
    if not options.shared.names_images:
        raise InputError("name the images to search")
    if not options.like:
        raise InputError("give an example with --like IMAGE")
    if options.top < 1:
        raise InputError("--top must be at least 1")
    suffix = options.out.suffix.lower() if options.out else ".csv"
    if suffix not in (".csv", ".parquet", ".html"):
        raise InputError(f"--out must end in .csv, .parquet or .html, and {options.out} does not")
    if suffix == ".parquet":
        require("writing Parquet", "pyarrow")
    if options.writes_page and options.top > _MOST_ON_A_PAGE:
        raise InputError(f"a page shows at most {_MOST_ON_A_PAGE:,} images; for more, write a .csv file")


def _open_examples(paths: Sequence[str], data: Reading) -> Source:
    opener = Opener(Wanted(masks=False), data.frame_rate)
    examples = [opener.open(os.path.expanduser(path)) for path in paths]
    for path, images in zip(paths, examples, strict=True):
        if not len(images):
            raise InputError(f"--like {path} holds no images")
    return Joined(examples)


def _features_of(examples: Source, extractor: Extractor) -> Tensor:
    crops = CropSet(examples, np.arange(len(examples)), extractor.backbone.preprocessing)
    features = extractor.table(crops)
    for path, reason in crops.unreadable.items():
        raise InputError(f"the example {path} cannot be used: {reason}")
    return features.values


def _most_similar(batches: Iterable[FeatureTable], examples: Tensor, top: int) -> FeatureTable:
    """Return the `top` images with their cosine to the nearest example. Equal ones stay in the order of the data."""
    examples = F.normalize(examples.double(), dim=1)
    numbers = np.zeros(0, np.int64)
    similarities = np.zeros(0)
    for batch in batches:
        cosines = (F.normalize(batch.values.double(), dim=1) @ examples.T).amax(1).clamp(-1, 1)
        numbers = np.concatenate([numbers, batch.numbers])
        similarities = np.concatenate([similarities, cosines.numpy()])
        if len(numbers) > 2 * top:
            numbers, similarities = _best(numbers, similarities, top)
    numbers, similarities = _best(numbers, similarities, top)
    return FeatureTable(numbers, torch.from_numpy(similarities))


def _best(numbers: np.ndarray, similarities: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.lexsort((numbers, -similarities))[:top]
    return numbers[order], similarities[order]


def _write_page(
    file: Path, examples: Source, images: Source, found: FeatureTable, pixel_format: PixelFormat, notices: list[str]
) -> None:
    def card(source: Source, number: int, caption: str | None = None) -> Card:
        return Card([thumbnail(source, number, pixel_format)], source.path(number), caption or source.path(number))

    shown = [card(examples, number) for number in examples.spread(_MOST_EXAMPLES_SHOWN)]
    ranked = zip(found.numbers.tolist(), found.values.tolist(), strict=True)
    nearest = [card(images, number, f"{similarity:.3f}") for number, similarity in ranked]
    explanation = "The number is the cosine between an image's features and those of the nearest example."
    panels = [
        ReportPanel("examples", "Examples", f"{len(examples):,} were given.", [Cards(shown)]),
        ReportPanel("nearest", "The nearest images", explanation, [Cards(nearest)]),
    ]
    write_page(file, "eval.html", name=f"Search in {images.location}", verdicts={}, panels=panels, notices=notices)
