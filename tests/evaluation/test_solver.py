"""The classifier that `fit` keeps, against known truths."""

import numpy as np
import pytest
import torch

from tests.support import CPU
from tutee.evaluation import suspects
from tutee.evaluation.calibration import Reliability, best_sharpness
from tutee.evaluation.solver import cross_validated, fold_numbers


def blobs(counts, spread, seed):
    labels = torch.repeat_interleave(torch.tensor(counts))
    centres = torch.randn(len(counts), 32, generator=torch.Generator().manual_seed(0))
    return centres[labels] + spread * torch.randn(
        len(labels), 32, generator=torch.Generator().manual_seed(seed)
    ), labels


def test_confidences_are_calibrated_on_new_data():
    (x, y), (queries, truth) = blobs([200] * 4, 5, 1), blobs([1000] * 4, 5, 2)
    confidence, said = cross_validated(x, y, np.arange(800), 4, seed=0, device=CPU).layer(queries).softmax(1).max(1)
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
    head = cross_validated(x, y, np.arange(len(y)), 3, seed=0, device=CPU)
    assert (head.layer(queries).argmax(1) == truth).float().mean() > 0.95
    assert len(head.judged) == sum(count for count in counts if count > 1)


def test_a_group_stays_in_one_fold():
    groups = np.arange(60) // 3
    assert (fold_numbers(torch.from_numpy(groups % 2), groups, 5, 0).view(-1, 3).diff() == 0).all()


def test_the_images_to_label_cover_the_clusters_without_labels():
    features, cluster = blobs([200, 40, 20, 10], 0.05, 1)
    chosen = suspects.to_label(features, np.arange(1, 270), np.arange(1), 3)
    assert sorted(cluster[chosen.rows].tolist()) == [1, 2, 3]


def test_copies_in_one_group_do_not_flatter_the_cross_validation():
    """The labels are random, so only a copy in another fold could give them away."""
    generator = torch.Generator().manual_seed(0)
    groups = np.arange(60).repeat(4)
    features = torch.randn(60, 200, generator=generator)[groups]
    labels = torch.randint(2, (60,), generator=generator)[groups]
    fitted = cross_validated(features, labels, groups, 2, seed=0, device=CPU)
    assert (fitted.logits.argmax(1) == labels[fitted.judged]).float().mean() < 0.7
