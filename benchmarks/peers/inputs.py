"""The images that the cases read."""

import importlib.util
import io
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.peers.cases import RELEASED

_LARGE_PHOTOS, _MADE, _DISTINCT, _SMALL = 10, 16384, 256, 200
_ROOT = Path(__file__).parents[2]
_PHOTOS = _ROOT / "src/tutee/commands/demo/photos"


def find(data, scratch, wanted, embedded_images):
    """Folders by name. `data` may hold photos/, and the other sets or archives of them."""
    found = {}
    if "released" in wanted:
        packed = subprocess.run(["git", "-C", _ROOT, "archive", RELEASED, "src"], capture_output=True)
        if not packed.returncode:
            with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
                archive.extractall(scratch, filter="data")
            found["released"] = scratch / "src"
    if importlib.util.find_spec("anomalib"):
        found["anomalib"] = scratch
    if "made" in wanted:
        found["made"] = _made(scratch / "made")
    if data and "photos" in wanted and (data / "photos").is_dir():
        found |= {"photos": data / "photos", "large": _enlarged(data / "photos", scratch / "large")}
    for name in {"cifar10", "eurosat", "flowers", "bottles", "tiles"} & wanted if data else ():
        if (data / name).is_dir():
            found[name] = data / name
        elif packed := sorted(data.glob(f"{name}*.tar*")):
            with tarfile.open(packed[0]) as archive:
                archive.extractall(scratch, filter="data")
            found[name] = scratch / name
    if "cifar10" in found:
        found["small"] = _some(found["cifar10"] / "train", _SMALL, scratch / "small")
    if "eurosat" in found:
        found["embedded"] = _some(found["eurosat"] / "train", embedded_images, scratch / "embedded")
    return {name: str(folder.resolve()) for name, folder in found.items()}


def _some(classes, count, folder):
    """So many images, evenly from the class folders."""
    paths = sorted(classes.glob("*/*"))
    for path in paths[:: max(1, len(paths) // count)][:count]:
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path.parent.name)
    return folder


def _made(folder):
    """Parts of the demo's photographs at ImageNet's usual size, with grain that makes the files about as large."""
    (folder / "all").mkdir(parents=True)
    random = np.random.default_rng(0)
    photos = [Image.open(path).convert("RGB") for path in sorted(_PHOTOS.glob("*.[jp][pn]g"))]
    for number in range(_MADE):
        if number >= _DISTINCT:
            os.link(folder / f"all/{number % _DISTINCT}.jpg", folder / f"all/{number}.jpg")
            continue
        photo = photos[number % len(photos)]
        left, top = random.integers(0, np.array(photo.size) // 4).tolist()
        pixels = np.array(photo.resize((500, 375), box=(left, top, *photo.size))) + random.integers(
            -9, 10, (375, 500, 1)
        )
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"all/{number}.jpg", quality=95)
    return folder


def _enlarged(photos, folder):
    """4000 x 3000 pixels, with grain that makes the files as large as a camera's."""
    folder.mkdir()
    grain = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1), np.int16)
    for number, path in enumerate(sorted(photos.glob("*.[jJ][pP]*[gG]"))[:_LARGE_PHOTOS]):
        pixels = np.array(Image.open(path).convert("RGB").resize((4000, 3000))) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=92)
    return folder
