"""Machine code on disk. A cache that cannot be read or written only costs time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

import llvmlite.binding

from axloom.runtime.private_files import private_folder, read_private, write_private

_MOST_BYTES = 256 << 20
_BLOCK_BYTES = 4096
_DIGEST_BYTES = hashlib.sha256().digest_size
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(bin|\w+\.partial)|failure-[0-9a-f]{16}\.py")
"""The folder may hold the user's files too, which are neither counted nor evicted."""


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
    """Listing a full folder takes longer than compiling, so the checksum draws lots for it.

    That sweeps once for each 1/64 of the cap written, by however many processes, and a sweep
    leaves a quarter free. The chance of filling that before the next is e^-16.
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
    versions = llvmlite.__version__, llvmlite.binding.llvm_version_info
    digest = hashlib.sha256(repr(versions).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
