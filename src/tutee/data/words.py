"""The words that people use in the names of folders, files and columns, and what those names mean."""

import functools
import re
import unicodedata
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, TypeVar

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.videos.names import VIDEO_SUFFIXES

Answer = TypeVar("Answer")


class Role(IntEnum):
    """What an image file is used for. The order matters: the training parts come first, and then the held-out ones."""

    TRAIN = 0
    UNLABELLED = 1
    VAL = 2
    TEST = 3
    MASK = 4
    LEFT_OUT = 5


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "tr"), Role.TRAIN),
    **dict.fromkeys(("unlabeled", "unlabelled"), Role.UNLABELLED),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), Role.VAL),
    **dict.fromkeys(("test", "testing", "tests", "ts", "te", "holdout", "heldout"), Role.TEST),
}
MASK_WORDS = _word_set(
    "mask masks msk label labels labeled labelled lbl annot annots annotation annotations ann anno gt gts truth "
    "groundtruth seg segs segmentation segmentations segmap segmaps trimap trimaps manual semantic instance"
)
AMBIGUOUS_MASK_WORDS = _word_set("label labeled labelled manual instance truth ann")
"""The words for masks that are just as likely to be the name of a class."""
IMAGE_WORDS = _word_set("image images img imgs pics pictures photos jpeg jpegimages jpg png rgb leftimg sat")
FILLER_WORDS = _word_set("set data dataset split dir folder of part shard chunk batch archive ground bit")
_OVERLAY_WORDS = _word_set("viz vis visualization visualisation overlay overlays")

_WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+|\d+")
_COMPOUND_STARTS = "|".join(sorted(SPLIT_WORDS.keys() - {"tr", "ts", "te"}))
_COMPOUND_ENDS = "|".join(sorted(MASK_WORDS | IMAGE_WORDS | FILLER_WORDS))
_COMPOUND = re.compile(f"^({_COMPOUND_STARTS})({_COMPOUND_ENDS})$")
_SHARD_SUFFIX = re.compile(r"(-[0-9a-f]{16})?\.(tar|zip|parquet)$", re.IGNORECASE)
_WIDE_OR_NARROW = re.compile("[\u3000\uff00-\uffef]")
_DIGITS_TO_ZERO = str.maketrans("123456789", "000000000")
# Case tells short labels apart, such as the letters themselves and the genotypes AA and Aa.
_MAX_CASE_SENSITIVE_LENGTH = 2


def words(name: str) -> list[str]:
    """Split a name into lower-case words. "trainannot", "TrainAnnot" and "train_annot.zip" all give train, annot."""
    name = _SHARD_SUFFIX.sub("", name).replace("leftImg", "leftimg")
    found: list[str] = []
    for word in _WORD.findall(name):
        found.extend(filter(None, _COMPOUND.split(word.lower())))
    return found


class WordSpan(NamedTuple):
    """Where one word stands in a name."""

    start: int
    stop: int
    words: list[str]
    """The word in lower case, or its two halves if it is a compound such as "trainannot"."""


def word_spans(name: str) -> list[WordSpan]:
    """Return the place of each word in a name."""
    return [WordSpan(match.start(), match.end(), words(match[0])) for match in _WORD.finditer(name)]


def _cached_ignoring_digits(function: Callable[[str], Answer]) -> Callable[[str], Answer]:
    """Cache a function of a name, so that it runs only a few times for the names study1 to study100000."""
    cached = functools.lru_cache(4096)(function)

    @functools.wraps(function)
    def lookup(name: str) -> Answer:
        return cached(name.translate(_DIGITS_TO_ZERO))

    return lookup


def _is_generic(word: str) -> bool:
    return word in SPLIT_WORDS or word in IMAGE_WORDS or word in FILLER_WORDS or word.isdigit()


class SplitName(NamedTuple):
    """A name that mentions a part of a data set, as "seg_train" does."""

    role: Role
    other_words: tuple[str, ...]
    """The name's remaining words, without generic ones such as "images" or "set"."""


@_cached_ignoring_digits
def parse_split(name: str) -> SplitName | None:
    """Return the part of a data set that a name mentions, or None if it mentions none."""
    found = words(name)
    roles = [SPLIT_WORDS[word] for word in found if word in SPLIT_WORDS]
    if not roles:
        return None
    return SplitName(min(roles), tuple(word for word in found if not _is_generic(word)))


def says_only_split(name: str) -> bool:
    """Return whether a name is that of a part and nothing more, as "val2017" is and "test_tube" is not."""
    split = parse_split(name)
    return split is not None and not split.other_words


def says_held_out(name: str) -> bool:
    """Return whether a name mentions validation or testing, and not training."""
    split = parse_split(name)
    return split is not None and split.role >= Role.VAL


@_cached_ignoring_digits
def says_mask(name: str) -> bool:
    """Return whether a name contains a word for masks."""
    return not MASK_WORDS.isdisjoint(words(name))


@_cached_ignoring_digits
def says_overlay(name: str) -> bool:
    """Return whether a name ends like that of a picture with its mask drawn over it."""
    return not _OVERLAY_WORDS.isdisjoint(words(name)[-1:])


@_cached_ignoring_digits
def says_images(name: str) -> bool:
    """Return whether a name says only that there are images, as "Imgs" and "train_images" do."""
    found = words(name)
    return not IMAGE_WORDS.isdisjoint(found) and all(map(_is_generic, found))


def is_shard(name: str) -> bool:
    """Return whether a name is that of a tar, zip or Parquet file."""
    return bool(_SHARD_SUFFIX.search(name))


def stem(file: str) -> str:
    """Return a file's name without its image or video extension. Any other dot stays, as in a DICOM identifier."""
    if file.lower().endswith((*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)):
        return file.rpartition(".")[0]
    return file


def folded(name: str) -> str:
    """Return a key that is equal for labels which differ only in case or in the width of their characters."""
    usual_width = _WIDE_OR_NARROW.sub(lambda match: unicodedata.normalize("NFKC", match[0]), name)
    composed = unicodedata.normalize("NFC", usual_width)
    if len(composed) <= _MAX_CASE_SENSITIVE_LENGTH:
        return composed
    return composed.casefold()
