"""tutee's detector beside torchvision's Faster R-CNN, which trains for as long as tutee's whole command took.

python -m benchmarks.detectors SCRATCH DATA [--images 20]
"""

import argparse
import contextlib
import io
import time
from pathlib import Path

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import tutee
from examples.detection import detector
from tutee.config.limits import USUAL
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_split
from tutee.system.allocator import keeping_freed_memory
from tutee.tasks.boxes.truth import class_names, read_annotated

_SHORTER_SIDE = 336  # About what tutee's detector sees.
_BATCH = 2


def _image(source, annotated):
    return torch.from_numpy(source.read(annotated.number).pixels).permute(2, 0, 1) / 255


def _targets(annotated, classes):
    labels = [classes.index(name) + 1 for name in annotated.boxes.names]
    return {"boxes": torch.from_numpy(annotated.boxes.corners).float(), "labels": torch.tensor(labels).long()}


def _trained(scratch, source, annotated, classes, seconds):
    """Its backbone is an ImageNet ResNet-18, whose BatchNorm stays as it is."""
    tutee.export("timm/resnet18.a1_in1k", scratch / "resnet/backbone", overwrite=True)
    torch.manual_seed(0)
    model = detector(
        scratch / "resnet",
        len(classes),
        min_size=_SHORTER_SIDE,
        rpn_post_nms_top_n_train=500,
        box_batch_size_per_image=128,
    )
    model.backbone.body.eval()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    random = np.random.default_rng(0)
    began = time.perf_counter()
    steps = 0
    while (progress := (time.perf_counter() - began) / seconds) < 1:
        steps += 1
        optimizer.param_groups[0]["lr"] = 3e-4 * min(progress / 0.05, 1 - progress)
        batch = [annotated[row] for row in random.choice(len(annotated), _BATCH)]
        losses = model([_image(source, image) for image in batch], [_targets(image, classes) for image in batch])
        sum(losses.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), steps


def _coco_rows(number, found):
    for corners, label in zip(found["boxes"].tolist(), found["labels"].tolist(), strict=True):
        left, top, right, bottom = corners
        yield {"image_id": number, "category_id": label, "bbox": [left, top, right - left, bottom - top]}


@torch.no_grad()
def _ap50(model, source, classes):
    scored = [image for image in read_annotated(source, USUAL, {}) if not source.twinned()[image.number]]
    objects = []
    answers = []
    for image in scored:
        objects += _coco_rows(image.number, _targets(image, classes))
        (found,) = model([_image(source, image)])
        rows = zip(_coco_rows(image.number, found), found["scores"].tolist(), strict=True)
        answers += [row | {"score": score} for row, score in rows]
    if not answers:
        return 0.0

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image.number} for image in scored],
        "categories": [{"id": number + 1} for number in range(len(classes))],
        "annotations": [row | {"id": number, "iscrowd": 0, "area": 1} for number, row in enumerate(objects, 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(answers), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("data", help="with its own held-out part")
    parser.add_argument("--images", type=int, help="keep only so many training images, chosen at random")
    given = parser.parse_args()

    split = open_split(Reading.of({"train": [given.data]}))
    annotated = read_annotated(split.train, USUAL, {})
    classes = class_names(annotated + read_annotated(split.val, USUAL, {}))
    order = np.random.default_rng(0).permutation(len(annotated))
    left_out = [split.train.path(annotated[row].number) for row in order[given.images or len(order) :]]

    began = time.perf_counter()
    ours = tutee.fit(
        "facebook/dinov2-small", given.data, given.scratch / "run", exclude=left_out or None, overwrite=True
    )
    seconds = time.perf_counter() - began
    print(
        f"tutee: AP50 {ours['scores']['score']:.1%} from {ours['train_images']} images in {seconds:.0f} s", flush=True
    )

    split = open_split(Reading.of({"train": [given.data], "exclude": left_out}))
    with keeping_freed_memory(torch.device("cpu")):
        model, steps = _trained(given.scratch, split.train, read_annotated(split.train, USUAL, {}), classes, seconds)
        print(f"Faster R-CNN: AP50 {_ap50(model, split.val, classes):.1%} after {steps} steps")


if __name__ == "__main__":
    main()
