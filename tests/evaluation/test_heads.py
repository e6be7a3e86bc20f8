"""The fitted heads and their scores, against scikit-learn and against known truths."""

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score

from tests.support import CPU
from tutee.evaluation import neighbours, suspects
from tutee.evaluation.calibration import Reliability, best_sharpness
from tutee.evaluation.iou import MaskPredictions, compare_masks, confusion, overlaps
from tutee.evaluation.linear_head import fit_linear_head, folds
from tutee.evaluation.probes import affine


def blobs(counts, spread, seed):
    labels = torch.repeat_interleave(torch.tensor(counts))
    centres = torch.randn(len(counts), 32, generator=torch.Generator().manual_seed(0))
    return centres[labels] + spread * torch.randn(
        len(labels), 32, generator=torch.Generator().manual_seed(seed)
    ), labels


def test_confidences_are_calibrated_on_new_data():
    (x, y), (queries, truth) = blobs([200] * 4, 5, 1), blobs([1000] * 4, 5, 2)
    confidence, said = affine(queries, fit_linear_head(x, y, np.arange(800), 4, 0, CPU).weights).softmax(1).max(1)
    reliability = Reliability()
    reliability.add(confidence.numpy(), (said == truth).numpy())
    assert 0.5 < (said == truth).float().mean() < 0.8
    assert reliability.result().error < 0.04


def test_sharpness_undoes_overconfidence():
    logits = torch.randn(5000, 3, generator=(generator := torch.Generator().manual_seed(0)))
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    assert best_sharpness(4 * logits, labels)[0] == pytest.approx(0.25, rel=0.15)


@pytest.mark.parametrize("counts", [[5, 5, 5], [300, 5, 5], [8, 8, 1], [1, 1, 1]])
def test_few_and_uneven_labels(counts):
    (x, y), (queries, truth) = blobs(counts, 0.5, 1), blobs([50] * 3, 0.5, 2)
    head = fit_linear_head(x, y, np.arange(len(y)), 3, 0, CPU)
    assert (affine(queries, head.weights).argmax(1) == truth).float().mean() > 0.95
    assert len(head.judged) == sum(count for count in counts if count > 1)


def test_a_group_stays_in_one_fold():
    groups = np.arange(60) // 3
    assert (folds(torch.from_numpy(groups % 2), groups, 5, 0).view(-1, 3).diff() == 0).all()


def test_miou_is_scikit_learns_and_its_interval_counts_groups():
    random = np.random.default_rng(0)
    truth, said = random.integers(-1, 3, (40, 50)), random.integers(0, 3, (40, 50))
    said[:20] = truth[:20].clip(0)
    each = [overlaps(confusion(*pair, 4)).tolist() for pair in zip(truth, said, strict=True)]
    found = MaskPredictions(
        role="model", name="", size=(1, 1), gflop=0, parameters=0, images=list(range(40)), overlaps=each
    )
    alone, grouped = (
        compare_masks([found, found], groups, "abcd", 0).entries for groups in (np.arange(40), np.arange(40) // 10)
    )
    assert alone[0].miou == pytest.approx(jaccard_score(truth[truth >= 0], said[truth >= 0], average="macro"))
    assert np.ptp(grouped[0].interval) > 2 * np.ptp(alone[0].interval) > 0
    assert alone[1].lead.low == alone[1].lead.high == 0


def test_faiss_finds_the_neighbours_of_all_pairs(monkeypatch):
    features, _ = blobs([100] * 40, 0.3, 1)
    _, exact = neighbours.neighbours(features, 3, CPU)
    monkeypatch.setattr(neighbours, "ALL_PAIRS", 1000)
    monkeypatch.setattr(neighbours, "nearest", None)
    assert (neighbours.neighbours(features, 3, CPU)[1][:, 0] == exact[:, 0]).float().mean() > 0.98
    assert not (exact == torch.arange(4000)[:, None]).any()


def test_the_images_to_label_cover_the_clusters_without_labels():
    features, cluster = blobs([200, 40, 20, 10], 0.05, 1)
    chosen = suspects.to_label(features, np.arange(1, 270), np.arange(1), 3)
    assert sorted(cluster[chosen.rows].tolist()) == [1, 2, 3]
