"""Compiled programs and machine code on disk, in files that only this user can have written.

A cache that cannot be read or written only costs time, and a damaged entry is made again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite.binding

_MOST_BYTES = 256 << 20
_BLOCK_BYTES = 4096
_DIGEST_BYTES = hashlib.sha256().digest_size
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(bin|\w+\.partial)|failure-[0-9a-f]{16}\.py")
"""The folder may hold the user's files too, which are neither counted nor evicted."""
# Without O_NONBLOCK, opening a pipe would wait for a writer.
_READING = os.O_RDONLY | sum(getattr(os, n, 0) for n in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


def cache_folder() -> Path:
    if chosen := os.environ.get("AXLOOM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "axloom")


def cache_key(*parts: object) -> str:
    """A name for what `parts` describe, as compiled by exactly this compiler."""
    return hashlib.sha256(repr((_compiler_digest(), parts)).encode()).hexdigest()


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    contents = found(key)
    return keep(key, make()) if contents is None else contents


def found(key: str) -> bytes | None:
    """An entry is a checksum of its key and contents, then the contents."""
    with contextlib.suppress(OSError):
        path = private_folder(cache_folder()) / f"{key}.bin"
        stored = read_private(path)
        if stored[:_DIGEST_BYTES] == _checksum(key, stored[_DIGEST_BYTES:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return stored[_DIGEST_BYTES:]
    return None


def keep(key: str, contents: bytes) -> bytes:
    with contextlib.suppress(OSError):
        _store(private_folder(cache_folder()) / f"{key}.bin", _checksum(key, contents) + contents)
    return contents


def cache_entries() -> list[Path]:
    """The files that axloom has put in the cache."""
    with contextlib.suppress(OSError):
        folder = private_folder(cache_folder())
        return [folder / name for name in filter(_OWN_NAME.fullmatch, os.listdir(folder))]
    return []


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _store(path: Path, entry: bytes) -> None:
    """Listing a full folder takes longer than compiling, so only a random few writes sweep it.

    The checksum is the random number. On average there is one sweep for each 1/64 of the cap that
    is written, by however many processes, and a sweep leaves a quarter of the cap free. The chance
    of filling that quarter before the next sweep is e^-16.
    """
    if int.from_bytes(entry[:8]) % (_MOST_BYTES // 64) < _on_disk(len(entry)):
        _evict_down_to(_MOST_BYTES * 3 // 4, path.parent)
    write_private(path, entry)


def _evict_down_to(room: int, folder: Path) -> None:
    entries = []
    for name in filter(_OWN_NAME.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):  # Another process may be sweeping too.
            status = os.lstat(folder / name)
            entries.append((status.st_mtime_ns, _on_disk(status.st_size), name))
    for _, size, name in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(folder / name)


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK_BYTES


@functools.cache
def _compiler_digest() -> str:
    """Every process pays for this, so it avoids `pathlib`, which would double its time."""
    versions = llvmlite.__version__, llvmlite.binding.llvm_version_info
    digest = hashlib.sha256(repr(versions).encode())
    for folder, inner, names in os.walk(Path(__file__).parents[1]):
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        for name in sorted(name for name in names if name.endswith((".py", ".cuh"))):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()


def private_folder(wanted: Path) -> Path:
    """`wanted`, or a folder inside it if it is shared. Raises `OSError` if neither will do."""
    wanted.mkdir(mode=0o700, parents=True, exist_ok=True)
    if _is_private(wanted.stat()):
        return wanted
    own = wanted / f"axloom-user-{os.geteuid()}"
    own.mkdir(mode=0o700, exist_ok=True)
    if own.is_symlink() or not _is_private(own.lstat()):
        raise PermissionError(f"another user could write to {own}")
    return own


def read_private(path: Path) -> bytes:
    """The open file is checked, not the path, so that no other can be swapped in meanwhile."""
    with open(path, "rb", opener=lambda name, _: os.open(name, _READING)) as file:
        status = os.fstat(file.fileno())
        if not (stat.S_ISREG(status.st_mode) and _is_private(status)):
            raise PermissionError(f"another user could have written {path}")
        return file.read()


def write_private(path: Path, contents: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    descriptor, partial = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    if os.name != "posix":  # Windows reports neither owners nor these bits.
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
