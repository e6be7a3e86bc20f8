"""One reader for each layout in which data sets ship, and the choice among them."""

import copy
from collections.abc import Callable

from tutee.config.settings import Layout, ReaderName
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.readers import coco, labelme, mask_files, mvtec, plain, voc, yolo
from tutee.data.readers.reading import Reading
from tutee.system.errors import InputError, some
from tutee.system.messages import Messages, held_back

Reader = Callable[[Catalogue, Reading], Reading | None]
"""It is given what the mask files among the images are, and returns None for files that are not its own."""

READERS: dict[ReaderName, Reader] = {
    "voc": voc.read,
    "mvtec": mvtec.read,
    "coco": coco.read,
    "labelme": labelme.read,
    "yolo": yolo.read,
    "masks": lambda _, masks: masks if masks.explained else None,
    "table": plain.read_table,
    "shards": plain.read_shards,
    "class-folders": plain.read_class_folders,
}
"""Of two that explain the same files, the earlier is the more particular."""


def _best(readings: dict[ReaderName, Reading]) -> ReaderName:
    explained = {name: reading.explained for name, reading in readings.items()}
    ranked = sorted(readings, key=lambda name: -len(explained[name]))
    rivals = [name for n, name in enumerate(ranked) if not any(explained[name] <= explained[x] for x in ranked[:n])]
    masking = [name for name in rivals if readings[name].masks or readings[name].refusal]
    if masking[1:]:
        counts = (f"{name} ({len(readings[name].masks):,} masks)" for name in masking)
        readings[masking[0]].refusal = (
            f"the files can be read in several ways: {some(counts)}; choose one with --layout {masking[0]} or "
            f"--layout {masking[1]}"
        )
    return (masking or rivals)[0]


def choose_reader(catalogue: Catalogue, layout: Layout) -> tuple[ReaderName, Reading]:
    """The one that `--layout` names, or else the one that explains the files."""
    asked, named_masks = layout.layout, bool(layout.masks)
    masks = Reading()
    with held_back() as of_masks:
        if layout.masks != ("none",) and (named_masks or asked != "class-folders"):
            masks = mask_files.read(catalogue, named_masks)
    messages: dict[ReaderName, list[Messages]] = {}
    readings: dict[ReaderName, Reading] = {}
    for name in [asked] if asked else READERS:
        own = copy.copy(masks)
        with held_back() as of_reader:
            reading = READERS[name](catalogue, own)
        if reading is None:
            continue
        messages[name] = [of_masks, of_reader] if reading is own else [of_reader]
        if named_masks and reading is not own:  # `--masks` overrules what annotations would give.
            reading.masks, reading.mask_files, reading.refusal = masks.masks, masks.mask_files, masks.refusal
            reading.lone_masks, reading.left_out = masks.lone_masks, masks.left_out
        readings[name] = reading
    if not readings:
        raise InputError(f"the files are not laid out as --layout {asked} reads them; leave it out to find the reader")
    name = _best(readings)
    chosen = readings[name]
    if not chosen.refusal:
        for held in messages[name]:
            held.pass_on()
    if others := masks.explained - chosen.explained:
        reason = f"as masks that the reader {name} does not use"
        chosen.left_out = chosen.left_out | {reason: {file for file in others if isinstance(file, int)}}
    return name, chosen
