import numpy as np
import pytest
import torch
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from tests.support import reference
from tutee.evaluation import knn
from tutee.evaluation.knn import leave_one_out
from tutee.features import neighbours


@pytest.mark.parametrize("chunk", [neighbours.BANK_CHUNK, 37])
def test_predictions_equal_the_published_code(monkeypatch, chunk):
    monkeypatch.setattr(neighbours, "BANK_CHUNK", chunk)
    monkeypatch.setattr(neighbours, "QUERY_CHUNK", chunk)
    stored = reference("knn")
    labels = stored["bank.labels"]
    for k, votes in knn.knn_rankings(
        stored["bank.features"], labels, stored["query.features"], int(labels.max()) + 1
    ).items():
        assert torch.equal(votes.first, stored[f"predicted.k{k}"])


def test_leaving_one_group_out_is_scikit_learns():
    random = np.random.default_rng(0)
    groups = np.arange(40).repeat(3)
    labels, features = groups % 3, random.normal(size=(40, 6))[groups] + 0.1 * random.normal(size=(120, 6))
    features[:, 0] += labels
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    expected = (cross_val_predict(knn, features, labels, groups=groups, cv=LeaveOneGroupOut()) == labels).mean()
    assert leave_one_out(*map(torch.from_numpy, (features, labels, groups)))[0] == pytest.approx(expected)


def test_k_is_capped_at_the_bank():
    assert knn.knn_rankings(torch.eye(3), torch.arange(3), torch.eye(3), 3)[200].first.tolist() == [0, 1, 2]
