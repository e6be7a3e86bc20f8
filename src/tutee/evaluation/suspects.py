"""Finding what may be wrong in a data set from its features: copies, outliers and wrong labels; and what to label."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2.functional import gaussian_blur

from tutee.evaluation.linear_head import fit_linear_head
from tutee.evaluation.neighbours import neighbours

THUMBNAIL = 48
_SHIFT = 10  # The most that a copy may be moved, in a thumbnail's pixels.
_PAIRS_AT_ONCE = 2048
_CANDIDATES = 3  # For each image, by its features and as many by its spectrum.
_ALIKE = 0.8
_UNUSUAL = 3.0  # In robust deviations.


class Ranked(NamedTuple):
    """Suspects, the likeliest first."""

    rows: np.ndarray
    others: np.ndarray
    """For each: the image that it copies, or the class that it looks like."""
    scores: np.ndarray


def _ranked(rows: np.ndarray, others: np.ndarray, scores: np.ndarray) -> Ranked:
    order = np.argsort(-scores, kind="stable")
    return Ranked(rows[order], others[order], scores[order])


def detail(images: Tensor) -> Tensor:
    """(N, C, H, W) thumbnails as their grey edges and texture, in which unrelated images do not agree."""
    grey = images.float().mean(1, keepdim=True)
    fine = (gaussian_blur(grey, [5, 5], [0.7, 0.7]) - gaussian_blur(grey, [21, 21], [4.0, 4.0]))[:, 0]
    fine = fine / fine.square().mean((1, 2), keepdim=True).sqrt().clamp_min(1e-4)
    return fine.tanh().mul(127).round().to(torch.int8)  # So one strong edge does not outweigh all else.


def _spectrum(details: Tensor) -> Tensor:
    """The peaks and gaps among the low frequencies. A shift keeps them, and so does compression."""
    window, middle = torch.hann_window(THUMBNAIL + 2, periodic=False)[1:-1].sqrt(), THUMBNAIL // 2
    strength = torch.fft.fftshift(torch.fft.fft2(details * window * window[:, None]).abs(), (1, 2))
    peaks = strength / F.avg_pool2d(strength[:, None], 5, 1, 2)[:, 0].clamp_min(1e-6) - 1
    return peaks[:, middle - 10 : middle + 11, middle : middle + 11].flatten(1).half()


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    """Of each pair of thumbnails, within their overlap, at the shift that suits them best."""
    size = (THUMBNAIL + _SHIFT + 6,) * 2
    shifts = torch.arange(-_SHIFT, _SHIFT + 1)
    a, b, places = first.float(), second.float(), torch.arange(THUMBNAIL)
    products = torch.fft.irfft2(torch.fft.rfft2(a, size) * torch.fft.rfft2(b, size).conj(), size)[:, shifts][
        :, :, shifts
    ]
    moved = places - shifts[:, None]
    inside = ((moved >= 0) & (moved < THUMBNAIL)).float()
    energy = (inside @ a.square() @ inside.T) * (inside.flip(0) @ b.square() @ inside.flip(0).T)
    return (products / energy.sqrt().clamp_min(1e3)).amax((1, 2))


def copies(similarity: Tensor, numbers: Tensor, details: Tensor, device: torch.device) -> Ranked:
    """Pairs whose pixels agree, or whose features are far nearer to each other than to their other neighbours.

    Features alone lose a smooth image that was compressed again, and pixels alone miss a cropped or mirrored copy.
    """
    distance = (1 - similarity).clamp_min(1e-6)
    usual = distance[:, -1] if distance.shape[1] > 2 else torch.full_like(distance[:, 0], 1e-6)
    apart = 1 - distance / torch.minimum(usual[:, None], usual[numbers])
    spectra = torch.cat([_spectrum(chunk) for chunk in details.split(_PAIRS_AT_ONCE)])
    _, alike = neighbours(spectra - spectra.float().mean(0).half(), _CANDIDATES, device)
    numbers = torch.cat([numbers[:, :_CANDIDATES], alike], 1)
    apart = F.pad(apart[:, :_CANDIDATES], (0, alike.shape[1]))
    own = torch.arange(len(numbers))[:, None].expand_as(numbers)
    pairs = torch.stack([own.maximum(numbers), own.minimum(numbers)], 2).flatten(0, 1).numpy()
    by_features = np.argsort(-apart.flatten().numpy(), kind="stable")
    pairs, first = np.unique(pairs[by_features], axis=0, return_index=True)
    chunks = torch.from_numpy(pairs).split(_PAIRS_AT_ONCE)
    agreement = torch.cat([_correlation(details[chunk[:, 0]], details[chunk[:, 1]]) for chunk in chunks]).numpy()
    scores = np.maximum(agreement, apart.flatten().numpy()[by_features[first]]).clip(max=1)
    kept = (scores >= _ALIKE) & (pairs[:, 0] != pairs[:, 1])
    return _ranked(pairs[kept, 0], pairs[kept, 1], scores[kept])


def outliers(similarity: Tensor, details: Tensor) -> Ranked:
    """Images that are unusually far from their neighbours, by how many deviations.

    The farthest few are listed in any case, since classes of very different spread widen the deviation. Blank images
    count as far from all, since they would vouch for each other.
    """
    distance = torch.where(details.flatten(1).any(1).bool(), (1 - similarity).mean(1), 1).numpy()
    low, middle, high = np.percentile(distance, [15.9, 50, 84.1])
    scores = (distance - middle) / max(high - middle, (high - low) / 2, 1e-6)
    rows = np.argsort(-scores, kind="stable")[: max(int((scores >= _UNUSUAL).sum()), min(10, len(scores) // 10))]
    return _ranked(rows, rows, scores[rows])


def wrong_labels(features: Tensor, labels: Tensor, groups: np.ndarray, classes: int, device: torch.device) -> Ranked:
    """Images that a classifier which never saw them gives to another class, by that class's lead in probability."""
    rows = torch.where(labels >= 0)[0]
    head = fit_linear_head(features[rows], labels[rows], groups[rows], classes, 0, device, judge_all=True)
    rows, chances = rows[head.judged], head.logits.softmax(1)
    best, said = chances.max(1)
    lead = best - chances.gather(1, labels[rows, None])[:, 0]
    return _ranked(*(x[lead > 0].numpy() for x in (rows, said, lead)))


def to_label(features: Tensor, candidates: np.ndarray, labelled: np.ndarray, count: int) -> Ranked:
    """The most typical image of each cluster that has no labelled one, with the share of images that it stands for."""
    from sklearn.cluster import MiniBatchKMeans  # Slow to import.

    if not len(candidates):
        return Ranked(candidates, candidates, np.empty(0))
    candidates, labelled = (rows[:: 1 + len(rows) // 50_000] for rows in (candidates, labelled))
    unit, known = (F.normalize(features[rows].float(), dim=1).numpy() for rows in (candidates, labelled))
    clusters = min(len(np.unique(unit[:5000], axis=0)), count + min(len(labelled), 3 * count))
    means = MiniBatchKMeans(clusters, n_init=3, random_state=0).fit(unit)
    sizes = np.bincount(means.labels_, minlength=clusters)
    covered = np.bincount(means.predict(known), minlength=clusters) if len(known) else np.zeros(clusters)
    chosen = [cluster for cluster in np.lexsort((-sizes, covered / np.maximum(sizes, 1))) if sizes[cluster]][:count]
    members = [np.flatnonzero(means.labels_ == cluster) for cluster in chosen]
    rows = candidates[[m[(unit[m] @ means.cluster_centers_[c]).argmax()] for c, m in zip(chosen, members, strict=True)]]
    return Ranked(rows, rows, sizes[chosen] / len(unit))
