"""MVTec AD: train/good, test/KIND, and the masks of the defects in ground_truth/KIND."""

from dataclasses import replace

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import FileSet, numbers_of
from tutee.data.readers.result import ReaderResult


def _is_kind_of_defect(files: FileSet) -> bool:
    return files.folder[-2:-1] in (("train",), ("test",))


def read(catalogue: Catalogue, found: ReaderResult) -> ReaderResult | None:
    """Label one object's pictures by their kind of defect. With several objects, those are the classes."""
    folders = {files.folder for files in catalogue.file_sets if not catalogue.is_listed(files)}
    objects = {folder[:-2] for folder in folders if folder[-2:] == ("train", "good")}
    with_ground_truth = {folder[:-2] for folder in folders if folder[-2:-1] == ("ground_truth",)}
    if objects.isdisjoint(with_ground_truth):
        return None
    if len(objects) > 1:
        return found

    pictures = catalogue.pictures & catalogue.where(_is_kind_of_defect)
    return replace(found, labels={number: catalogue.file_set(number).folder[-1] for number in numbers_of(pictures)})
