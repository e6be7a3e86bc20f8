"""Files whose names say which picture they were cut or derived from."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tutee.data.groups.twins import SIDE
from tutee.data.words import stem

_ROBOFLOW = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}")
_DERIVED = re.compile(
    r"(.+?)[-_ .]+(aug|augmented|crop|cropped|rot|rotated|flip|flipped|zoom|zoomed|pad|padded|copy)(?![a-z]).*",
    re.IGNORECASE,
)
_LAST_NUMBER = re.compile(r"(.+?)[-_ .]+[a-zA-Z]*(-?\d+)")
_MOST_PAIRS = 512
# Files are tiles if their edges meet better in their order than against it, by this much in correlation, and by this
# many standard errors.
_LEAST_LEAD = 0.1
_LEAST_ERRORS = 4.0


def derived(names: Sequence[str]) -> list[tuple[int, int]]:
    """Pair Roboflow's variants of one picture, and x_crop2.jpg or x_rot10.jpg with x.jpg."""
    stems = [stem(name) for name in names]
    number_of = {name: number for number, name in enumerate(stems)}
    variants: defaultdict[str, list[int]] = defaultdict(list)
    pairs = []
    for number, name in enumerate(stems):
        variant = ".rf." in name and _ROBOFLOW.fullmatch(os.path.basename(name))
        if variant:
            variants[variant[1]].append(number)
            continue
        edit = _DERIVED.fullmatch(name)
        if edit and edit[1] in number_of:
            pairs.append((number_of[edit[1]], number))
    return pairs + _paired_with_first(list(variants.values()))


def tiles(names: Sequence[str], sketches: np.ndarray) -> list[tuple[int, int]]:
    """Pair the tiles of each picture.

    Tiles are named like slide3_7 or slide3_x0_y256. So are many other files, so their edges must bear it out.
    """
    # A picture's tiles may lie in several class folders, so folders count only where names repeat without them.
    stems = {number: stem(os.path.basename(name)) for number, name in enumerate(names)}
    if len(set(stems.values())) < len(stems):
        stems = {number: stem(name) for number, name in enumerate(names)}
    pairs: list[tuple[int, int]] = []
    for _ in range(2):  # The last number of a name may count along a row, and the one before it may count the rows.
        families = _families(stems)
        if len(families) < 2 or not _lie_side_by_side(sketches, list(families.values())):
            break
        pairs += _paired_with_first(list(families.values()))
        stems = {members[0]: parent for parent, members in families.items()}
    return pairs


def _paired_with_first(families: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    return [(members[0], other) for members in families for other in members[1:]]


def _families(stems: dict[int, str]) -> dict[str, list[int]]:
    """Group the images by what precedes the last number of their names, each group in that number's order."""
    numbered: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for image, name in stems.items():
        found = _LAST_NUMBER.fullmatch(name)
        if found:
            parent, digits = found.groups()
            numbered[parent].append((int(digits[:18]), image))
    return {parent: [image for _, image in sorted(members)] for parent, members in numbered.items()}


def _lie_side_by_side(sketches: np.ndarray, families: Sequence[Sequence[int]]) -> bool:
    """Return whether each file goes on from the one before it far better than the other way round."""
    pairs = np.array([pair for members in families for pair in itertools.pairwise(members)]).reshape(-1, 2)
    if len(pairs) < 4:
        return False
    sample = pairs[:: 1 + len(pairs) // _MOST_PAIRS]
    first, second = sketches[sample.T]
    lead = _continuity(first, second) - _continuity(second, first)
    needed = np.maximum(_LEAST_LEAD, _LEAST_ERRORS * lead.std(1) / np.sqrt(len(sample)))
    return bool((lead.mean(1) > needed).any())


def _continuity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return how well each second sketch goes on from the first's right or lower edge, whichever is better.

    The result is (2, pairs): for tiles that abut, and for tiles that overlap.
    """
    to_the_right = _continuity_to_the_right(first, second)
    downwards = _continuity_to_the_right(first.swapaxes(1, 2), second.swapaxes(1, 2))
    return np.maximum(to_the_right, downwards)


def _continuity_to_the_right(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Correlate the first's last column with the second's first column, and with the best of its columns."""
    columns = np.concatenate([first[:, :, -1:], second[:, :, : 3 * SIDE // 4]], 2).astype(np.float32)
    slopes = np.diff(columns, axis=1)
    slopes /= np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-6
    agreement = (slopes[:, :, :1] * slopes[:, :, 1:]).sum(1)
    return np.stack([agreement[:, 0], agreement.max(1)])
