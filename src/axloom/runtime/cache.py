"""Machine code on disk. A cache that cannot be read or written only costs time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("AXLOOM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "axloom")


def cache_key(*parts: object) -> str:
    """A name for what `parts` describe, as compiled by exactly this compiler."""
    return hashlib.sha256(repr((_compiler_digest(), parts)).encode()).hexdigest()


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """An entry is a checksum of its key and contents, then the contents."""
    path = cache_folder() / f"{key}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _checksum(key, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    contents = make()
    with contextlib.suppress(OSError):
        _write_atomically(path, _checksum(key, contents) + contents)
    return contents


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _write_atomically(path: Path, contents: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


@functools.cache
def _compiler_digest() -> str:
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
