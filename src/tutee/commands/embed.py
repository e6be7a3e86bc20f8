"""`tutee embed`: each image's pooled feature, and perhaps its patch features, in a file or in arrays."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from tutee.commands.accepted import check_accepted
from tutee.commands.embedding_files import Piece, writer_for
from tutee.commands.named_model import NamedModel
from tutee.commands.options import SharedOptions
from tutee.commands.own_inputs import check_not_among_inputs
from tutee.commands.placement import placement_of, running_backbones
from tutee.commands.results import Result
from tutee.data.catalogue.split import open_images
from tutee.data.videos.columns import frame_arrays, frame_columns
from tutee.features.crops import CropSet, none_readable
from tutee.features.extractor import Extractor
from tutee.features.network import PATCHES, POOLED
from tutee.features.quantising import Agreement, quantised
from tutee.model_io.locate import check_architecture_is_needed
from tutee.system import messages, terminal
from tutee.system.errors import InputError
from tutee.system.outputs import OutputFile

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EmbedOptions:
    """The model, and where its features go. Without `out` they are returned."""

    model: str
    out: Path | None
    patches: bool
    shared: SharedOptions


class EmbedResult(Result):
    """What was written."""

    out: str | None
    images: int
    width: int
    patch_shape: list[int] | None
    agreement: Agreement | None
    returned: dict[str, Any] = Field(exclude=True)
    """Without a file: the arrays "embeddings" and perhaps "patches", and the "paths" of their rows."""

    def as_dict(self) -> dict[str, Any]:
        absent = {name for name in ("patch_shape", "agreement") if getattr(self, name) is None}
        return self.model_dump(exclude=absent) | self.returned


class _Embedder:
    """The pass over the images, and what it has given so far."""

    def __init__(self, options: EmbedOptions) -> None:
        shared = options.shared
        model = NamedModel(options.model, shared.image_size, shared.architecture)
        if not shared.names_images:
            raise InputError("name the images to embed")
        data = model.reading(shared.data)
        self.images = open_images(data, shared.train).source
        if options.out:
            check_not_among_inputs(options.out, data.train, self.images)
        if data.tile:
            logger.info(f"Each row is a tile of {data.tile[0]}x{data.tile[1]}, and its path ends in #top,left.")

        backbone = model.backbone_for(self.images, shared.data)
        self.agreement = None
        if shared.runtime.precision == "int8":
            backbone, self.agreement = quantised(backbone, self.images)
        placement = placement_of(shared.runtime)
        self._extractor = Extractor(backbone, placement, PATCHES if options.patches else POOLED)
        self.crops = CropSet(self.images, np.arange(len(self.images)), backbone.preprocessing, placement.workers)
        self.rows = 0
        self.shapes: dict[str, list[int]] = {}

    def pieces(self) -> Iterator[Piece]:
        with terminal.counting("Embedding", len(self.images)) as advance:
            for batch, features in self._extractor.stream(self.crops):
                arrays = {}
                for name, values in zip(("embeddings", "patches"), features, strict=False):
                    arrays[name] = values.cpu().numpy()
                    self.shapes[name] = list(values.shape[1:])
                self.rows += len(batch.numbers)
                advance(len(batch.numbers))
                yield Piece(batch.numbers, arrays)
        if not self.rows:
            raise none_readable(self.images, self.crops.unreadable)

    def in_memory(self) -> dict[str, Any]:
        pieces = list(self.pieces())
        arrays = {name: np.concatenate([piece.arrays[name] for piece in pieces]) for name in self.shapes}
        paths = [self.images.path(number) for piece in pieces for number in piece.numbers.tolist()]
        if frame_columns(self.images):
            arrays |= frame_arrays(paths)
        return {**arrays, "paths": paths}


def embed(options: EmbedOptions) -> EmbedResult:
    shared = options.shared
    check_accepted("embed", shared)
    check_architecture_is_needed([options.model], shared.architecture)
    returned = {}
    with running_backbones(shared.runtime, quantises=True), messages.recorded() as said:
        if options.out is None:
            embedder = _Embedder(options)
            returned = embedder.in_memory()
        else:
            write = writer_for(options.out, options.patches)
            with OutputFile(options.out, "embed", shared.overwrite).claimed() as output:
                embedder = _Embedder(options)
                with output.writing() as draft:
                    write(draft, embedder.images, embedder.pieces())
    return EmbedResult(
        out=os.fspath(options.out) if options.out else None,
        images=embedder.rows,
        width=embedder.shapes["embeddings"][0],
        patch_shape=embedder.shapes.get("patches"),
        agreement=embedder.agreement,
        returned=returned,
        skip_reasons=embedder.crops.unreadable,
        notices=said.texts,
    )
