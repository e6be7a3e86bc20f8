"""Detection."""

import contextlib
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import tutee
from tests.pictures import read_rows
from tests.support import open_source, teacher_folder
from tests.tasks.support import COLOURS, QUIET, predict_by_card, write_coco, write_scenes
from tutee.config.settings import Views
from tutee.data.augment.draws import ViewGroup
from tutee.data.augment.views import TRUTH, ViewMaker
from tutee.data.boxes.boxes import Boxes
from tutee.data.boxes.reading import BoxReader
from tutee.data.images.pixels import PixelFormat
from tutee.data.windows import PaddedWindows
from tutee.evaluation.box_matching import Found, class_curves, matched
from tutee.evaluation.scores import Statistics
from tutee.features.backbone import Backbone
from tutee.model_io.locate import open_pretrained
from tutee.tasks.boxes.detecting import joined
from tutee.tasks.boxes.objective import BoxTargets
from tutee.tasks.boxes.scale import choose_windows
from tutee.tasks.boxes.truth import Annotated, window_targets


@pytest.fixture(scope="module", autouse=True)
def _short():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tutee.tasks.boxes.fitting.MAX_STEPS", 120)
        patch.setattr("tutee.tasks.boxes.fitting._QUICK_STEPS", 10)
        patch.setattr("tutee.tasks.boxes.fitting._VIEWS", 60)
        yield


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("boxes")
    for part, count, seed in (("train", 30, 0), ("valid", 14, 1)):
        write_coco(root / "data" / part, write_scenes(root / "data" / part, count, seed))
    return root, tutee.fit(teacher_folder("vit"), root / "data", root / "run", image_size=(48, 64), **QUIET)


def by_pycocotools(truth, results):
    """Return the (overlaps, recalls, classes) precisions, with the classes in the order of their IDs."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth.dataset.setdefault("info", {})
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][..., 0, -1]


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_is_that_of_pycocotools(seed):
    random = np.random.default_rng(seed)
    annotations, results, rows = [], [], []
    for image in range(12):
        count = random.integers(0, 9)
        true = np.hstack([random.uniform(0, 40, (count, 2)), random.uniform(8, 30, (count, 2))])
        classes, crowds = random.integers(0, 3, count), random.random(count) < 0.15
        source = random.integers(0, max(count, 1), 350 if image == 0 else 14)
        said = np.abs(np.vstack([true, [[5, 5, 9, 9]]])[source] + random.normal(0, 2, (len(source), 4)))
        said_classes = np.where(random.random(len(source)) < 0.8, np.append(classes, 0)[source], 1)
        confidences = np.sort(random.random(len(source)))[::-1]
        for box, own, crowd in zip(true.tolist(), classes.tolist(), crowds.tolist(), strict=True):
            annotation = {"image_id": image, "category_id": own, "bbox": box, "iscrowd": crowd, "area": 100}
            annotations.append(annotation | {"id": len(annotations) + 1})
        for box, own, score in zip(said.tolist(), said_classes.tolist(), confidences.tolist(), strict=True):
            results.append({"image_id": image, "category_id": own, "bbox": box, "score": score})
        said[:, 2:] += said[:, :2]
        true[:, 2:] += true[:, :2]
        rows.append(matched(Found(said_classes, said, confidences), classes, true, crowds))

    truth = COCO()
    ids = {"images": [{"id": n} for n in range(12)], "categories": [{"id": n} for n in range(3)]}
    truth.dataset = ids | {"annotations": annotations}
    expected = by_pycocotools(truth, results)
    for own, curve in class_curves(Statistics.of_rows(range(12), rows).values).items():
        assert curve.average_precision(np.ones(12)) == pytest.approx(expected[..., own].mean())
        assert curve.average_precision(np.ones(12), overlaps=1) == pytest.approx(expected[0, :, own].mean())


def test_fit_learns_the_boxes_and_its_coco_results_score_the_same_in_pycocotools(fitted, tmp_path):
    root, result = fitted
    scores = result["scores"]
    assert (result["task"], result["classes"], result["train_images"]) == ("detection", ["blue", "red"], 30)
    assert scores["score"] > 0.8
    tutee.predict(root / "run", root / "data/valid", tmp_path / "results.json", **QUIET)
    expected = by_pycocotools(COCO(root / "data/valid/_annotations.coco.json"), str(tmp_path / "results.json"))
    assert scores["ap"] == pytest.approx(expected[..., 1:].mean())
    assert [own["ap50"] for own in scores["per_class"].values()] == pytest.approx(expected[0, :, 1:].mean(0))
    with pytest.raises(tutee.InputError, match="one part at a time"):
        tutee.predict(root / "run", root / "data", tmp_path / "all.json", **QUIET)


def test_a_table_has_a_row_for_each_box_and_is_valid_as_labels(fitted, tmp_path):
    run = fitted[0] / "run"
    truth = write_scenes(tmp_path / "new", 10, 2)
    tutee.predict(run, tmp_path / "new", table := tmp_path / "p.csv", **QUIET)
    rows = read_rows(table)
    assert list(rows[0]) == ["path", "prediction", "confidence", "left", "top", "right", "bottom"]
    for name in truth:
        own = [row for row in rows if row["path"].endswith(f"/{name}")]
        loaded = tutee.load(run).predict(tmp_path / "new" / name)
        assert [row["prediction"] for row in own] == ([box["prediction"] for box in loaded] or [""])
    assert tutee.evaluate(run, val=tmp_path / "new", labels=table, **QUIET)["scores"]["ap"] == 1


def test_a_class_that_the_model_lacks_counts_as_missed(fitted, tmp_path):
    truth = write_scenes(tmp_path, 8, 3)
    file = write_coco(tmp_path, truth)
    file.write_text(file.read_text().replace('"blue"', '"green"'))
    scores = tutee.evaluate(fitted[0] / "run", val=tmp_path, **QUIET)["scores"]
    assert scores["per_class"]["green"]["ap50"] == 0
    assert scores["score"] == pytest.approx(scores["per_class"]["red"]["ap50"] / 2)


def test_small_objects_in_a_large_image_get_windows_and_are_each_found_once():
    corners = np.array([[left, top, left + 24, top + 20] for left in range(5, 2900, 97) for top in range(3, 1900, 211)])
    boxes = Boxes.of(["a"] * len(corners), corners)
    backbone = Backbone(open_pretrained(teacher_folder("vit")))
    windows = choose_windows(backbone, [Annotated(0, (2000, 3000), boxes)], size_was_asked=False)
    assert 20 <= 22 * windows.size[0] / windows.span[0] <= 24

    def perfect(box):
        targets = torch.from_numpy(window_targets(boxes, ["a"], box.seen))
        targets[:, 4] = 5
        return torch.cat([targets, torch.tensor([[0, 0, 1, 1, -9]])])[None, None]

    parts = windows.boxes((2000, 3000))
    found = joined(map(perfect, parts), parts, (2000, 3000))
    np.testing.assert_allclose(sorted(found.corners.round().tolist()), corners, atol=0.01)


def test_a_whole_image_keeps_its_shape():
    (box,) = PaddedWindows(size=(48, 64)).boxes((200, 100))
    assert (box.shape, box.own) == ((200, 267), (slice(0, 200), slice(0, 100)))


def test_a_views_boxes_follow_its_pixels(fitted):
    source = open_source([str(fitted[0] / "data/train")])
    views = Views(size=(40, 56), area=(0.5, 1), vertical_flip=0.5, quarter_turns=True, jitter=0, grey=0, blur=0)
    targets = BoxTargets(BoxReader(source), list(COLOURS), 3)
    maker = ViewMaker(source, [ViewGroup("image", ("first",))], views, PixelFormat(), 0, "host", supervision=targets)
    found = maker.make(np.arange(30), 0).views(slice(None), torch.float32)
    shown = [(image, box) for image, own in zip(found["image"], found[TRUTH], strict=True) for box in own]
    shown = [(image, box) for image, box in shown if box[4] >= 0 and box[2] > box[0]]
    assert len(shown) > 15
    for image, box in shown:
        left, top, right, bottom = (box[:4] * torch.tensor([56, 40, 56, 40])).round().int().tolist()
        colour = 255 * image[:, top + 1 : bottom - 1, left + 1 : right - 1].mean((1, 2))
        assert colour.tolist() == pytest.approx(list(COLOURS.values())[int(box[4])], abs=15)


def test_fine_tuning_goes_on_from_the_frozen_backbones_head(fitted, tmp_path):
    options = {"image_size": (48, 64), "finetune": True, "steps": 2, "lr": 1e-9}
    scores = tutee.fit(teacher_folder("vit"), fitted[0] / "data", tmp_path, **options, **QUIET)["scores"]
    assert scores["ap"] == pytest.approx(fitted[1]["scores"]["ap"], abs=0.01)


def test_the_boxes_choose_among_a_runs_weights(fitted, tmp_path):
    settings = {"views.size": 16, "backbone.size": 32, "monitor.guard_images": 0, "monitor.report": False}
    options = {"init": teacher_folder("vit"), "steps": 2, "batch_size": 8, "settings": settings}
    summary = tutee.adapt(fitted[0] / "data", tmp_path, **options, **QUIET)
    assert (summary["selection"]["detection"], summary["detection"]["val_images"]) == (30, 14)


@pytest.mark.heavy
def test_the_card_repeats_predict(fitted, tmp_path, monkeypatch):
    run = fitted[0] / "run"
    predict = predict_by_card(run, tmp_path, monkeypatch)
    for name in write_scenes(tmp_path, 4, 5, size=(72, 64)):
        expected = tutee.load(run).predict(tmp_path / name)
        assert predict(np.array(Image.open(tmp_path / name))) == [pytest.approx(box, abs=0.02) for box in expected]


def test_turned_pictures_are_fine_tuned_and_their_results_lie_as_their_coco_file_does(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for part, count, seed in (("train", 20, 0), ("valid", 10, 1)):
        truth_file = write_coco(tmp_path / "data" / part, write_scenes(tmp_path / "data" / part, count, seed))
        for file in truth_file.parent.glob("*.png"):
            Image.open(file).save(file, exif=exif)
    tuning = {"finetune": True, "steps": 2, "image_size": (64, 48)}
    tutee.fit(teacher_folder("vit"), tmp_path / "data", tmp_path / "run", **tuning, **QUIET)
    scores = tutee.predict(tmp_path / "run", truth_file.parent, tmp_path / "r.json", **QUIET)["scores"]
    precisions = by_pycocotools(COCO(truth_file), json.loads((tmp_path / "r.json").read_text()))[0]
    assert scores["score"] == pytest.approx(precisions[precisions >= 0].mean(), abs=1e-3)
    assert scores["score"] > 0.2
