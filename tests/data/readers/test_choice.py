"""Adding a reader, and choosing among the readers."""

import logging
from dataclasses import replace
from pathlib import Path

from tests.data.catalogue.support import labels, notices_of, opened, write_table, write_tree
from tutee.data.readers import READERS

logger = logging.getLogger("tutee.data.readers.sidecars")


def read_sidecars(catalogue, found):
    """A toy layout, in which 0.jpg has its class in 0.txt."""
    logger.info("The sidecars were tried.")
    files = {number: Path(catalogue.source.path(number)).with_suffix(".txt") for number in range(len(catalogue))}
    if not all(file.exists() for file in files.values()):
        return None
    classes = {number: file.read_text() for number, file in files.items()}
    return replace(found, labels=classes, documents=set(map(str, files.values())))


def test_a_new_layout_is_one_function_and_one_line(tmp_path, monkeypatch):
    monkeypatch.setitem(READERS, "sidecars", read_sidecars)
    write_tree(tmp_path, "#.jpg")
    for number, name in enumerate("aba"):
        write_table(tmp_path, name, f"{number}.txt")

    split = opened(tmp_path)
    assert split.catalogue.reader == "sidecars"
    assert labels(split.train) == {"0.jpg": "a", "1.jpg": "b", "2.jpg": "a"}
    assert "The sidecars were tried." in notices_of(tmp_path)


def test_a_reader_that_does_not_know_the_files_is_silent(tmp_path, monkeypatch):
    monkeypatch.setitem(READERS, "sidecars", read_sidecars)
    assert "sidecars" not in notices_of(write_tree(tmp_path, "#.jpg"))


def test_mask_files_are_mentioned_only_if_the_winner_uses_them(tmp_path):
    write_tree(tmp_path, "images/#.jpg M:masks/#.png")
    assert "3 masks belong to 3 pictures" in notices_of(tmp_path)

    notices = notices_of(tmp_path, layout="class-folders", masks=tmp_path / "masks")
    assert "masks belong to" not in notices
