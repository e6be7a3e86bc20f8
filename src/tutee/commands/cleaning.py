"""`tutee check --model` and `--report`: the lists of suspects, as records, tables and pictures."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.commands.catalogue_table import CORRECTED, ReportFiles, Row, catalogue_rows
from tutee.config.settings import Data
from tutee.data.catalogue.split import Split
from tutee.data.groups.twins import connected
from tutee.data.images.pixels import PixelFormat, to_unit
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.derived import Joined, Subset
from tutee.data.sources.source import Source
from tutee.data.sources.tiles import Tiled
from tutee.data.tables.headings import SHARE
from tutee.data.tables.writing import write_table
from tutee.data.thumbnails import thumbnail
from tutee.evaluation import suspects
from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet
from tutee.features.extractor import Extractor
from tutee.features.neighbours import nearest_others
from tutee.features.placement import Placement
from tutee.model_io.model_card import public_name
from tutee.runs.report.page import write_page
from tutee.system import terminal
from tutee.system.outputs import writing_together
from tutee.system.urls import lasting_path
from tutee.tasks.panels import Card, ReportPanel

_NEIGHBOURS = 10
_SHOWN = 48
_THUMBNAIL = 48


class Kind(NamedTuple):
    """One list. The first column is the image that `--exclude` would leave out, and is never a held-out one."""

    title: str
    columns: tuple[str, ...]
    meaning: str


KINDS = {
    "duplicates": Kind(
        "Near-duplicates",
        ("path", "copy_of", "similarity"),
        "The image on the left repeats the one on the right. --exclude with this table keeps one of each.",
    ),
    "leaks": Kind(
        "Leaks between the parts",
        ("path", "held_out", "similarity"),
        "The training image on the left is a twin of the held-out one on the right, which is therefore not scored. "
        "--exclude with this table leaves out the training images.",
    ),
    "outliers": Kind(
        "Outliers", ("path", "deviations"), "These training images are the farthest from all other images."
    ),
    "wrong_labels": Kind(
        "Likely wrong labels",
        ("path", "label", "given", "margin"),
        "A classifier that never saw these training images takes them for another class. --exclude with this table "
        "leaves them out, and --labels with the table of corrected labels takes every suggestion that you leave in it.",
    ),
    "to_label": Kind(
        "To label next",
        ("path", "label", "share"),
        "Each stands for a cluster of images with few labels or none. Fill in the table, and give it to --labels.",
    ),
}


def _whole(part: Source) -> Subset:
    rows = part.whole if isinstance(part, Tiled) else part
    assert isinstance(rows, Subset)
    return rows


class Cleaning:
    """All readable images of all parts, with their features. Without a model those are coarse thumbnails."""

    def __init__(self, split: Split, data: Data, backbone: Backbone | None, placement: Placement) -> None:
        parts = [_whole(part) for part in (split.train, split.val, split.unscored) if part]
        self.split = split
        self.source = Joined(parts)
        self.reading = PixelFormat.of(data)
        self.backbone = backbone
        self.device = placement.device
        self.numbers, self.blank, self.features = self._thumbnails(data, placement.workers)
        if backbone:
            images = CropSet(self.source, self.numbers, backbone.preprocessing, placement.workers)
            with terminal.counting(f"Embedding with {backbone.name}", len(images)) as advance:
                table = Extractor(backbone, placement, cached=True).table(images, advance)
            self.blank = self.blank[np.isin(self.numbers, table.numbers)]
            self.numbers, self.features = table

        self.held_out = self.numbers >= len(parts[0])
        self.labels = np.where(self.held_out, -1, self.source.labels(self.source.classes)[self.numbers])
        """Of the training images. A held-out label is never doubted, as dropping hard ones would flatter the score."""
        self.files = np.concatenate([part.numbers for part in parts])[self.numbers]
        """Each row's number in the catalogue."""
        self.groups = split.grouping().first[self.files]
        self.not_checked = self._not_checked()
        self._pictures: dict[str, list[list[Card]]] = {kind: [] for kind in KINDS}

    def _not_checked(self) -> dict[str, str]:
        """Return the lists that cannot be made, each with the reason."""
        reasons = {}
        if not self.held_out.any():
            reasons["leaks"] = "nothing is held out"
        if not self.backbone:
            reasons["wrong_labels"] = "it takes a --model"
        elif len(np.unique(self.labels[self.labels >= 0])) < 2:
            reasons["wrong_labels"] = "the training images do not have two classes"
        if len(self.numbers) < 2:
            reasons |= dict.fromkeys(("outliers", "wrong_labels", "to_label"), "it takes two images")
        return reasons

    def _thumbnails(self, data: Data, workers: int) -> tuple[np.ndarray, np.ndarray, Tensor]:
        """Return the readable images, whether each is blank, and each one's pixels at six a side."""
        small = Preprocessing((_THUMBNAIL,) * 2, data.mean, data.std, 1.0, "bicubic", "squash", self.reading)
        numbers = []
        blank = []
        coarse = []
        with terminal.counting("Making thumbnails", len(self.source)) as advance:
            for crops in CropSet(self.source, np.arange(len(self.source)), small, workers):
                unit = to_unit(crops.pixels)
                numbers.append(crops.numbers)
                blank.append((unit.amax((2, 3)) == unit.amin((2, 3))).all(1).numpy())
                coarse.append(F.adaptive_avg_pool2d(small.normalise(unit), 6).flatten(1).half())
                advance(len(crops.numbers))
        return np.concatenate(numbers), np.concatenate(blank), torch.cat(coarse)

    def _card(self, row: int, caption: str) -> Card:
        return Card([thumbnail(self.source, int(self.numbers[row]), self.reading)], self._path(row), caption)

    def _path(self, row: int) -> str:
        return self.source.path(int(self.numbers[row]))

    def _entry(self, kind: str, captions: Mapping[int, str], *cells: Any) -> Row:
        if len(self._pictures[kind]) < _SHOWN:
            self._pictures[kind].append([self._card(row, caption) for row, caption in captions.items()])
        rounded = (round(cell, 4) if isinstance(cell, float) else cell for cell in cells)
        return dict(zip(KINDS[kind].columns, rounded, strict=True))

    def _pair(self, kind: str, row: int, other: int, similarity: float | None) -> Row:
        captions = {n: self._path(n) for n in (row, other)}
        return self._entry(kind, captions, self._path(row), self._path(other), similarity)

    def _twins(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs of rows whose pixels agree, and each row's best agreement."""
        twins = self.split.grouping().twins
        row_of = np.full(len(self.split.catalogue), -1)
        row_of[self.files] = np.arange(len(self.files))
        pairs = row_of[twins.pairs]
        best = np.zeros(len(self.files))
        present = (pairs >= 0).all(1) & (twins.similarity > 0)
        np.maximum.at(best, pairs[present], twins.similarity[present, None])
        return pairs[present], best

    def _duplicates(self, pairs: np.ndarray, similarity: np.ndarray) -> dict[int, Row]:
        """Return all but the first of each set of twins in training."""
        first = connected(pairs[~self.held_out[pairs].any(1)], len(self.files))
        rows = sorted(np.flatnonzero(first != np.arange(len(first))).tolist(), key=lambda row: -similarity[row])
        return {row: self._pair("duplicates", row, first[row], float(similarity[row])) for row in rows}

    def _leaks(self, similarity: np.ndarray) -> list[Row]:
        """Return every training image whose group is held out too, so that excluding them leaves no leak."""
        held_out = {self.groups[row]: row for row in np.flatnonzero(self.held_out)[::-1].tolist()}
        rows = [row for row in np.flatnonzero(~self.held_out).tolist() if self.groups[row] in held_out]
        rows.sort(key=lambda row: -similarity[row])
        return [self._pair("leaks", row, held_out[self.groups[row]], float(similarity[row]) or None) for row in rows]

    def _outliers(self) -> list[Row]:
        similarity, _ = nearest_others(self.features, _NEIGHBOURS, self.device)
        ranked = zip(*(x.tolist() for x in suspects.outliers(similarity, self.blank)), strict=True)
        return [
            self._entry("outliers", {row: self._path(row)}, self._path(row), score)
            for row, _, score in ranked
            if not self.held_out[row]
        ]

    def _wrong_labels(self) -> list[Row]:
        classes = self.source.classes
        found = []
        labels = torch.from_numpy(self.labels)
        ranked = suspects.wrong_labels(self.features, labels, self.groups, len(classes), self.device)
        for row, said, lead in zip(*(x.tolist() for x in ranked), strict=True):
            given = classes[self.labels[row]]
            caption = {row: f"labelled {given}, looks like {classes[said]}"}
            found.append(self._entry("wrong_labels", caption, self._path(row), classes[said], given, lead))
        return found

    def _to_label(self, repeated: list[int]) -> list[Row]:
        free = np.setdiff1d(np.flatnonzero((self.labels < 0) & ~self.held_out), repeated)
        ranked = suspects.to_label(self.features, free.astype(int), np.flatnonzero(self.labels >= 0))
        return [
            self._entry("to_label", {row: f"stands for {share:.1%}"}, self._path(row), None, share)
            for row, _, share in zip(*(x.tolist() for x in ranked), strict=True)
        ]

    def find(self) -> dict[str, list[Row] | None]:
        """Return each list, or None for one that was not checked."""
        pairs, similarity = self._twins()
        duplicates = self._duplicates(pairs, similarity)
        searches: dict[str, Callable[[], list[Row]]] = {
            "duplicates": lambda: list(duplicates.values()),
            "leaks": lambda: self._leaks(similarity),
            "outliers": self._outliers,
            "wrong_labels": self._wrong_labels,
            "to_label": lambda: self._to_label(list(duplicates)),
        }
        return {kind: None if kind in self.not_checked else search() for kind, search in searches.items()}

    def _corrected(self, wrong: list[Row]) -> tuple[list[str], list[Row]]:
        """Return the whole catalogue, so that no image changes its part, with the suspects first and as suggested."""
        suggested = {lasting_path(row["path"]): (place, row["label"]) for place, row in enumerate(wrong)}
        columns, rows = catalogue_rows(self.split)
        for row in rows:
            row["given"] = row["label"]
            row["place"], row["label"] = suggested.get(row["path"], (len(wrong), row["label"]))
        kept = [name for name in columns if name in ("split", "group", SHARE)]
        return ["path", "label", "given", *kept], sorted(rows, key=lambda row: row["place"])

    def _tables(self, found: Mapping[str, list[Row] | None]) -> dict[str, tuple[Sequence[str], list[Row]]]:
        tables: dict[str, tuple[Sequence[str], list[Row]]]
        tables = {kind: (KINDS[kind].columns, rows) for kind, rows in found.items() if rows is not None}
        if (wrong := found["wrong_labels"]) is not None:
            tables[CORRECTED] = self._corrected(wrong)
        if (share := self.split.layout.val_share) and (rows := found["to_label"]):  # New labels must not redraw it.
            marked = [row | {"split": "train", SHARE: share} for row in rows]
            tables["to_label"] = (*KINDS["to_label"].columns, "split", SHARE), marked
        return tables

    def write(
        self,
        files: ReportFiles,
        found: Mapping[str, list[Row] | None],
        panels: Sequence[ReportPanel],
        notices: list[str],
    ) -> dict[str, str]:
        """Write the page and, beside it, a table for each list that was checked. Return the tables' paths."""
        tables = self._tables(found)
        lists = [
            kind._asdict()
            | {
                "kind": name,
                "count": len(found[name] or ()),
                "not_checked": self.not_checked.get(name),
                "file": files.tables[name].path.name,
                "shown": self._pictures[name],
            }
            for name, kind in KINDS.items()
        ]
        model = public_name(self.backbone.name) if self.backbone else "their pixels; --model finds more"
        with writing_together([*files.tables.values(), files.page]) as (*drafts, page):
            for kind, draft in zip(files.tables, drafts, strict=True):
                if kind in tables:
                    write_table(draft, *tables[kind])
            images = len(self.numbers)
            write_page(
                page,
                "check.html",
                name="Suspects",
                images=images,
                model=model,
                lists=lists,
                panels=panels,
                notices=notices,
            )
        return {kind: os.fspath(files.tables[kind].path) for kind in tables}
