import torch

from tests.evaluation.test_solver import blobs
from tests.support import CPU
from tutee.features import neighbours


def test_faiss_finds_the_neighbours_of_all_pairs(monkeypatch):
    features, _ = blobs([100] * 40, 0.3, 1)
    _, exact = neighbours.nearest_others(features, 3, CPU)
    monkeypatch.setattr(neighbours, "ALL_PAIRS", 1000)
    monkeypatch.setattr(neighbours, "nearest", None)
    assert (neighbours.nearest_others(features, 3, CPU)[1][:, 0] == exact[:, 0]).float().mean() > 0.98
    assert not (exact == torch.arange(4000)[:, None]).any()
