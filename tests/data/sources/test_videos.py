"""Videos as data."""

import av
import cv2
import numpy as np
import pytest

import tutee
from tests.pictures import read_rows, save, write_rows
from tests.support import open_source, pretrain, teacher_folder, tiny
from tests.videos import frame_pixels, number_in, write_video
from tutee.system.migrations import SETTINGS

QUIET = {"quiet": True, "workers": 0}


def frames_of(source, order=None):
    numbers = range(len(source)) if order is None else order
    return {source.index.name(number): number_in(source.read(number).pixels) for number in numbers}


def table_of(data, tmp_path, **options):
    result = tutee.check(data, table=tmp_path / "table.csv", overwrite=True, **QUIET, **options)
    return read_rows(tmp_path / "table.csv"), " ".join(result["warnings"])


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.MOV", "libx264"),
        ("a.mkv", "libx264"),
        ("a.webm", "libvpx-vp9"),
        ("a.avi", "mpeg4"),
        ("a.avi", "mjpeg"),
        ("a.avi", "libx264"),
    ],
)
def test_each_frame_is_the_one_at_its_time_in_any_order(name, codec, tmp_path):
    write_video(tmp_path / name, codec=codec)
    expected = {f"{name}#{500 * step}ms": 5 * step for step in range(8)}
    source = open_source([tmp_path])
    assert frames_of(source) == expected
    for _ in ("decoded", "cached"):
        assert frames_of(source, [7, 2, 3, 0, 6, 1, 5, 4]) == expected
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_the_pixels_are_those_of_another_decoder(tmp_path):
    file = write_video(tmp_path / "a.mp4", tint=(90, 20, 0))
    capture = cv2.VideoCapture(str(file))
    theirs = [capture.read()[1][..., ::-1] for _ in range(40)]
    source = open_source([file])
    for number in range(len(source)):
        assert np.abs(source.read(number).pixels.astype(int) - theirs[5 * number]).max() <= 2


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_phone_s_rotation_is_applied(turns, tmp_path):
    file = write_video(tmp_path / "a.mp4", rotation=90 * turns)
    pixels = open_source([file]).read(1).pixels
    assert np.abs(pixels.astype(int) - np.rot90(frame_pixels(5), turns)).mean() < 3


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_is_sampled_by_time(name, tmp_path):
    write_video(tmp_path / name, times=[0, 20, 40, 60, 520, 540, 2300, 2310, 2500])
    expected = {f"{name}#0ms": 0, f"{name}#520ms": 4, f"{name}#2300ms": 6, f"{name}#2500ms": 8}
    assert frames_of(open_source([tmp_path])) == expected


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mjpeg")])
def test_a_cut_video_is_named_and_its_good_frames_are_used(name, codec, tmp_path):
    file = write_video(tmp_path / "data" / name, frames=200, codec=codec)
    rows, notices = table_of(file.parent, tmp_path)
    assert len(rows) == 40
    assert "good" not in notices

    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    rows, notices = table_of(file.parent, tmp_path)
    assert 10 < len(rows) < 35
    assert f"{name} is cut off" in notices
    assert f"of which {len(rows)} are used" in notices
    assert list(frames_of(open_source([file])).values()) == list(range(0, 5 * len(rows), 5))


def test_frames_that_damage_has_spoilt_are_left_out(tmp_path):
    file = write_video(tmp_path / "data/a.mp4", frames=100, key_every=25)
    with av.open(str(file)) as container:
        packet = [packet for packet in container.demux() if packet.is_keyframe][1]
        start, size = packet.pos, packet.size
    content = bytearray(file.read_bytes())
    content[start : start + size] = b"\xff" * size
    file.write_bytes(content)

    assert "a.mp4 is damaged" in table_of(file.parent, tmp_path)[1]
    frames = frames_of(open_source([file]))
    assert 10 <= len(frames) < 20
    assert all(name == f"a.mp4#{100 * number}ms" for name, number in frames.items())


@pytest.mark.parametrize("content", [b"", b"#EXTM3U\n#EXTINF:4,\ngood.mp4\n", b"ffconcat version 1.0\nfile good.mp4\n"])
def test_what_is_no_video_is_one_unreadable_file(content, tmp_path):
    write_video(tmp_path / "good.mp4")
    (tmp_path / "bad.mp4").write_bytes(content)
    result = tutee.embed(teacher_folder("vit"), tmp_path, **QUIET)
    assert result["images"] == 8
    assert result["skipped_files"] == [str(tmp_path / "bad.mp4")]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    root = tmp_path_factory.mktemp("clips")
    for number in range(12):
        random = np.random.default_rng(number)
        tint = np.roll((120, 0, 0), number % 2) + random.integers(0, 40, 3)
        name = ("red", "green")[number % 2]
        write_video(root / name / f"{name}_{number}.mp4", frames=20, tint=tint, scenery=random)
    save(root / "red/red_99.png", frame_pixels(0, (120, 0, 0)))
    return root


def test_a_video_is_one_group_and_its_table_is_valid_data(clips, tmp_path):
    rows, _ = table_of(clips, tmp_path, val=0.3)
    sides = {}
    for row in rows:
        sides.setdefault(row["path"].partition("#")[0], set()).add((row["split"], row["group"], row["label"]))
    assert len(rows) == 49
    assert all(len(side) == 1 for side in sides.values())
    assert {row["split"] for row in rows} == {"train", "val"}

    listed = (tmp_path / "table.csv").rename(tmp_path / "listed.csv")
    assert table_of(listed, tmp_path)[0][0].keys() <= rows[0].keys()
    assert [(row["path"], row["split"]) for row in read_rows(tmp_path / "table.csv")] == [
        (row["path"], row["split"]) for row in rows
    ]


@pytest.mark.parametrize("cell", ["{name}_{number}.mp4", "{name}/{name}_{number}.mp4", "{name}_{number}"])
def test_a_video_s_row_labels_all_of_its_frames(cell, clips, tmp_path):
    names = ["red", "green"] * 6
    rows = [
        {"video": cell.format(name=names[number], number=number), "label": "abc"[number % 3]} for number in range(12)
    ]
    found, _ = table_of(clips, tmp_path, labels=write_rows(tmp_path / "labels.csv", rows), exclude="*.png")
    assert len(found) == 48
    assert all(row["label"] == "abc"[int(row["path"].split("_")[-1].split(".")[0]) % 3] for row in found)


def test_lists_names_patterns_and_rates(clips, tmp_path):
    listed = write_rows(tmp_path / "list.csv", [{"path": file, "label": "x"} for file in clips.glob("red/*.mp4")])
    assert [row["label"] for row in table_of(listed, tmp_path)[0]] == ["x"] * 24
    assert len(table_of(clips, tmp_path, exclude=[str(listed), "green_1.mp4"])[0]) == 21
    assert {row["label"] for row in table_of(clips, tmp_path, labels="names")[0]} == {"red", "green"}
    assert len(table_of(clips, tmp_path, frame_rate=0.5)[0]) == 13
    assert len(table_of(clips, tmp_path, frame_rate=100)[0]) == 241
    assert len(table_of(clips, tmp_path, frame_rate=0)[0]) == 1


def test_the_verbs_give_a_row_for_each_frame(clips, tmp_path):
    pretrain(clips, tmp_path / "run", tiny("simclr", {"train.steps": 2, "runtime.workers": 1}))
    assert tutee.fit(teacher_folder("vit"), clips, tmp_path / "fit", val=0.3, **QUIET)["scores"]["accuracy"] > 0.9
    tutee.predict(tmp_path / "fit", clips, tmp_path / "answers.csv", **QUIET)
    tutee.embed(tmp_path / "run", clips, tmp_path / "features.csv", **QUIET)
    tutee.embed(tmp_path / "run", clips, tmp_path / "features.npz", **QUIET)

    for rows in map(read_rows, (tmp_path / "answers.csv", tmp_path / "features.csv")):
        assert len(rows) == 49
        assert [float(row["time"]) for row in rows[:5]] == [0, 0.5, 1, 1.5, 0]
        assert rows[1]["video"] == str(clips / "green/green_1.mp4")
        assert rows[-1]["video"] == rows[-1]["time"] == ""
    arrays = np.load(tmp_path / "features.npz")
    assert (arrays["videos"][1], arrays["times"][1]) == (str(clips / "green/green_1.mp4"), 0.5)


def test_a_run_that_passed_videos_over_still_does():
    stored = {"format": 3, "method": {"name": "dino"}, "data": {"dtype": "uint8"}}
    assert SETTINGS.upgrade(stored, "config.toml")["data"]["frame_rate"] == 0


@pytest.mark.parametrize("cells", [{"time": 1}, {"xmin": 1, "ymin": 1, "xmax": 9, "ymax": 9}])
def test_rows_about_a_moment_must_name_a_frame(cells, tmp_path):
    write_video(tmp_path / "data/a.mp4")
    whole = write_rows(tmp_path / "whole.csv", [{"path": "data/a.mp4", "label": "x", **cells}])
    for data, labels in ((whole, None), (tmp_path / "data", whole)):
        with pytest.raises(tutee.InputError, match=r"such as clip\.mp4#1500ms"):
            table_of(data, tmp_path, labels=labels)
    exact = write_rows(tmp_path / "exact.csv", [{"path": "data/a.mp4#1000ms", "label": "x", **cells}])
    rows, _ = table_of(tmp_path / "data", tmp_path, labels=exact)
    assert [row["label"] for row in rows] == ["", "", "x", *[""] * 5]


def test_a_live_photo_s_video_is_not_its_mask(tmp_path):
    for number in range(4):
        write_video(tmp_path / f"data/IMG_{number}.MOV")
        save(tmp_path / f"data/IMG_{number}.JPG", frame_pixels(number))
    assert len(table_of(tmp_path / "data", tmp_path)[0]) == 36


def test_a_palette_survives_a_seek(tmp_path):
    palette = np.full((256, 4), 255, np.uint8)
    palette[:, 1:] = np.arange(256)[::-1, None]
    with av.open(str(tmp_path / "a.avi"), "w") as container:
        stream = container.add_stream("rawvideo", rate=2, width=16, height=16, pix_fmt="pal8")
        for number in range(4):
            indices = np.full((16, 16), 10 * number, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray((indices, palette), format="pal8")))
    assert open_source([tmp_path]).read(2).pixels.mean() == 235
