"""Anomalies."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy import ndimage
from sklearn.metrics import roc_auc_score

import tutee
from tests.pictures import read_rows
from tests.support import teacher_folder
from tests.tasks.support import QUIET, predict_by_card, write_parts
from tutee.evaluation.defect_maps import PixelCounts
from tutee.tasks.anomalies.bank import DepthBank, covering_rows
from tutee.tasks.anomalies.truth import sounds_good

SMALL = {"image_size": 32, **QUIET}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    write_parts(root / "data/train/good", 40, 0)
    write_parts(root / "data/test/good", 12, 1)
    write_parts(root / "data/test/spot", 12, 2, defective=True, masks=root / "data/ground_truth/spot")
    return root, tutee.fit(teacher_folder("vit"), root / "data", root / "run", **SMALL)


def test_mvtecs_layout_needs_no_option_and_its_scores_are_scikit_learns(fitted, tmp_path):
    root, result = fitted
    scores = result["scores"]
    assert result["task"] == "anomaly" and scores["score"] > 0.9
    tutee.predict(root / "run", root / "data", tmp_path / "p.csv", maps=tmp_path / "maps", **QUIET)
    rows = [row for row in read_rows(tmp_path / "p.csv") if "/test/" in row["path"]]
    is_defective = ["/spot/" in row["path"] for row in rows]
    assert scores["score"] == pytest.approx(roc_auc_score(is_defective, [float(row["score"]) for row in rows]))
    flagged = sum(row["prediction"] == "anomalous" for row in rows)
    assert flagged == scores["good"]["flagged"] + scores["defective"]["flagged"]

    maps, masks = [], []
    for file in sorted((tmp_path / "maps/test").glob("*/*.png")):
        maps.append(np.array(Image.open(file)))
        mask = root / f"data/ground_truth/spot/{file.stem}_mask.png"
        masks.append(np.array(Image.open(mask)) > 0 if mask.exists() else np.zeros((32, 32), bool))
    assert scores["pixel_auroc"] == pytest.approx(roc_auc_score(np.ravel(masks), np.ravel(maps)), abs=0.005)


def test_the_overlap_by_region_follows_its_definition():
    random = np.random.default_rng(0)
    masks = ndimage.uniform_filter(random.random((4, 30, 30)), (1, 7, 7)) > 0.55
    scores = np.exp(random.normal(size=masks.shape) + masks)
    counts = PixelCounts()
    regions = []
    for own, mask in zip(scores, masks, strict=True):
        counts.add(own, mask)
        numbered, count = ndimage.label(mask, np.ones((3, 3)))
        regions += [own[numbered == region + 1] for region in range(count)]
    thresholds = np.quantile(scores[~masks], 1 - np.linspace(0, 0.3, 600))
    expected = np.mean([[(region > threshold).mean() for region in regions] for threshold in thresholds])
    assert counts.region_overlap() == pytest.approx(expected, abs=0.003)


def test_the_threshold_keeps_its_promise_on_new_good_images(fitted, tmp_path):
    result = tutee.predict(fitted[0] / "run", write_parts(tmp_path / "good", 200, 3), tmp_path / "p.csv", **QUIET)
    assert sum(row["prediction"] == "anomalous" for row in read_rows(tmp_path / "p.csv")) <= 24
    assert result["scores"] is None
    tutee.predict(fitted[0] / "run", tmp_path / "good", tmp_path / "p.csv", threshold=1e-3, **QUIET)
    assert {row["prediction"] for row in read_rows(tmp_path / "p.csv")} == {"anomalous"}


@pytest.mark.parametrize(("count", "promise"), [(1, "no rate of"), (4, "at most 20.0%")])
def test_few_images_say_what_they_can_promise(tmp_path, count, promise):
    result = tutee.fit(
        teacher_folder("vit"), write_parts(tmp_path / "a", count, 0), tmp_path / "run", task="anomaly", **SMALL
    )
    assert promise in result["description"]
    assert 0 < tutee.load(tmp_path / "run").predict(tmp_path / "a/0_0.png")["score"] < 1


def test_bad_parts_among_the_good_are_pointed_out_and_do_not_blind_it(fitted, tmp_path):
    write_parts(write_parts(tmp_path / "a", 40, 0), 3, 9, defective=True)
    result = tutee.fit(teacher_folder("vit"), tmp_path / "a", tmp_path / "run", task="anomaly", **SMALL)
    assert all(f"9_{number}.png" in " ".join(result["notices"]) for number in range(3))
    found = tutee.evaluate(tmp_path / "run", val=fitted[0] / "data", **QUIET)
    assert found["scores"]["defective"]["flagged"] >= fitted[1]["scores"]["defective"]["flagged"] - 1


def test_its_training_images_are_never_scored_though_they_had_no_labels(fitted, tmp_path):
    tutee.fit(teacher_folder("vit"), write_parts(tmp_path / "a", 8, 1), tmp_path / "run", task="anomaly", **SMALL)
    assert tutee.evaluate(tmp_path / "run", val=fitted[0] / "data", **QUIET)["with_twins"]["twinned"] == 8


def test_a_large_image_is_covered_at_its_own_scale(fitted, tmp_path):
    write_parts(tmp_path / "a", 1, 4, defective=True, side=100, masks=tmp_path)
    found = tutee.load(fitted[0] / "run").predict(tmp_path / "a/4_0.png")
    near = ndimage.binary_dilation(np.array(Image.open(tmp_path / "4_0_mask.png")), iterations=6)
    assert found["map"].shape == (100, 100) and near.flat[found["map"].argmax()]


def test_it_never_guesses_which_label_is_good(tmp_path):
    write_parts(tmp_path / "data/A", 6, 0)
    write_parts(tmp_path / "data/B", 4, 1, defective=True)
    with pytest.raises(tutee.InputError, match=r"data\.good"):
        tutee.fit(teacher_folder("vit"), tmp_path / "data", tmp_path / "run", task="anomaly", **SMALL)
    result = tutee.fit(teacher_folder("vit"), tmp_path / "data", tmp_path / "run", settings={"data.good": "A"}, **SMALL)
    assert (result["task"], result["train_images"]) == ("anomaly", 6)
    assert all(map(sounds_good, ("good", "MT_Free", "OK", "no_defect", "defect-free")))
    assert not any(map(sounds_good, ("not_ok", "NOK", "no good", "abnormal", "defect", "no_cap")))


def test_deep_images_with_many_bands_and_a_convolutional_model(tmp_path):
    random = np.random.default_rng(0)
    for number in range(6):
        tifffile.imwrite(
            tmp_path / f"{number}.tif", random.integers(0, 4000, (40, 56, 5), np.uint16), planarconfig="contig"
        )
    settings = {"data.range": [0, 4000], "data.bands": [0, 2, 4]}
    tutee.fit(teacher_folder("resnet"), tmp_path, tmp_path / "run", task="anomaly", settings=settings, **QUIET)
    assert tutee.load(tmp_path / "run").predict(tmp_path / "0.tif")["map"].shape == (40, 56)


def test_a_bank_gives_the_distance_to_the_nearest_entry_and_keeps_what_is_rare():
    points = torch.randn(3000, 6, generator=torch.Generator().manual_seed(0))
    points[-1] += 20
    chosen = covering_rows(points, 300)
    assert len(chosen.unique()) == 300 and 2999 in chosen
    bank = DepthBank(torch.zeros(6), torch.eye(6)[:, :4], points[chosen, :4], torch.tensor(2.0))
    expected = torch.cdist(points, points[chosen] * torch.tensor([1, 1, 1, 1, 0, 0])).amin(1).square() / 2
    torch.testing.assert_close(bank(points), expected, atol=1e-3, rtol=1e-3)


def test_made_up_defects_choose_among_a_runs_weights(fitted, tmp_path):
    settings = {"views.size": 16, "backbone.size": 32, "monitor.guard_images": 0, "monitor.report": False}
    options = {"init": teacher_folder("vit"), "steps": 2, "batch_size": 8, "settings": settings}
    summary = tutee.adapt(fitted[0] / "data", tmp_path, **options, **QUIET)
    assert (summary["selection"]["anomaly"], summary["anomaly"]["val_images"]) == (40, 24)


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_the_card_repeats_predict_at_any_size(fitted, tmp_path, monkeypatch, family):
    tutee.fit(teacher_folder(family), fitted[0] / "data", run := tmp_path / "run", image_size=128, **QUIET)
    predict = predict_by_card(run, tmp_path, monkeypatch)
    pixels = np.array(Image.open(write_parts(tmp_path / "a", 1, 4, defective=True, side=70) / "4_0.png"))
    for image in (pixels, pixels[:32, :32], pixels[:18, :27]):
        found, expected = predict(image), tutee.load(run).predict(image)
        assert found["score"] == pytest.approx(expected["score"], rel=0.01)
        assert np.corrcoef(found["map"].ravel(), expected["map"].ravel())[0, 1] > 0.99
