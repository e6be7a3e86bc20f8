"""Seeded pictures whose true groups and labels are known."""

import csv

import numpy as np
from PIL import Image


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels).clip(0, 255).astype(np.uint8)).save(path)
    return path


def picture(random, side=32, tint=(0, 0, 0), grain=6):
    """Smooth random colours under some grain."""
    coarse = Image.fromarray(random.integers(40, 160, (4, 4, 3), np.uint8)).resize((side, side), Image.BICUBIC)
    return np.array(coarse) + random.normal(0, grain, (side, side, 3)) + tint


def write_classes(root, names=("red", "blue"), each=10, seed=0, tint=90):
    random = np.random.default_rng(seed)
    for place, name in enumerate(names):
        for number in range(each):
            save(root / name / f"{place}_{number}.png", picture(random, tint=np.roll((tint, 0, 0), place)))
    return root


def write_clips(root, clips=30, frames=8, grain=6):
    """Nearly equal frames. The labels are arbitrary, so the true accuracy on a new clip is 50%."""
    random = np.random.default_rng(0)
    for clip in range(clips):
        base = picture(random, 64, grain=grain)
        for frame in range(frames):
            moved = np.roll(base, frame // 3, 1) + random.normal(0, 2, base.shape)
            save(root / "ab"[clip % 2] / f"clip{clip}_{frame}.png", moved)
    return root


def read_rows(file):
    with open(file, encoding="utf-8-sig", newline="") as text:
        return list(csv.DictReader(text))


def write_rows(file, rows):
    """As a spreadsheet saves them."""
    with open(file, "w", encoding="utf-8", newline="") as text:
        writer = csv.DictWriter(text, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return file
