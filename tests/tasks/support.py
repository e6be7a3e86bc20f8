"""Small sets with known answers for the tasks, and the use of an export by its card alone."""

import json
import re

import numpy as np
import onnxruntime

import tutee
from tests.pictures import picture, save

QUIET = {"quiet": True, "workers": 0}
COLOURS = {"red": (230, 30, 30), "blue": (30, 30, 230)}


def scene(random, size=(48, 64), most=3):
    """Return a dim picture with squares of two colours, and their [class, left, top, right, bottom]."""
    pixels = random.normal(90, 12, (*size, 3))
    boxes = []
    cells = [(top, left) for top in range(0, size[0] - 23, 24) for left in range(0, size[1] - 20, 21)]
    for place in random.permutation(len(cells))[: random.integers(0, most + 1)]:
        top, left = (int(start + random.integers(0, 5)) for start in cells[place])
        name = str(random.choice(list(COLOURS)))
        height, width = random.integers(12, 17, 2).tolist()
        pixels[top : top + height, left : left + width] = COLOURS[name]
        boxes.append([name, left, top, left + width, top + height])
    return pixels, boxes


def write_scenes(folder, count, seed=0, **options):
    """Return the boxes of each picture, by its name."""
    random = np.random.default_rng(seed)
    truth = {}
    for number in range(count):
        pixels, truth[f"{seed}_{number}.png"] = scene(random, **options)
        save(folder / f"{seed}_{number}.png", pixels)
    return truth


def write_coco(folder, truth, size=(48, 64)):
    ids = {"red": 7, "blue": 3}
    images = [{"id": 10 + n, "file_name": name, "height": size[0], "width": size[1]} for n, name in enumerate(truth)]
    annotations = [
        {"image_id": image["id"], "category_id": ids[name], "bbox": [left, top, right - left, bottom - top]}
        for image in images
        for name, left, top, right, bottom in truth[image["file_name"]]
    ]
    for number, annotation in enumerate(annotations, 1):
        annotation |= {"id": number, "iscrowd": 0, "area": annotation["bbox"][2] * annotation["bbox"][3]}
    categories = [{"id": 0, "name": "things"}, *({"id": own, "name": name} for name, own in ids.items())]
    file = folder / "_annotations.coco.json"
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return file


def write_parts(folder, count, seed, defective=False, side=32, masks=None):
    """Pictures of smooth colours. A defect is a chequered spot."""
    random = np.random.default_rng(seed)
    for number in range(count):
        pixels = picture(random, side)
        if defective:
            mask = np.zeros((side, side))
            top, left = random.integers(0, side - 8, 2)
            mask[top : top + 8, left : left + 8] = 255
            pixels[mask > 0] = (255 * (np.indices((8, 8)) // 2).sum(0) % 510 // 255 * 255).reshape(-1, 1)
            if masks:
                save(masks / f"{seed}_{number}_mask.png", mask)
        save(folder / f"{seed}_{number}.png", pixels)
    return folder


def predict_by_card(run, folder, monkeypatch):
    """Export a run, and return the `predict` that the card in the ONNX file defines."""
    tutee.export(run, folder / "model.onnx")
    card = onnxruntime.InferenceSession(folder / "model.onnx").get_modelmeta().description
    monkeypatch.chdir(folder)
    names = {}
    exec(re.search(r"```python\n(.*)```", card, re.DOTALL)[1], names)
    return names["predict"]
