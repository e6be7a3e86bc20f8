"""How many planted wrong labels and duplicates `tutee check` puts among its first 2N suspects.

python benchmarks/suspects.py SCRATCH eurosat/train [--seed 0] [--model facebook/dinov2-small]

2% of the images move to another class. 1% are copied, shifted by up to four pixels, as JPEG of quality 70 to 90.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import numpy as np
from PIL import Image

import tutee


def plant(data, random):
    files, classes = sorted(data.glob("*/*")), sorted(data.iterdir())
    chosen = random.permutation(len(files))
    moved, copied = chosen[: len(files) // 50], chosen[len(files) // 50 :][: len(files) // 100]
    wrong, pairs = set(), set()
    for file in (files[number] for number in moved):
        other = random.choice([folder for folder in classes if folder != file.parent])
        wrong.add(str(file.rename(other / f"moved-{file.parent.name}-{file.name}")))
    for file in (files[number] for number in copied):
        pixels, (down, across) = np.array(Image.open(file)), random.choice([0, 1, 2, 3, 5, 6, 7, 8], 2)
        padded = np.pad(pixels, ((4, 4), (4, 4), (0, 0)), "edge")
        shifted = Image.fromarray(padded[down : down + pixels.shape[0], across : across + pixels.shape[1]])
        shifted.save(copy := file.with_name(f"copy-{file.stem}.jpg"), quality=int(random.integers(70, 91)))
        pairs.add(frozenset((str(file), str(copy))))
    return wrong, pairs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="facebook/dinov2-small")
    given = parser.parse_args()
    data = shutil.copytree(given.data, given.scratch / f"planted-{given.seed}")
    (wrong, pairs), began = plant(data, np.random.default_rng(given.seed)), time.time()
    found = tutee.check(data, model=given.model, report=given.scratch / f"report-{given.seed}.html")["suspects"]
    labels = {row["path"] for row in found["wrong_labels"][: 2 * len(wrong)]}
    copies = {frozenset((row["path"], row["copy_of"])) for row in found["duplicates"][: 2 * len(pairs)]}
    shares = {"wrong labels": len(wrong & labels) / len(wrong), "duplicates": len(pairs & copies) / len(pairs)}
    listed = {kind: len(rows) for kind, rows in found.items()}
    print(json.dumps({"seconds": round(time.time() - began), "found": shares, "listed": listed}))


if __name__ == "__main__":
    main()
