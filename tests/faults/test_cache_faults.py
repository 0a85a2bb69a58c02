"""The disk cache in bad company. Damaged entries are in `runtime/test_executable.py`."""

import errno
import os
import stat
from dataclasses import replace

import numpy as np
import pytest
from numpy_harness import run_python

import axloom
from axloom import pipeline
from axloom.runtime import cache
from axloom.runtime.cache import cache_key, cached
from axloom.runtime.cpu import code
from axloom.runtime.cpu.machines import host_target
from axloom.targets.cpu import passes as cpu

KEY = cache_key("entry")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_only_its_user_can_read_or_write_it(folder):
    previous = os.umask(0)
    try:
        cached(KEY, lambda: b"code")
    finally:
        os.umask(previous)
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]


def give_away(path, monkeypatch):
    """Only root can change an owner, so this changes what is reported of the file."""
    inode = path.stat().st_ino

    def disowning(original):
        def report(*args, **kwargs):
            status = original(*args, **kwargs)
            fields = [*status[:4], status.st_uid + 1, *status[5:]]
            return os.stat_result(fields) if status.st_ino == inode else status

        return report

    for name in ("stat", "fstat"):
        monkeypatch.setattr(os, name, disowning(getattr(os, name)))


EXPOSURES = {
    "group": lambda path, _: path.chmod(0o770),
    "world": lambda path, _: path.chmod(0o707),
    "owner": give_away,
}


@pytest.mark.parametrize("expose", EXPOSURES.values(), ids=EXPOSURES)
@pytest.mark.parametrize("part", ["folder", "entry"])
def test_what_another_user_could_have_written_is_not_loaded(folder, monkeypatch, part, expose):
    cached(KEY, lambda: b"theirs")
    expose(folder if part == "folder" else folder / f"{KEY}.bin", monkeypatch)
    assert cached(KEY, lambda: b"ours") == b"ours"
    assert cached(KEY, lambda: b"compiled again") == b"ours"


def test_nothing_is_cached_if_the_users_own_subfolder_is_shared_too(folder):
    own = folder / f"axloom-user-{os.geteuid()}"
    own.mkdir(parents=True)
    for path in (folder, own):
        path.chmod(0o777)
    assert [cached(KEY, lambda made=made: made) for made in (b"1", b"2")] == [b"1", b"2"]
    assert not list(own.iterdir())


@pytest.mark.parametrize("kind", ["link", "pipe", "folder"])
def test_an_entry_that_is_no_plain_file_is_not_read(folder, kind):
    cached(KEY, lambda: b"old")
    entry = folder / f"{KEY}.bin"
    moved = entry.rename(folder.parent / "moved")
    {"link": lambda p: p.symlink_to(moved), "pipe": os.mkfifo, "folder": os.mkdir}[kind](entry)
    assert cached(KEY, lambda: b"new") == b"new"


@pytest.mark.parametrize("change", ["nothing", "cpu", "features", "version"])
def test_code_of_another_cpu_or_version_is_not_used(monkeypatch, change):
    def compilations():
        made, original = [], cpu.compile_object
        with monkeypatch.context() as patch:
            patch.setattr(code, "_loaded", {})
            here = host_target(1)
            patch.setattr(cpu, "compile_object", lambda s, _: made.append(s) or original(s, here))
            assert axloom.jit(lambda x: x * 3, strict=True)(np.ones(5)).sum() == 15
        return len(made)

    assert compilations() == 1
    if change == "version":
        monkeypatch.setattr(cache, "_compiler_digest", lambda: "another")
    elif change != "nothing":
        other = {change: getattr(host_target(1), change) + ",other"}
        monkeypatch.setattr(pipeline, "host_target", lambda n: replace(host_target(n), **other))
    assert compilations() == (change != "nothing")


@pytest.mark.parametrize("name", ["passes.py", "prelude.cuh"])
def test_a_change_to_any_source_of_a_program_changes_the_keys(monkeypatch, tmp_path, name):
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "runtime" / "cache.py"))
    digests = set()
    for text in ("old", "new"):
        (tmp_path / name).write_text(text)
        digests.add(cache._compiler_digest.__wrapped__())
    assert len(digests) == 2


def test_a_read_only_folder_still_gives_what_it_has(folder, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    cached(KEY, lambda: b"old")
    # Permission bits would not stop root.
    really_open = os.open
    monkeypatch.setattr(
        os, "open", lambda p, f, *a: (refuse if f & os.O_CREAT else really_open)(p, f)
    )
    for name in ("utime", "mkdir", "unlink", "replace"):
        monkeypatch.setattr(os, name, refuse)
    assert cached(KEY, lambda: b"new") == b"old"
    assert cached(cache_key("other"), lambda: b"new") == b"new"
    assert len(list(folder.iterdir())) == 1


def test_a_write_that_runs_out_of_room_leaves_nothing_behind(folder):
    script = """
import resource, axloom, numpy as np
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
print(axloom.jit(lambda x: x * 3, strict=True)(np.arange(3)))
"""
    assert run_python("-B", "-c", script) == "[0 3 6]"
    assert not list(folder.iterdir())


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    cap, sweeps, evict = 1 << 20, [], cache._evict_down_to
    monkeypatch.setattr(cache, "_MOST_BYTES", cap)
    monkeypatch.setattr(cache, "_evict_down_to", lambda *args: sweeps.append(evict(*args)))
    cached(KEY, lambda: b"in use")
    (users := folder / "weights.bin").write_bytes(b"not the cache's")
    names = [f"{number:064x}" for number in range(600)]
    for age, name in enumerate(names):
        cached(name, lambda: bytes(4000))
        os.utime(folder / f"{name}.bin", (age, age))
        if age == 0:
            for path in (users, folder / f"{KEY}.bin"):
                os.utime(path, (0, 0))
        assert cached(KEY, lambda: b"evicted") == b"in use"
        assert len(os.listdir(folder)) * 4096 <= cap
    kept = [name for name in names if (folder / f"{name}.bin").exists()]
    assert len(kept) > 150 and kept == names[-len(kept) :]
    assert users.exists()
    assert len(sweeps) < len(names) / 3


def test_eight_processes_fill_one_cache_at_once(folder):
    script = """
import multiprocessing, axloom, numpy as np
from axloom import pipeline
from axloom.targets.cpu import passes as cpu
from axloom.frontend.numpy import jitted

context = multiprocessing.get_context("fork")
together = context.Barrier(8)

def fill():
    for n in range(2, 6):
        assert axloom.jit(lambda x: (x * 3).sum(), strict=True)(np.ones(n)) == 3 * n

workers = [context.Process(target=lambda: (together.wait(), fill())) for _ in range(8)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
cpu.compile_object = None  # Everything must now come from the disk.
fill()
print({worker.exitcode for worker in workers})
"""
    assert run_python("-c", script) == "{0}"
    assert {path.suffix for path in folder.iterdir()} == {".bin"}
