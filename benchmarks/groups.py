"""Time to find twins and to match a table of labels, as a set grows; and the groups of the magnetic tiles.

python benchmarks/groups.py scale SCRATCH PHOTOS [--images 12500 25000 50000 100000]
python benchmarks/groups.py tiles TILES

The scale's images are 64-pixel JPEG files, each a blend of two random crops of the photographs. Every hundredth has a
copy in another folder, which is shifted, darker and compressed again. All share one name, as a video's frames do.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_split

SIDE, COPIED = 64, 100


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def fill(root, photos, numbers):
    def crop(random):
        photo, side = photos[random.integers(len(photos))], random.integers(48, 128)
        top, left = random.integers(0, 256 - side, 2)
        return np.rot90(cv2.resize(photo[top : top + side, left : left + side], (SIDE + 4,) * 2), random.integers(4))

    for number in numbers:
        is_copy = number % COPIED == 1
        random = np.random.default_rng(number - is_copy)
        pixels = (crop(random) * 0.5 + crop(random) * 0.5 + random.normal(0, 6, (SIDE + 4, SIDE + 4, 1))).clip(0, 255)
        pixels = 0.8 * pixels[3:, 2:] if is_copy else pixels
        (folder := root / f"study{number}").mkdir(parents=True)
        cv2.imwrite(str(folder / "0001.jpg"), pixels[:SIDE, :SIDE].astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 80])


def measure(root, table, count):
    table.write_text("path,label\n" + "".join(f"study{n}/0001.jpg,{'abc'[n % 3]}\n" for n in range(count)))
    given = {"train": [str(root)], "labels": [str(table)]}
    split, matching = timed(lambda: open_split(Reading.of(given)))
    groups, grouping = timed(split.train.groups)
    _, cached = timed(open_split(Reading.of(given)).train.groups)
    group_of = dict(zip((int(name[5:].partition("/")[0]) for name in split.train.index.names()), groups, strict=True))
    found = np.mean([group_of[n] == group_of[n + 1] for n in range(0, count - 1, COPIED)])
    print(
        f"{count:>8,} images: listing and matching {matching:.1f} s, grouping {grouping:.1f} s, cached {cached:.1f} s;"
        f" {found:.0%} of the copies found, {len(set(groups)):,} groups"
    )


def scale(given):
    photos = [np.array(Image.open(file).convert("RGB").resize((256, 256))) for file in sorted(given.photos.iterdir())]
    with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
        os.environ["TUTEE_CACHE"] = f"{scratch}/cache"
        for before, count in zip([0, *given.images], given.images, strict=False):
            fill(Path(scratch, "images"), photos, range(before, count))
            measure(Path(scratch, "images"), Path(scratch, "labels.csv"), count)


def true_tiles(root):
    """From the names alone. exp3_num_3223 is a tile's third exposure, and the numbers rise as the camera ran."""
    shots = []
    for file in root.glob("*/Imgs/*.jpg"):
        exposure, number = map(int, re.findall(r"\d+", file.stem))
        shots.append((file.parts[-3], number, exposure, np.array(Image.open(file).size), str(file)))
    shots.sort(key=lambda shot: shot[:3])
    tile_of, before = {}, None
    for shot in shots:
        kind, number, exposure, size, path = shot
        follows = before and kind == before[0] and number - before[1] <= 150 * (exposure - before[2])
        same = follows and (abs(size - before[3]) <= 0.12 * size).all()
        tile_of[path], before = tile_of[before[4]] if same else path, shot
    return tile_of


def tiles(given):
    tile_of, split = true_tiles(given.tiles), open_split(Reading.of({"train": [str(given.tiles)], "val_share": 0.2}))
    trained = {tile_of[split.train.path(number)] for number in range(len(split.train))}
    held = [split.val.path(number) for number in range(len(split.val))]
    defective = [path for path in held if "MT_Free" not in path]
    print(f"{len(set(tile_of.values()))} tiles by name; {len(held)} of {len(tile_of)} images are held out.")
    for name, paths in (("held-out", held), ("defective held-out", defective)):
        leaked = sum(tile_of[path] in trained for path in paths)
        print(f"{leaked} of {len(paths)} {name} images have an exposure in training.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    growing, real = commands.add_parser("scale"), commands.add_parser("tiles")
    growing.add_argument("scratch", type=Path)
    growing.add_argument("photos", type=Path)
    growing.add_argument("--images", type=int, nargs="+", default=[12_500, 25_000, 50_000, 100_000])
    growing.set_defaults(run=scale)
    real.add_argument("tiles", type=Path)
    real.set_defaults(run=tiles)
    given = parser.parse_args()
    given.run(given)


if __name__ == "__main__":
    main()
