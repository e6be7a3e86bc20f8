"""Nearest neighbours by cosine similarity: exactly and in bounded memory, or for a very large set through FAISS."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.system.errors import require

# A block of similarities is 128 MB, whatever the size of the bank.
QUERY_CHUNK = 1024
BANK_CHUNK = 32768
ALL_PAIRS = 100_000
"""The most images that are each compared with all others."""
_FAISS_CHUNK = 65536
_CLUSTERS_SEARCHED = 16


class Neighbours(NamedTuple):
    """Two (queries, k) tensors on the CPU, with the most similar neighbour first."""

    similarities: Tensor
    rows: Tensor


def nearest(bank: Tensor, queries: Tensor, k: int) -> Neighbours:
    """Return each query's `k` nearest rows of `bank`, or all if it has fewer. It runs on the queries' device."""
    queries = F.normalize(queries, dim=1)
    k = min(k, len(bank))
    best = queries.new_full((len(queries), k), -torch.inf)
    best_rows = torch.zeros_like(best, dtype=torch.long)
    for bank_start in range(0, len(bank), BANK_CHUNK):
        chunk = F.normalize(bank[bank_start : bank_start + BANK_CHUNK].to(queries.device), dim=1)
        for query_start in range(0, len(queries), QUERY_CHUNK):
            some = slice(query_start, query_start + QUERY_CHUNK)
            similarities, rows = (queries[some] @ chunk.T).topk(min(k, len(chunk)))
            best[some], order = torch.cat([best[some], similarities], dim=1).topk(k)
            best_rows[some] = torch.cat([best_rows[some], rows + bank_start], dim=1).gather(1, order)
    return Neighbours(best.cpu(), best_rows.cpu())


def check_searchable(images: int) -> None:
    """Refuse, before any work, a set that `nearest_others` lacks the package for."""
    if images > ALL_PAIRS:
        require(f"comparing over {ALL_PAIRS:,} images", faiss="faiss-cpu")


def nearest_others(features: Tensor, k: int, device: torch.device) -> Neighbours:
    """Return each row's `k` nearest rows of the same table, without the row itself."""
    if len(features) > ALL_PAIRS:
        found = _approximate(features, k + 1)
    else:
        found = nearest(features.float(), features.float().to(device), k + 1)
    is_itself = found.rows == torch.arange(len(features))[:, None]
    others = is_itself.int().argsort(dim=1, stable=True)[:, :-1]
    return Neighbours(found.similarities.gather(1, others), found.rows.gather(1, others))


def _approximate(features: Tensor, k: int) -> Neighbours:
    """Each row is compared with those in the few clusters nearest to it."""
    import faiss

    clusters = round(2 * math.sqrt(len(features)))
    index = faiss.index_factory(features.shape[1], f"IVF{clusters},SQfp16", faiss.METRIC_INNER_PRODUCT)
    sample = features[:: max(1, len(features) // (64 * clusters))]
    index.train(F.normalize(sample.float(), dim=1).numpy())
    faiss.extract_index_ivf(index).nprobe = _CLUSTERS_SEARCHED
    for chunk in features.split(_FAISS_CHUNK):
        index.add(F.normalize(chunk.float(), dim=1).numpy())

    similarities = []
    rows = []
    for chunk in features.split(_FAISS_CHUNK):
        chunk_similarities, chunk_rows = index.search(F.normalize(chunk.float(), dim=1).numpy(), k)
        similarities.append(torch.from_numpy(chunk_similarities))
        rows.append(torch.from_numpy(chunk_rows))
    # FAISS pads with row -1 where the clusters hold fewer than k rows.
    return Neighbours(torch.cat(similarities).clamp_min(-1), torch.cat(rows).clamp_min(0))
