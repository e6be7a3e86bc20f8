"""Finding twins by their pixels: copies, exposures of one object, and neighbouring frames.

Alike is not the same. A fixed camera makes every pair alike, so a pair must be far more alike than is usual in its set.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.data.groups.candidates import nearest_pairs
from tutee.system import keyed

SIDE = 48
"""The height and the width of a sketch."""
_COARSE = 12  # The side of an outline.
_BAND = 15  # The highest frequency of texture that is compared, in cycles over the picture.
_SHIFT = 10  # The most that a twin may be moved, in a sketch's pixels.
_AT_ONCE = 256
_MEAN_OF = 1024  # About this many images make up the set's mean texture.
_CANDIDATES = 3  # Each image is judged with this many of its nearest, by each descriptor.
_SAME_TEXTURE = 0.5  # Unrelated pictures reach about 0.2, and very rarely 0.35.
_SAME_OUTLINE = 0.98
_TEXTURE_MARGIN = 3.5  # Twins agree this many times better than is usual, on Fisher's scale.
_OUTLINE_MARGIN = 20.0  # Twins are this many times nearer than is usual, in squared distance.
_LATER = 5  # A frame's next is compared with the frame that comes this many after that.
_DRIFTING = 0.8  # In a clip, the next frame is the more alike in this share of the steps.
_ROUNDS = 4
_WORTH_A_ROUND = 0.95  # Another search follows if the last one left fewer groups than this share of its images.
_REFERENCES = 32  # The number of images that say what is usual.
# What an image has in common with `_FEW` others, and with the share `_CROWD` of the rest, belongs to the camera.
_FEW = 12
_CROWD = 0.15

Similarity = Callable[[Tensor, Tensor], Tensor]
"""Takes the numbers of the first and of the second images of some pairs, and gives a value for each pair."""


class Twins(NamedTuple):
    """Pairs of images that show the same thing."""

    pairs: np.ndarray
    """(pairs, 2), with the smaller number first."""
    similarity: np.ndarray

    @classmethod
    def none(cls) -> "Twins":
        return cls(np.empty((0, 2), np.int64), np.empty(0, np.float32))


@functools.cache
def _gaussian(deviation: float) -> Tensor:
    """Return the matrix that blurs a sketch along one axis."""
    places = torch.arange(SIDE)
    weights = torch.exp(-((places[:, None] - places) ** 2) / (2 * deviation**2))
    weights[weights < 1e-6] = 0  # Denormal numbers are slow.
    return weights / weights.sum(1, keepdim=True)


def _blurred(images: Tensor, deviation: float) -> Tensor:
    return _gaussian(deviation) @ images @ _gaussian(deviation).T


def _texture(sketches: Tensor) -> Tensor:
    """Return the fine detail at an even strength, so that neither the lighting nor one strong edge decides."""
    detail = sketches.float() - _blurred(sketches.float(), 2.0)
    energy = _blurred(detail.square(), 4.0)
    return detail * (energy + 0.1 * energy.mean((1, 2), keepdim=True) + 1e-2).rsqrt()


def _moving_average(count: int) -> Tensor:
    """Return the matrix that averages each five neighbouring values."""
    near = ((torch.arange(count)[:, None] - torch.arange(count)).abs() <= 2).float()
    return near / near.sum(1, keepdim=True)


def _unit(rows: Tensor) -> Tensor:
    """Centre the rows and give them a length of 1, so that their products are correlations."""
    return F.normalize(rows - rows.mean(1, keepdim=True), dim=1)


class _Textures:
    """Phase correlation (Kuglin and Hines 1975) of what is left of each image without the set's mean texture."""

    def __init__(self, sketches: Tensor) -> None:
        count = len(sketches)
        shared = _texture(sketches[:: 1 + count // _MEAN_OF]).mean(0)
        shared *= count > _FEW  # The mean of a few images is mostly those images themselves.
        window = torch.hann_window(SIDE + 2, periodic=False)[1:-1].sqrt()

        # The frequencies that are kept, and how much each counts.
        down = torch.arange(-_BAND, _BAND + 1)
        across = torch.arange(_BAND + 1)
        weight = torch.exp(-(down[:, None] ** 2 + across**2) / (2 * (0.2 * SIDE) ** 2))
        mirrored = torch.where(across > 0, 2.0, 1.0)  # A real image's spectrum holds each of those columns twice.

        self._phases = torch.empty(count, len(down), len(across), 2, dtype=torch.float16)
        peaks = []
        for start in range(0, count, _AT_ONCE):
            own = _texture(sketches[start : start + _AT_ONCE]) - shared
            spectrum = torch.fft.rfft2(own * window * window[:, None])[:, down, : len(across)]
            strength = torch.view_as_real(spectrum).square().sum(3).sqrt()
            gain = weight / (strength + 0.1 * strength.mean((1, 2), keepdim=True) + 1e-6)
            gain /= ((gain * strength).square() * mirrored).sum((1, 2), keepdim=True).sqrt() + 1e-6
            self._phases[start : start + _AT_ONCE] = torch.view_as_real(spectrum) * gain[..., None]
            relative = strength / (_moving_average(len(down)) @ strength @ _moving_average(len(across)).T + 1e-6)
            peaks.append(relative[:, _BAND - 10 : _BAND + 11, :11].flatten(1))
        joined = torch.cat(peaks)
        self.descriptors = _unit(joined.sub_(joined.mean(0)))
        """The peaks and gaps of each spectrum, which a shift leaves as they are."""

        # These two matrices are the inverse transform, at only the shifts that are allowed.
        turns = 2j * torch.pi * torch.arange(-_SHIFT, _SHIFT + 1) / SIDE
        self._down = torch.exp(down[:, None] * turns)
        self._across = torch.view_as_real(torch.exp(-turns[:, None] * across) * mirrored).flatten(1).T

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        """Return each pair's correlation at the shift that suits it best."""
        by_row_shift = self._down.T @ (self._spectra(first) * self._spectra(second).conj())
        by_shift = torch.view_as_real(by_row_shift).flatten(2) @ self._across
        return by_shift.amax((1, 2))

    def _spectra(self, images: Tensor) -> Tensor:
        return torch.view_as_complex(self._phases.index_select(0, images).float())


class _Outlines:
    """The correlation of coarse pictures, also mirrored or turned. It finds the twins that have no texture."""

    def __init__(self, sketches: Tensor) -> None:
        coarse = torch.cat([F.avg_pool2d(some.float(), SIDE // _COARSE) for some in sketches.split(_AT_ONCE)])
        self._outlines = _unit(coarse.flatten(1))
        places = torch.arange(_COARSE**2).view(_COARSE, _COARSE)
        self._turns = torch.cat([side.rot90(k).flatten() for side in (places, places.T) for k in range(4)])
        """The order of an outline's pixels in each of its eight orientations."""

        steps = torch.arange(_COARSE)
        cosines = torch.cos(torch.pi * steps[:, None] * (steps + 0.5) / _COARSE)
        strength = (cosines @ self._outlines.view_as(coarse) @ cosines.T).abs().sqrt()
        either_way = torch.maximum(strength, strength.mT).triu() + torch.minimum(strength, strength.mT).tril(-1)
        joined = either_way.flatten(1)
        self.descriptors = _unit(joined - joined.mean(0))
        """The strengths of the cosine transform, which mirroring and turning leave as they are."""

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        """Return each pair's correlation in the orientation that suits it best."""
        ours = self._outlines.index_select(0, first).T.contiguous()
        theirs = self._outlines.index_select(0, second).T.contiguous()
        turned = ours.index_select(0, self._turns).view(-1, *theirs.shape)
        return (turned * theirs).sum(1).amax(0)


def _of_pairs(similarity: Similarity, pairs: Tensor) -> Tensor:
    """Return the similarity of each of the (pairs, 2), a few at a time."""
    if not len(pairs):
        return torch.empty(0)
    return torch.cat([similarity(*some.T).float() for some in pairs.split(_AT_ONCE)])


def _usual(similarity: Similarity, pairs: Tensor, count: int) -> Tensor:
    """Return, for each pair, the similarity that a crowd of the set's `count` images reaches with one of its two."""
    if count <= _CANDIDATES + 1:  # They may all be twins.
        return torch.zeros(len(pairs))
    references = torch.from_numpy(keyed.permutation(count, "references")[:_REFERENCES])
    rank = min(round(len(references) * (_CROWD + _FEW / count)), len(references) - 1)
    images, places = pairs.unique(return_inverse=True)
    with_references = _of_pairs(similarity, torch.cartesian_prod(images, references)).view(len(images), len(references))
    usual_for_image = with_references.sort(1, descending=True).values[:, rank]
    return usual_for_image[places].amax(1)


class _Judge:
    """Decides which pairs of one set's images are twins."""

    def __init__(self, sketches: Tensor) -> None:
        self.sketches = sketches
        self.textures = _Textures(sketches)
        self.outlines = _Outlines(sketches)

    def candidates(self, images: Tensor) -> Tensor:
        """Pair each of these images with its nearest among them, by texture and by outline."""
        by_texture = nearest_pairs(self.textures.descriptors[images], _CANDIDATES)
        by_outline = nearest_pairs(self.outlines.descriptors[images], _CANDIDATES)
        return images[torch.cat([by_texture, by_outline])]

    def twins_among(self, pairs: Tensor) -> Tensor:
        """Return the pairs that differ only by noise, or whose outlines or textures are far more alike than usual."""
        count = len(self.sketches)
        pairs = _each_once(pairs, count)
        texture = _of_pairs(self.textures, pairs)
        outline = _of_pairs(self.outlines, pairs)
        same = torch.zeros(len(pairs), dtype=torch.bool)

        undecided = outline >= _SAME_OUTLINE
        same[undecided] = _of_pairs(self._differ_by_noise, pairs[undecided]) > 0

        undecided &= ~same
        usual = _usual(self.outlines, pairs[undecided], count)
        same[undecided] = _OUTLINE_MARGIN * (1 - outline[undecided]) <= 1 - usual

        undecided = (texture >= _SAME_TEXTURE) & ~same
        usual = _usual(self.textures, pairs[undecided], count).clamp(0, 0.999)
        same[undecided] = texture[undecided] >= torch.tanh(_TEXTURE_MARGIN * usual.atanh())
        return pairs[same]

    def _differ_by_noise(self, first: Tensor, second: Tensor) -> Tensor:
        """Return whether each pair differs by little, and nowhere by more than its noise explains."""
        ours = self.sketches[first].float()
        difference = ours - self.sketches[second].float()
        noise = difference.square().mean((1, 2)).sqrt()
        is_small = noise < 0.2 * ours.std((1, 2))
        # Noise averages out over a block, and an object does not.
        block = SIDE // _COARSE
        coarse = F.avg_pool2d(difference, block)
        expected = noise / block
        is_even = coarse.square().mean((1, 2)).sqrt() <= 1.3 * expected
        has_no_spot = coarse.abs().amax((1, 2)) <= 4.5 * expected
        return is_small & is_even & has_no_spot

    def frames_among(self, steps: Tensor) -> Tensor:
        """Return the steps from one file to the next that lie within clips.

        A clip drifts, so the next file is more alike than a later one. Pictures from a fixed camera do not drift.
        """
        steps = steps[_of_pairs(self.textures, steps) >= _SAME_TEXTURE]
        breaks = (steps[1:, 0] != steps[:-1, 1]).nonzero()[:, 0] + 1
        clips = [steps[:0]]
        for run in steps.tensor_split(breaks):
            if len(run) < _FEW + _LATER:
                continue
            later = torch.stack([run[:-_LATER, 0], run[_LATER:, 1]], 1)
            drifts = _of_pairs(self.textures, run[:-_LATER]) > _of_pairs(self.textures, later)
            if drifts.float().mean() >= _DRIFTING:
                clips.append(run)
        return torch.cat(clips)

    def similarity(self, pairs: Tensor) -> Tensor:
        """Return the figure that is reported for each pair: that of its outlines if they agree, or of its textures."""
        outline = _of_pairs(self.outlines, pairs)
        return torch.where(outline >= _SAME_OUTLINE, outline, _of_pairs(self.textures, pairs)).clamp(max=1)


def _each_once(pairs: Tensor, count: int) -> Tensor:
    """Return the distinct pairs, with the smaller number first."""
    low, high = pairs.aminmax(dim=1)
    codes = (low * count + high).unique()
    return torch.stack([codes // count, codes % count], 1)


def connected(pairs: np.ndarray, count: int) -> np.ndarray:
    """Return, for each of `count` images, the first one that a chain of these pairs joins it to."""
    from scipy.sparse import coo_array  # Slow to import, and a run without scores does not need it.
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), (count, count))
    _, components = connected_components(graph, directed=False)
    _, first, place = np.unique(components, return_index=True, return_inverse=True)
    return first[place]


def find_twins(sketches: np.ndarray, steps: np.ndarray) -> Twins:
    """Find the twins among some images.

    Args:
        sketches: (images, SIDE, SIDE), of which none is blank.
        steps: (pairs, 2), each file with the next in its folder.
    """
    count = len(sketches)
    if count < 2:
        return Twins.none()
    judge = _Judge(torch.from_numpy(sketches))
    following = torch.from_numpy(steps)
    found = judge.twins_among(torch.cat([judge.candidates(torch.arange(count)), following]))
    found = torch.cat([found, judge.frames_among(following)])
    # An image's nearest may all be its closest twins. One image of each group then looks further.
    searched = count
    for _ in range(_ROUNDS):
        firsts = torch.from_numpy(np.unique(connected(found.numpy(), count)))
        if not 1 < len(firsts) < _WORTH_A_ROUND * searched:
            break
        found = torch.cat([found, judge.twins_among(judge.candidates(firsts))])
        searched = len(firsts)
    found = _each_once(found, count)
    return Twins(found.numpy(), judge.similarity(found).numpy())
