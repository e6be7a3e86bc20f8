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
_LOOK_AT = 512
_LEAD, _CERTAIN = 0.1, 4.0  # In correlation, and in standard errors.


def _joined(families: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    return [(members[0], other) for members in families for other in members[1:]]


def derived(names: Sequence[str]) -> list[tuple[int, int]]:
    """Roboflow's variants of one picture, and x_crop2.jpg or x_rot10.jpg beside x.jpg."""
    stems = [stem(name) for name in names]
    number_of, variants = {name: number for number, name in enumerate(stems)}, defaultdict[str, list[int]](list)
    pairs = []
    for number, name in enumerate(stems):
        if ".rf." in name and (found := _ROBOFLOW.fullmatch(os.path.basename(name))):
            variants[found[1]].append(number)
        elif (found := _DERIVED.fullmatch(name)) and found[1] in number_of:
            pairs.append((number_of[found[1]], number))
    return pairs + _joined(list(variants.values()))


def _continuing(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(2, pairs): how well the second sketch goes on from the first's right or lower edge, abutting and overlapping."""
    found = []
    for ours, theirs in ((first, second), (first.swapaxes(1, 2), second.swapaxes(1, 2))):
        lines = np.diff(np.concatenate([ours[:, :, -1:], theirs[:, :, : 3 * SIDE // 4]], 2).astype(np.float32), axis=1)
        lines /= np.linalg.norm(lines, axis=1, keepdims=True) + 1e-6
        agreement = (lines[:, :, :1] * lines[:, :, 1:]).sum(1)
        found.append([agreement[:, 0], agreement.max(1)])
    return np.max(found, axis=0)


def _lie_side_by_side(sketches: np.ndarray, families: Sequence[Sequence[int]]) -> bool:
    """Whether each file goes on from the one before it far better than the other way round."""
    pairs = np.array([pair for members in families for pair in itertools.pairwise(members)]).reshape(-1, 2)
    if len(pairs) < 4:
        return False
    first, second = sketches[pairs[:: 1 + len(pairs) // _LOOK_AT].T]
    lead = _continuing(first, second) - _continuing(second, first)
    return bool((lead.mean(1) > np.maximum(_LEAD, _CERTAIN * lead.std(1) / np.sqrt(len(first)))).any())


def _families(stems: dict[int, str]) -> dict[str, list[int]]:
    """By what precedes the last number of a name, and in that number's order."""
    numbered: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for number, name in stems.items():
        if found := _LAST_NUMBER.fullmatch(name):
            numbered[found[1]].append((int(found[2][:18]), number))
    return {parent: [number for _, number in sorted(members)] for parent, members in numbered.items()}


def tiles(names: Sequence[str], sketches: np.ndarray) -> list[tuple[int, int]]:
    """Tiles are named like slide3_7 or slide3_x0_y256. So are many other files, so their edges must bear it out."""
    stems = {number: stem(os.path.basename(name)) for number, name in enumerate(names)}
    if len(set(stems.values())) < len(stems):  # Otherwise a picture's tiles may lie in several class folders.
        stems = {number: stem(name) for number, name in enumerate(names)}
    pairs: list[tuple[int, int]] = []
    for _ in ("last number", "the one before it"):
        families = _families(stems)
        if len(families) < 2 or not _lie_side_by_side(sketches, list(families.values())):
            break
        pairs += _joined(list(families.values()))
        stems = {members[0]: parent for parent, members in families.items()}
    return pairs
