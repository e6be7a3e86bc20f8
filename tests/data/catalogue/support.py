"""Writing small data sets, and opening them."""

import os
import zlib

import numpy as np
from PIL import Image

from tests.pictures import picture, save
from tests.support import FIXTURES
from tutee.config.settings import Reading
from tutee.config.tables import from_options, from_settings, merge
from tutee.data.catalogue.split import open_split
from tutee.system.messages import recorded

CASES = FIXTURES / "failing"


def opened(data, settings=None, **options):
    """The split of `data`, with the command line's options and `--set`'s settings."""
    layers = merge(from_options({"data": data, **options}), from_settings(settings or {}))
    return open_split(Reading.of(layers["data"]), workers=0)


def notices_of(data, **options):
    """What the user is told while `data` is opened, as one text."""
    with recorded() as messages:
        opened(data, **options)
    return " ".join(messages.texts)


def write_tree(root, spec):
    """Three files for each path that has a # for their number. Those that start with M: hold masks."""
    for entry in spec.split():
        for number in range(3 if "#" in entry else 1):
            name = entry.removeprefix("M:").replace("#", str(number))
            pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (16, 16, 3), np.uint8)
            if entry.startswith("M:"):
                pixels = (pixels[..., 0] > 127) * np.uint8(255)
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / name)
    return root


def write_pictures(root, names):
    random = np.random.default_rng(0)
    for name in names.split() if isinstance(names, str) else names:
        for number in range(3 if "#" in name else 1):
            save(root / name.replace("#", str(number)), picture(random, 16, grain=30))
    return root


def write_table(root, text, name="labels.csv"):
    (root / name).write_text(text, encoding="utf-8")
    return root / name


def folders(source, root):
    paths = (source.path(number) for number in range(len(source or ())))
    return " ".join(sorted({os.path.relpath(os.path.dirname(path), root) for path in paths}))


def labels(source):
    return {os.path.basename(source.path(number)): source.index.label(number) for number in range(len(source))}


def stated(split, column="label"):
    return {os.path.basename(entry.path): getattr(entry, column) for entry in split.entries()}


def case(name):
    return opened(CASES / name / "data", labels=CASES / name / "labels.csv")
