"""`tutee search`."""

import shutil

import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

import tutee
from tests.pictures import picture, read_rows, save
from tests.support import teacher_folder
from tests.videos import write_video
from tutee.cli.main import run as run_command
from tutee.features import stored


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_USUAL_CHUNK", 8)
    random = np.random.default_rng(0)
    for number in range(60):
        save(tmp_path / "data" / f"{number}.png", picture(random))
    for name in "ab":
        save(tmp_path / f"{name}.png", picture(random))
    return tmp_path / "data"


def search(data, like, **options):
    return tutee.search(teacher_folder("vit"), data, like, quiet=True, workers=0, **options)


def assert_as_scikit_learn(found, data, examples, top=20):
    bank, queries = (tutee.embed(teacher_folder("vit"), images, quiet=True) for images in (data, examples))
    exact = NearestNeighbors(n_neighbors=top, metric="cosine", algorithm="brute").fit(bank["embeddings"].astype(float))
    distances, rows = exact.kneighbors(queries["embeddings"].astype(float))
    nearest_first = rows.ravel()[distances.ravel().argsort()]
    assert found["paths"] == [bank["paths"][row] for row in dict.fromkeys(nearest_first)][:top]
    assert found["similarities"][0] == pytest.approx(1 - distances.min(), abs=1e-6)


def test_the_neighbours_are_exact_for_one_example_and_for_several(data):
    examples = [data.with_name("a.png"), data.with_name("b.png")]
    assert_as_scikit_learn(search(data, examples[0]), data, examples[:1])
    assert_as_scikit_learn(search(data, examples, top=7), data, examples, 7)
    assert len(search(data, examples, top=1000)["paths"]) == 60


def test_only_new_and_changed_files_are_embedded_again(data):
    example = data.with_name("a.png")
    first, second = search(data, example), search(data, example)
    assert (first["embedded"], second["embedded"]) == (60, 0)
    assert first["similarities"] == second["similarities"]

    shutil.copyfile(example, data / "31.png")
    third = search(data, example)
    assert (third["embedded"], third["paths"][0]) == (1, str(data / "31.png"))

    (data / "31.png").unlink()
    shutil.copyfile(example, data / "new.png")
    (data / "broken.png").write_bytes(b"nothing")
    fourth = search(data, example)
    assert fourth["embedded"] < 30
    assert fourth["skipped_files"] == [str(data / "broken.png")]
    assert_as_scikit_learn(fourth, data, [example])
    assert search(data, example, image_size=48)["embedded"] == 60


def test_the_table_and_the_page(data, tmp_path):
    hostile = data / "<b>=1.png"
    shutil.copyfile(data.with_name("a.png"), hostile)
    for out in ("found.csv", "found.html"):
        arguments = ["search", teacher_folder("vit"), data, "--like", hostile, "--top", 5, "--out", tmp_path / out]
        assert run_command(list(map(str, arguments))) == 0
    rows = read_rows(tmp_path / "found.csv")
    assert [list(row) for row in rows] == [["path", "similarity"]] * 5
    assert (rows[0]["path"], float(rows[0]["similarity"])) == (str(hostile), pytest.approx(1))
    page = (tmp_path / "found.html").read_text()
    assert page.count("<img ") == 6
    assert "<b>=1" not in page


def test_a_frame_is_an_example_too(data):
    frame = f"{write_video(data / 'clip.mp4')}#1500ms"
    assert search(data, frame)["paths"][0] == frame


@pytest.mark.parametrize(
    ("like", "options", "reason"),
    [
        ("absent.png", {}, "does not exist"),
        ("broken.png", {}, "the example .* cannot be used"),
        ("a.png", {"top": 0}, "at least 1"),
        ("a.png", {"out": "found.txt"}, "must end in"),
    ],
)
def test_bad_input_is_refused(like, options, reason, data):
    data.with_name("broken.png").write_bytes(b"nothing")
    with pytest.raises(tutee.InputError, match=reason):
        search(data, data.with_name(like), **options)
