"""One reader for each layout in which data sets ship, and the choice among them.

To add a layout, write a file in this folder with one function, and give it a line in `READERS`:

    def read(catalogue: Catalogue, found: ReaderResult) -> ReaderResult | None

`catalogue` lists the image files, and `catalogue.source.documents` the other files, such as annotations. `found` has
the mask files that lie among the images, already paired with their pictures. The function returns None if the files
are not laid out its way. Otherwise it returns `dataclasses.replace(found, ...)` with what the layout adds, or a new
`ReaderResult` if the layout has no use for mask files. It changes neither argument. `mvtec.py` is a short example.

Every reader is tried, and the one that explains the most files wins. A reader logs its notices as usual, and the user
sees only those of the winner. `--layout` skips the choice, and takes the names in `READERS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tutee.config.settings import Layout
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.readers import coco, labelme, mask_files, mvtec, plain, voc, yolo
from tutee.data.readers.result import ReaderResult
from tutee.system.errors import InputError, some, unknown
from tutee.system.messages import Messages, held_back

Reader = Callable[[Catalogue, ReaderResult], ReaderResult | None]

READERS: dict[str, Reader] = {
    "voc": voc.read,
    "mvtec": mvtec.read,
    "coco": coco.read,
    "labelme": labelme.read,
    "yolo": yolo.read,
    "masks": mask_files.read,
    "table": plain.read_table,
    "shards": plain.read_shards,
    "class-folders": plain.read_class_folders,
}
"""Of two readers that explain the same files the earlier wins, so the more particular layouts come first."""


@dataclass
class _Attempt:
    """One reader's result, with the notices that the user sees only if it wins."""

    name: str
    result: ReaderResult
    messages: Messages


def may_have_mask_files(layout: Layout) -> bool:
    """Return whether the settings allow image files to be taken for masks."""
    if layout.masks:
        return layout.masks != ("none",)
    return layout.layout != "class-folders"


def _try_readers(catalogue: Catalogue, found: ReaderResult, layout: Layout) -> list[_Attempt]:
    """Return the attempts of the readers that recognise the files."""
    if layout.layout and layout.layout not in READERS:
        raise unknown("layout", layout.layout, READERS)
    names = [layout.layout] if layout.layout else list(READERS)
    attempts = []
    for name in names:
        with held_back() as messages:
            result = READERS[name](catalogue, found)
        if result is None:
            continue
        if layout.masks:  # --masks overrules the masks that annotations would give.
            result = result.with_masks_of(found)
        attempts.append(_Attempt(name, result, messages))
    return attempts


def _rivals(attempts: Sequence[_Attempt]) -> list[_Attempt]:
    """Rank the attempts by the number of files that they explain, and drop each that adds nothing to a better one."""
    explained = {attempt.name: attempt.result.explained for attempt in attempts}
    rivals: list[_Attempt] = []
    for attempt in sorted(attempts, key=lambda attempt: -len(explained[attempt.name])):
        if not any(explained[attempt.name] <= explained[better.name] for better in rivals):
            rivals.append(attempt)
    return rivals


def _winner(attempts: Sequence[_Attempt]) -> _Attempt:
    """Return the best attempt. One with masks comes first, and its masks are refused if a rival has masks too."""
    rivals = _rivals(attempts)
    with_masks = [attempt for attempt in rivals if attempt.result.masks or attempt.result.refusal]
    if not with_masks:
        return rivals[0]

    winner = with_masks[0]
    if len(with_masks) > 1:
        counts = (f"{attempt.name} ({len(attempt.result.masks):,} masks)" for attempt in with_masks)
        refusal = (
            f"the files can be read in several ways: {some(counts)}; choose one with --layout {winner.name} or "
            f"--layout {with_masks[1].name}"
        )
        winner.result = replace(winner.result, refusal=refusal)
    return winner


def read_layout(catalogue: Catalogue, layout: Layout) -> ReaderResult:
    """Return the result of the reader that `--layout` names, or else of the one that explains the files best."""
    found = ReaderResult()
    with held_back() as about_mask_files:
        if may_have_mask_files(layout):
            found = mask_files.find_mask_files(catalogue, only_named=bool(layout.masks))

    attempts = _try_readers(catalogue, found, layout)
    if not attempts:
        raise InputError(
            f"the files are not laid out as --layout {layout.layout} reads them; leave it out to find the reader"
        )
    winner = _winner(attempts)
    result = replace(winner.result, reader=winner.name)

    if not result.refusal:
        if result.builds_on_mask_files:
            about_mask_files.pass_on()
        winner.messages.pass_on()

    unused = {file for file in found.explained - result.explained if isinstance(file, int)}
    reason = f"as masks that the reader {winner.name} does not use"
    return replace(result, left_out=result.left_out | {reason: unused})
