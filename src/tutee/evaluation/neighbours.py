"""Each image's nearest others within one set: exactly, or for a large set through FAISS."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.evaluation.knn import nearest
from tutee.system.errors import require

ALL_PAIRS = 100_000
"""The most images that are each compared with all others."""
_CHUNK = 65536


def check_searchable(images: int) -> None:
    if images > ALL_PAIRS:
        require(f"comparing over {ALL_PAIRS:,} images", faiss="faiss-cpu")


def _approximate(features: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each image is compared with those in the few clusters nearest to it."""
    import faiss

    clusters = round(2 * math.sqrt(len(features)))
    index = faiss.index_factory(features.shape[1], f"IVF{clusters},SQfp16", faiss.METRIC_INNER_PRODUCT)
    index.train(F.normalize(features[:: max(1, len(features) // (64 * clusters))].float(), dim=1).numpy())
    faiss.extract_index_ivf(index).nprobe = 16
    for rows in features.split(_CHUNK):
        index.add(F.normalize(rows.float(), dim=1).numpy())
    found = [index.search(F.normalize(rows.float(), dim=1).numpy(), k) for rows in features.split(_CHUNK)]
    similarity, numbers = (torch.cat([torch.from_numpy(part[place]) for part in found]) for place in (0, 1))
    return similarity.clamp_min(-1), numbers.clamp_min(0)


def neighbours(features: Tensor, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """(images, k) cosine similarities and numbers, the nearest first, without the image itself."""
    if len(features) > ALL_PAIRS:
        similarity, numbers = _approximate(features, k + 1)
    else:
        similarity, numbers = (x.cpu() for x in nearest(features.float(), features.float().to(device), k + 1))
    own = numbers == torch.arange(len(numbers))[:, None]
    others = own.int().argsort(dim=1, stable=True)[:, :-1]
    return similarity.gather(1, others), numbers.gather(1, others)
