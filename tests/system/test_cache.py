"""The cache gives back what was put, or nothing."""

import multiprocessing
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tutee.system import cache
from tutee.system.cache import Entry

PAGE = 2**15


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TUTEE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("size", [0, 1, PAGE - 1, PAGE, PAGE + 1, 3 * PAGE])
def test_a_value_and_its_parts_come_back(size):
    value = np.random.default_rng(0).bytes(size)
    entry = Entry("test-1", "key")
    assert entry.get() is None
    entry.put(value)
    assert entry.get() == value
    assert os.path.getsize(entry.file) == cache.file_bytes(size)
    for start in (0, size // 2, size):
        assert entry.get_part(start, size - start) == value[start:]
    assert entry.get_part(1, size) is None


def test_every_kind_of_damage_is_noticed():
    entry = Entry("test-1", "key")
    other = Entry("test-1", "other")
    entry.put(bytes(2 * PAGE + 5))
    other.put(bytes(2 * PAGE + 5))
    whole = Path(entry.file).read_bytes()
    flipped = [whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :] for place in (0, PAGE, len(whole) - 1)]
    cut = [whole[:size] for size in (0, 3, 4, PAGE + 4, PAGE + 6, len(whole) - 1)]
    for damaged in (*flipped, *cut, whole + b"\0", bytes(len(whole)), Path(other.file).read_bytes()):
        Path(entry.file).write_bytes(damaged)
        assert entry.get() is None
        assert not entry.is_intact()


def test_arrays_come_back_and_the_first_can_be_mapped():
    arrays = [np.arange(60_000, dtype=np.uint16).reshape(200, 300), np.empty((0, 2)), np.float32([1.5])]
    entry = Entry("test-1", "key")
    entry.put_arrays(*arrays)
    for found, expected in zip(entry.get_arrays(), arrays, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(entry.mapped_array()[5:7], arrays[0][5:7])


def test_nothing_is_unpickled():
    entry = Entry("test-1", "key")
    entry.write(lambda file: np.save(file, np.array([{}])))
    assert entry.get_arrays() is None


def test_a_cache_that_cannot_be_written_holds_nothing(folder):
    folder.write_text("a file in the folder's place")
    with Entry("test-1", b"a").lock():
        cache.put_many("test-1", {b"a": b"1"})
    assert cache.get_many("test-1", [b"a"]) == {}
    assert cache.free_bytes() == 0


def test_a_failed_write_leaves_the_old_value_and_no_draft(folder):
    def fill_the_disk(file):
        file.write(b"half")
        raise OSError("no space left")

    entry = Entry("test-1", "key")
    entry.put(b"old")
    with pytest.raises(OSError, match="no space"):
        entry.write(fill_the_disk)
    assert entry.get() == b"old"
    assert len([path for path in folder.rglob("*") if path.is_file()]) == 1


def test_the_cache_may_be_deleted_while_in_use(folder):
    cache.put_many("test-1", {b"a": b"1"})
    shutil.rmtree(folder)
    cache.put_many("test-1", {b"b": b"2"})
    assert cache.get_many("test-1", [b"a", b"b"]) == {b"b": b"2"}


def write_and_read(byte):
    entry = Entry("test-1", "shared")
    for _ in range(50):
        entry.put(bytes([byte]) * 100_000)
        assert len(set(entry.get())) == 1


@pytest.mark.skipif(os.name == "nt", reason="needs fork")
def test_processes_that_write_one_entry_at_once_always_read_a_whole_value():
    processes = [multiprocessing.get_context("fork").Process(target=write_and_read, args=(n,)) for n in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
