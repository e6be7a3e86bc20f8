"""MVTec AD: train/good, test/KIND, and the masks of the defects in ground_truth/KIND."""

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.readers.reading import Reading


def read(catalogue: Catalogue, masks: Reading) -> Reading | None:
    """One object's labels are the kinds of defect. With several objects, those are the classes."""
    folders = {batch.folder for batch in catalogue.batches if not catalogue.roots[batch.root].listed}
    tops = {folder[:-2] for folder in folders if folder[-2:] == ("train", "good")}
    if not any(folder[-2:-1] == ("ground_truth",) and folder[:-2] in tops for folder in folders):
        return None
    if len(tops) == 1:
        by_kind = catalogue.pictures & catalogue.within(lambda batch: batch.folder[-2:-1] in (("train",), ("test",)))
        masks.labels = {number: catalogue.batch(number).folder[-1] for number in np.flatnonzero(by_kind).tolist()}
    return masks
