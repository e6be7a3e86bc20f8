"""Draw the guides' pictures from real fits on made-up images: python docs/draw_pictures.py"""

import csv
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageDraw

import tutee

DOCS = Path(__file__).parent
PHOTOS = DOCS.parent / "src/tutee/commands/demo/photos"
MODEL = "facebook/dinov2-small"
SIDE = 112
COLOURS = {"disc": "#e8590c", "square": "#1c7ed6"}
RANDOM = np.random.default_rng(0)


def surface(photo):
    whole = Image.open(PHOTOS / f"{photo}.png").convert("RGB")
    left, top = RANDOM.integers(0, np.array(whole.size) - SIDE).tolist()
    return whole.crop((left, top, left + SIDE, top + SIDE))


def scratched():
    image = surface("brick")
    mask = Image.new("L", image.size)
    start = RANDOM.integers(30, 70, 2)
    for canvas, colour in ((image, "#202020"), (mask, 255)):
        ImageDraw.Draw(canvas).line([*start, *(start + np.array([22, 14]))], colour, 3)
    return image, mask


def scene(most):
    """Return shapes on gravel, and their names and corners."""
    image = surface("gravel")
    boxes = []
    for cell in RANDOM.permutation(9)[: RANDOM.integers(1, most + 1)]:
        name = RANDOM.choice(list(COLOURS))
        start = 37 * np.array(divmod(cell, 3)) + RANDOM.integers(1, 10, 2)
        corners = [*start.tolist(), *(start + RANDOM.integers(18, 27)).tolist()]
        draw = ImageDraw.Draw(image)
        (draw.ellipse if name == "disc" else draw.rectangle)(corners, COLOURS[name])
        boxes.append((name, corners))
    return image, boxes


def fitted(folder, task, images, header=(), rows_of=None):
    (folder / task).mkdir()
    rows = [["path", *header]]
    for number, (image, truth) in enumerate(images):
        image.save(folder / task / f"{number}.png")
        rows += [[f"{task}/{number}.png", *cells] for cells in (rows_of(truth) if rows_of else [[]])]
    with (folder / f"{task}.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    tutee.fit(MODEL, folder / f"{task}.csv", folder / f"{task}-run", task=task, image_size=SIDE, quiet=True)
    return tutee.load(folder / f"{task}-run")


def strip(pictures, titles):
    figure = Figure(figsize=(1.45 * len(pictures), 1.7), layout="constrained")
    for axes, picture, title in zip(figure.subplots(1, len(pictures)), pictures, titles, strict=True):
        axes.imshow(picture, cmap="inferno")
        axes.set_title(title, fontsize=9)
        axes.axis("off")
    return figure


def anomalies(folder):
    model = fitted(folder, "anomaly", [(surface("brick"), None) for _ in range(40)])
    pictures = []
    for image, mask in (scratched(), scratched()):
        pictures += [image, model.predict(image)["map"], mask]
    return strip(pictures, ["image", "heat map", "true defect"] * 2)


def boxes(folder):
    header = ["label", "left", "top", "right", "bottom"]
    scenes = [scene(5) for _ in range(30)]
    model = fitted(folder, "detection", scenes, header, lambda truth: [[name, *corners] for name, corners in truth])
    pictures = []
    drawn = []
    for image, truth in (scene(7), scene(7)):
        pictures += [image, image]
        drawn += [
            [corners for _, corners in truth],
            [[box[side] for side in header[1:]] for box in model.predict(image)],
        ]
    figure = strip(pictures, ["true", "found"] * 2)
    for axes, own in zip(figure.axes, drawn, strict=True):
        for left, top, right, bottom in own:
            axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color="yellow"))
    return figure


def tags(folder):
    scenes = [scene(3) for _ in range(60)]
    model = fitted(folder, "multi-label", scenes, ["label"], lambda truth: [[";".join({name for name, _ in truth})]])
    pictures = [scene(3)[0] for _ in range(6)]
    return strip(pictures, [model.predict(image)["prediction"] for image in pictures])


def numbers(folder):
    model = fitted(folder, "regression", [scene(9) for _ in range(100)], ["count"], lambda truth: [[len(truth)]])
    found = [(len(truth), model.predict(image)) for image, truth in (scene(9) for _ in range(40))]
    margin = found[0][1]["high"] - found[0][1]["prediction"]
    figure = Figure(figsize=(4, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.fill_between([1, 9], [1 - margin, 9 - margin], [1 + margin, 9 + margin], color="#dde3ea")
    axes.scatter([count for count, _ in found], [answer["prediction"] for _, answer in found], s=12)
    axes.set(xlabel="shapes in the image", ylabel="predicted")
    return figure


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for draw in (anomalies, boxes, tags, numbers):
            draw(Path(scratch)).savefig(DOCS / f"{draw.__name__}.webp", dpi=100)
