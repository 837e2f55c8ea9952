import errno
import multiprocessing
import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from taskzoo.errors import DataError, UserError
from taskzoo.io import cache

PIXELS = np.arange(300 * 100 * 3, dtype=np.uint16).reshape(300, 100, 3)  # 180 kB, so it is mapped


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("TASKZOO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "FREE_BYTES_KEPT", 1000)
    (tmp_path / "a.png").write_bytes(b"one")
    return tmp_path / "a.png"


def is_hit(source, tag="pixels", array=PIXELS):
    calls = []
    result = cache.cached_array([source], tag, lambda: calls.append(1) or array)
    assert result.dtype == array.dtype and result.shape == array.shape and not result.flags.writeable
    np.testing.assert_array_equal(result, array)
    return not calls


def entries():
    return list((cache.cache_folder() / "arrays").iterdir())


def age(paths):
    for path in paths:
        os.utime(path, (time.time() - 2 * cache.IN_USE_SECONDS,) * 2)


@pytest.mark.parametrize(
    "array", [PIXELS, PIXELS[::-7, ::2] / 3, PIXELS[:1, :1] > 1, PIXELS[:0], np.array(2)]
)
def test_an_array_is_computed_once_per_tag(source, array):
    assert [is_hit(source, tag, array) for tag in "aabb"] == [False, True, False, True]
    assert array.flags.writeable


def test_a_file_replaced_with_the_same_size_and_date_is_noticed(source):
    is_hit(source)
    before = source.stat()
    time.sleep(0.02)
    source.write_bytes(b"two")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_hit(source)
    source.unlink()
    with pytest.raises(DataError, match="does not exist"):
        is_hit(source)


@pytest.mark.parametrize("length", [0, 10, 256, 100_000])
def test_a_cut_off_entry_is_made_again(source, length):
    is_hit(source)
    os.truncate(entries()[0], length)
    assert [is_hit(source), is_hit(source)] == [False, True]


def test_the_entry_unused_longest_makes_room(source, monkeypatch):
    monkeypatch.setenv("TASKZOO_CACHE_GB", "0.0004")
    is_hit(source, "old"), is_hit(source, "used")
    leftover = cache.cache_folder() / "arrays" / ".killed.0123abcd.partial.array"
    leftover.touch()
    age(entries())
    assert is_hit(source, "used") and not is_hit(source, "new")
    assert len(entries()) == 2 and not leftover.exists()
    assert is_hit(source, "used") and is_hit(source, "new")


def test_data_larger_than_the_cache_keeps_its_share_and_says_so_once(source, monkeypatch, caplog):
    monkeypatch.setenv("TASKZOO_CACHE_GB", "0.0004")
    assert [is_hit(source, tag) for tag in "abcdabcd"] == [False] * 4 + [True, True, False, False]
    assert sum(entry.stat().st_size for entry in entries()) <= 400_000
    assert caplog.text.count("Going on without it") == 1


@pytest.mark.parametrize("fault", ["not a folder", "nearly full", "write fails"])
def test_a_cache_that_cannot_be_written_is_said_once(fault, source, monkeypatch, caplog):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "not a folder":
        cache.cache_folder().touch()
    elif fault == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=999))
    else:
        monkeypatch.setattr(os, "fsync", no_space)
    monkeypatch.setattr(cache, "RECOUNT_SECONDS", 0)
    assert not any(is_hit(source) for _ in range(3))
    assert caplog.text.count("TASKZOO_CACHE_DIR") == 1
    assert fault == "not a folder" or not entries()


def test_hits_leave_no_file_open_or_mapped(source):
    process = psutil.Process()
    before = process.num_fds()
    assert sum(is_hit(source, str(index % 20)) for index in range(100)) == 80
    assert process.num_fds() <= before
    assert not any(region.path.endswith(cache.SUFFIX) for region in process.memory_maps())


def test_workers_may_race(source):
    def work():
        for index in range(20):
            is_hit(source, str(index), PIXELS + index)

    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    assert len(entries()) == 20


def test_settings(source, monkeypatch, tmp_path):
    monkeypatch.setenv("TASKZOO_CACHE_GB", "lots")
    with pytest.raises(UserError, match="TASKZOO_CACHE_GB=lots"):
        is_hit(source)
    monkeypatch.delenv("TASKZOO_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_folder() == tmp_path / "taskzoo"


def mode(path):
    return path.stat().st_mode & 0o777


def test_a_new_cache_is_private_also_after_it_was_deleted(source):
    for _ in range(2):
        assert not is_hit(source)
        (entry,) = entries()
        assert [mode(each) for each in (cache.cache_folder(), entry.parent, entry)] == [0o700, 0o700, 0o600]
        shutil.rmtree(cache.cache_folder())


def test_reading_closes_an_open_cache_but_not_the_disk_that_it_is_on(source):
    assert not is_hit(source)
    for folder in (cache.cache_folder(), arrays := entries()[0].parent):
        folder.chmod(0o755)
    cache._arrays_in.cache_clear()  # as in a new process
    assert is_hit(source)
    assert (mode(cache.cache_folder()), mode(arrays)) == (0o755, 0o700)


def test_another_users_folder_is_not_used(source, monkeypatch):
    theirs = cache.private_folder("digests")
    monkeypatch.setattr(os, "getuid", lambda: theirs.stat().st_uid + 1)
    ours = cache.private_folder("digests")
    assert ours != theirs and ours.parent == theirs.parent and mode(ours) == 0o700
