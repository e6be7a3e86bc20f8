"""The words that people name folders, files and columns by."""

import functools
import re
import unicodedata
from collections.abc import Callable
from enum import IntEnum
from typing import TypeVar

from tutee.data.images.formats import IMAGE_SUFFIXES


class Role(IntEnum):
    """What an image is taken for."""

    TRAIN = 0
    UNLABELLED = 1
    VAL = 2
    TEST = 3
    MASK = 4
    LEFT_OUT = 5


SPLITS = {
    **dict.fromkeys(("train", "training", "trainval", "tr"), Role.TRAIN),
    **dict.fromkeys(("unlabeled", "unlabelled"), Role.UNLABELLED),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), Role.VAL),
    **dict.fromkeys(("test", "testing", "tests", "ts", "te", "holdout", "heldout"), Role.TEST),
}
MASKS = frozenset(
    re.split(
        " ",
        "mask masks msk label labels labeled labelled lbl annot annots annotation annotations ann anno gt gts truth "
        "groundtruth seg segs segmentation segmentations segmap segmaps trimap trimaps manual semantic instance",
    )
)
PERHAPS_CLASSES = frozenset(("label", "labeled", "labelled", "manual", "instance", "truth", "ann"))
"""Those among them that may as well name a class."""
IMAGES = frozenset(re.split(" ", "image images img imgs pics pictures photos jpeg jpegimages jpg png rgb leftimg sat"))
FILLERS = frozenset(re.split(" ", "set data dataset split dir folder of part shard chunk batch archive ground bit"))
_OVERLAYS = frozenset(("viz", "vis", "visualization", "visualisation", "overlay", "overlays"))
_OTHER_WIDTHS = re.compile("[\u3000\uff00-\uffef]")
_CASE_MATTERS = 2  # In names of up to this many letters, as with the letters themselves and with genotypes.
_ZEROS = str.maketrans("123456789", "000000000")
Answer = TypeVar("Answer")
_GLUED = re.compile(
    f"^({'|'.join(sorted(SPLITS.keys() - {'tr', 'ts', 'te'}))})({'|'.join(sorted(MASKS | IMAGES | FILLERS))})$"
)
_WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+|\d+")
_SHARD_END = re.compile(r"(-[0-9a-f]{16})?\.(tar|zip|parquet)$", re.IGNORECASE)


def words(name: str) -> list[str]:
    """ "trainannot", "TrainAnnot" and "train_annot.zip" are all ["train", "annot"]."""
    found = [word.lower() for word in _WORD.findall(_SHARD_END.sub("", name).replace("leftImg", "leftimg"))]
    return [part for word in found for part in _GLUED.split(word) if part]


def _whatever_its_numbers(question: Callable[[str], Answer]) -> Callable[[str], Answer]:
    """Asked once for study1 to study100000."""
    cached = functools.lru_cache(4096)(question)
    return functools.wraps(question)(lambda name: cached(name.translate(_ZEROS)))


def word_spans(name: str) -> list[tuple[int, int, list[str]]]:
    """Where each word of a name starts and ends, with the words that it is glued from."""
    return [(*match.span(), words(match[0])) for match in _WORD.finditer(name)]


@_whatever_its_numbers
def split_of(name: str) -> tuple[Role, tuple[str, ...]] | None:
    """The part of a data set that a name speaks of, and the name's other telling words."""
    said = words(name)
    if not (roles := [SPLITS[word] for word in said if word in SPLITS]):
        return None
    return min(roles), tuple(w for w in said if not (w in SPLITS or w in IMAGES or w in FILLERS or w.isdigit()))


@_whatever_its_numbers
def says_mask(name: str) -> bool:
    return not MASKS.isdisjoint(words(name))


@_whatever_its_numbers
def says_overlay(name: str) -> bool:
    """Whether a name ends like that of pictures with their masks drawn over them."""
    return not _OVERLAYS.isdisjoint(words(name)[-1:])


@_whatever_its_numbers
def says_images(name: str) -> bool:
    """Whether a name says only that there are images, as "Imgs" and "train_images" do."""
    said = words(name)
    return not IMAGES.isdisjoint(said) and all(w in IMAGES or w in SPLITS or w in FILLERS or w.isdigit() for w in said)


def is_shard(name: str) -> bool:
    return bool(_SHARD_END.search(name))


def stem(file: str) -> str:
    """A file's name without an image's extension. Any other dot is part of the name, as in a DICOM identifier."""
    return file.rpartition(".")[0] if file.lower().endswith(IMAGE_SUFFIXES) else file


def folded(name: str) -> str:
    """Equal for names that differ only in case or in the width of their characters."""
    narrow = unicodedata.normalize(
        "NFC", _OTHER_WIDTHS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), name)
    )
    return narrow if len(narrow) <= _CASE_MATTERS else narrow.casefold()
