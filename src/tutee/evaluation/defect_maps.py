"""How well heat maps show the defects: AUROC of the pixels, and the overlap by region (Bergmann et al. 2019)."""

import math

import cv2
import numpy as np

from tutee.evaluation.orders import auroc

# Scores are counted in bins of 0.1% each, from a thousandth of the usual score to ten thousand times it.
_BINS = 16_384
_LOWEST = math.log(1e-3)
_HIGHEST = math.log(1e4)
_MOST_FALSE_POSITIVES = 0.3


class PixelCounts:
    """Counts the pixels of any number of images by falling score, in bounded memory."""

    def __init__(self) -> None:
        self._good = np.zeros(_BINS)
        self._defective = np.zeros(_BINS)
        self._regions = np.zeros(_BINS)
        """The same as `_defective`, with each connected region counting as one."""

    def add(self, scores: np.ndarray, defects: np.ndarray) -> None:
        places = (_HIGHEST - np.log(scores.clip(min=1e-30))) / (_HIGHEST - _LOWEST)
        bins = (places * _BINS).clip(0, _BINS - 1).astype(np.int32)
        self._good += np.bincount(bins[~defects], minlength=_BINS)
        self._defective += np.bincount(bins[defects], minlength=_BINS)
        regions = cv2.connectedComponents(defects.astype(np.uint8), connectivity=8)[1][defects]
        self._regions += np.bincount(bins[defects], 1 / np.bincount(regions)[regions], minlength=_BINS)

    @property
    def has_both(self) -> bool:
        return bool(self._good.any() and self._defective.any())

    def auroc(self) -> float:
        return auroc(self._defective, self._good)

    def region_overlap(self) -> float:
        """Return the mean share of a region that is found, averaged over false positive rates of up to 30%."""
        rates = np.append(0, self._good.cumsum() / self._good.sum())
        found = np.append(0, self._regions.cumsum() / self._regions.sum())
        at_limit = np.interp(_MOST_FALSE_POSITIVES, rates, found)
        within = rates < _MOST_FALSE_POSITIVES
        area = np.trapezoid([*found[within], at_limit], [*rates[within], _MOST_FALSE_POSITIVES])
        return float(area / _MOST_FALSE_POSITIVES)
