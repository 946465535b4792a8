import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cute_py.emit import cache

KEY = cache.make_key("source", "sm_90a")
PARTS = [b"\0cubin", b"", b"log"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_PY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_round_trip_is_private(folder):
    assert cache.load(KEY) is None
    cache.store(KEY, PARTS)
    assert cache.load(KEY) == PARTS
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)
    assert cache.load(KEY) is None


def test_keys_keep_their_inputs_apart():
    assert len({cache.make_key(*texts) for texts in (["ab"], ["a", "b"], ["ab", ""])}) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"x",
        lambda data: data.replace(b"cubin", b"cabin"),
        lambda data: data.replace(b"cache 1", b"cache 0"),
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    cache.store(KEY, PARTS)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.load(KEY) is None
    cache.store(KEY, PARTS)
    assert cache.load(KEY) == PARTS


def test_another_format_has_entries_of_its_own_and_they_are_evicted_too(folder, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(cache, "_FORMAT", b"cute_py cache 2\n")
        theirs = cache.make_key("source", "sm_90a")
        cache.store(theirs, [bytes(1000)])
    assert cache.load(KEY) is None and cache.load(theirs) is None
    cache.store(KEY, PARTS)
    assert {path.stem for path in folder.iterdir()} == {KEY, theirs}
    os.utime(folder / f"{theirs}.entry", (0, 0))
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    cache.store(KEY, PARTS)
    assert [path.stem for path in folder.iterdir()] == [KEY]


@pytest.mark.parametrize(
    ("chosen", "parent"), [("/fast", "/fast"), ("", "/home/a/.cache"), ("b", "/home/a/.cache")]
)
def test_only_an_absolute_xdg_directory_counts(monkeypatch, chosen, parent):
    monkeypatch.delenv("CUTE_PY_CACHE_DIR")
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("XDG_CACHE_HOME", chosen)
    assert cache.directory() == Path(parent, "cute_py")


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.store(KEY, PARTS)
    other = cache.make_key("other")
    (folder / f"{KEY}.entry").rename(folder / f"{other}.entry")
    assert cache.load(other) is None


def test_bypass(folder, monkeypatch):
    cache.store(KEY, PARTS)
    monkeypatch.setenv("CUTE_PY_NO_CACHE", "1")
    cache.store(cache.make_key("other"), PARTS)
    assert cache.load(KEY) is None and len(list(folder.iterdir())) == 1


def test_a_removed_or_impossible_directory(folder):
    cache.store(KEY, PARTS)
    shutil.rmtree(folder)
    cache.store(KEY, PARTS)
    assert cache.load(KEY) == PARTS
    shutil.rmtree(folder)
    folder.write_text("a file is in the way")
    cache.store(KEY, PARTS)
    assert cache.load(KEY) is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_cannot_be_written(folder, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    cache.store(KEY, PARTS)
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    cache.store(cache.make_key("other"), PARTS)
    assert cache.load(KEY) == PARTS and len(list(folder.iterdir())) == 1


def test_the_least_recently_used_entry_is_evicted(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    used, unused, new = map(cache.make_key, "abc")
    for time, key in enumerate((used, unused)):
        cache.store(key, [bytes(1000)])
        os.utime(folder / f"{key}.entry", (time, time))
    (folder / "notes.txt").write_bytes(bytes(5000))
    cache.load(used)
    cache.store(new, [bytes(1000)])
    assert {path.stem for path in folder.iterdir()} == {used, new, "notes"}


def test_eight_processes_on_one_key(folder):
    program = f"""
from cute_py.emit import cache
for _ in range(20):
    cache.store({KEY!r}, [bytes(100_000)])
    assert cache.load({KEY!r}) == [bytes(100_000)]
"""
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen([sys.executable, "-c", program], cwd=root) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert [path.stem for path in folder.iterdir()] == [KEY]


@pytest.mark.parametrize("fault", ["group", "everyone", "owner"])
def test_a_directory_that_others_control_is_neither_read_nor_written(folder, monkeypatch, fault):
    cache.store(KEY, PARTS)
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        folder.chmod(0o770 if fault == "group" else 0o1777)
    with pytest.warns(RuntimeWarning, match="not cached.*CUTE_PY_CACHE_DIR"):
        assert cache.load(KEY) is None
    cache.store(cache.make_key("other"), PARTS)
    assert [path.stem for path in folder.iterdir()] == [KEY]


def test_the_draft_of_a_killed_process_is_evicted(folder, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(os, "replace", lambda *paths: None)
        killed.setattr(Path, "unlink", lambda *path, **options: None)
        cache.store(cache.make_key("other"), [bytes(1000)])
    (draft,) = folder.iterdir()
    os.utime(draft, (0, 0))
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    cache.store(KEY, PARTS)
    assert [path.stem for path in folder.iterdir()] == [KEY]
