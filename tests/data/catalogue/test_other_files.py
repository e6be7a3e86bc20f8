"""The files that are left out."""

import pytest

import tutee
from tests.data.catalogue.support import CASES, notices_of, opened, write_pictures, write_tree
from tutee.config.settings import Reading
from tutee.data.catalogue.split import open_split


def test_a_folder_with_a_compressed_archive_gets_the_archives_advice():
    with pytest.raises(tutee.InputError, match="decompress it"):
        opened(CASES / "l_tar_gz/data")


@pytest.mark.parametrize(
    ("pattern", "left"),
    [("b", 6), ("*.jpg", 6), ("a/1.*", 8), ("**/1.png", 7), ("data/b/*", 6), ("none", 9), ("bad.csv", 8)],
)
def test_exclude(tmp_path, monkeypatch, pattern, left):
    monkeypatch.chdir(write_tree(tmp_path, "data/a/#.png data/b/#.jpg data/c/#.png"))
    (tmp_path / "bad.csv").write_text("path,reason\ndata/c/2.png,blurred\n")
    split = opened("data", exclude=pattern)
    assert len(split.train) == len(open_split(Reading.of(split.settings)).train) == left
    assert ("matches no image" in notices_of("data", exclude=pattern)) == (left == 9)


@pytest.mark.parametrize("figure", ["overview.png", "assets/overview.png"])
def test_a_readmes_figure_is_not_data_but_its_example_is(tmp_path, figure):
    write_pictures(tmp_path, f"cat/#.png dog/#.png {figure}")
    (tmp_path / "README.md").write_text(f"![all]({figure})\n![one](cat/0.png)\n")
    found = tutee.check(tmp_path, workers=0)
    assert (found["images"], found["classes"]) == (6, {"cat": 3, "dog": 3})
    assert found["left_out"][0] == {"reason": "as figures of a README", "count": 1, "example": str(tmp_path / figure)}
