import pytest
import torch
from torch import nn

from tests.support import reference
from tutee.data.preprocess import Crops, Preprocessing
from tutee.evaluation import knn
from tutee.evaluation.features import fit_batch_norm


@pytest.mark.parametrize("chunk", [knn.BANK_CHUNK, 37])
def test_predictions_equal_the_published_code(monkeypatch, chunk):
    monkeypatch.setattr(knn, "BANK_CHUNK", chunk)
    monkeypatch.setattr(knn, "QUERY_CHUNK", chunk)
    stored = reference("knn")
    labels = stored["bank.labels"]
    for k, votes in knn.knn_rankings(
        stored["bank.features"], labels, stored["query.features"], int(labels.max()) + 1
    ).items():
        assert torch.equal(votes.first, stored[f"predicted.k{k}"])


def test_k_is_capped_at_the_bank():
    assert knn.knn_hits(torch.eye(3), torch.arange(3), torch.eye(3), torch.tensor([0, 1, 1]))[200] == 2


def test_batch_norm_is_fitted_to_the_data():
    model = nn.BatchNorm2d(1).eval()
    batches = [Crops(torch.arange(2).numpy(), torch.full((2, 4, 4, 1), value), {}) for value in (0.2, 0.6)]
    fit_batch_norm(model, batches, Preprocessing((4, 4), (0.0,), (1.0,)))
    assert model.running_mean.item() == pytest.approx(0.4)
    assert not model.training
