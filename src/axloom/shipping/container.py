"""The safetensors file: weights as its tensors, everything else as its metadata."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import mmap
import os
import secrets
import stat
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from axloom.errors import ModelFileError
from axloom.ir.dtype import DType
from axloom.shipping import fields
from axloom.shipping.fields import expect, inside
from axloom.shipping.vocabulary import DTYPE_NAMES, DTYPES, VERSION, held_as

_VERSION, _CHECKSUM = "axloom.version", "axloom.sha256"
_INTERFACE, _WEIGHTS, _GRAPH = "axloom.interface", "axloom.weights", "axloom.graph.{}"


class Weight(NamedTuple):
    dtype: DType
    array: NDArray[Any]


@dataclass(frozen=True)
class Contents:
    interface: str
    graphs: Sequence[str]
    """JSON, as the interface is. Most runs find their plan in the cache, and parse no graph."""
    weights: Mapping[str, Weight]
    digest: str = ""
    """Of the texts, and so of the weights' checksums, once it is in a file."""
    check_unchanged: Callable[[], None] = lambda: None
    """Raises if the file that the weights are mapped from no longer holds them."""


def write(path: Path, contents: Contents, check: Callable[[Path], object]) -> None:
    """`path` changes only once the new file is whole, on disk, and has passed `check`."""
    arrays = {name: np.asarray(w.array, order="C") for name, w in contents.weights.items()}
    listed = {
        name: {
            "dtype": DTYPE_NAMES[dtype],
            "shape": array.shape,
            "crc32": zlib.crc32(arrays[name].data),
        }
        for name, (dtype, array) in contents.weights.items()
    }
    texts = {_INTERFACE: contents.interface, _WEIGHTS: compact_json(listed)}
    texts |= {_GRAPH.format(number): graph for number, graph in enumerate(contents.graphs)}
    metadata = {_VERSION: str(VERSION), _CHECKSUM: _digest(texts.values()), **texts}
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".axloom-{secrets.token_hex(8)}.partial")
    try:
        partial.touch(exist_ok=False)
        mode = stat.S_IMODE((path if path.exists() else partial).stat().st_mode)
        try:
            safetensors.numpy.save_file(arrays, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        with open(partial, "r+b") as file:
            os.fsync(file.fileno())
        check(partial)
        partial.chmod(mode)  # The library makes a file that only its owner can read.
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def read(path: Path) -> Contents:
    """The weights are read-only views of the mapped file."""
    before = os.stat(path)
    # Opening a pipe would wait for a writer.
    expect(stat.S_ISREG(before.st_mode), "it is not a regular file")
    try:
        return _read(path)
    except ModelFileError:
        # The library opens the path for itself, so a rename in between mixes two whole files.
        if os.path.samestat(before, os.stat(path)):
            raise
        return read(path)


def _read(path: Path) -> Contents:
    with open(path, "rb") as file:
        watch = _Watch(path, file.fileno())
        try:
            with safetensors.safe_open(path, "numpy") as opened:
                metadata = opened.metadata() or {}
                slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
                stored = {name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()}
        except safetensors.SafetensorError as error:
            raise ModelFileError(
                f"it is cut short, damaged or no safetensors file ({str(error)[:200]!r})"
            ) from None
        _check_version(metadata)
        texts = _checked_texts(metadata)
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with inside("its weights"):
        listed = fields.typed(fields.parsed(texts[1]), dict)
        weights = _mapped(memory, listed, stored)
    contents = Contents(texts[0], texts[2:], weights, metadata[_CHECKSUM])
    if not weights:
        return contents
    check = functools.partial(watch.check, lambda: _mapped(memory, listed, stored))
    return replace(contents, check_unchanged=check)


class _Watch:
    """`cp` writes into a mapped file: that would mix two models' weights, or end the process."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self._descriptor = path, os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        status = os.fstat(descriptor)
        self._size, self._changed = status.st_size, status.st_ctime_ns

    def check(self, check_weights: Callable[[], object]) -> None:
        status = os.fstat(self._descriptor)
        if status.st_ctime_ns == self._changed and status.st_size == self._size:
            return
        # `touch`, `chmod` and a rename over the file change its time too, and do no harm.
        with contextlib.suppress(ModelFileError):
            if status.st_size == self._size:
                check_weights()
                self._changed = status.st_ctime_ns
                return
        raise ModelFileError(
            f"{self._path} has been written to since it was loaded.\n"
            "Load it again. To replace a file that is in use, rename another over it."
        )


def compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _check_version(metadata: Mapping[str, str]) -> None:
    expect(_VERSION in metadata, "it holds tensors, but no model that axloom.export wrote")
    version = metadata[_VERSION][:20]
    if version != str(VERSION):
        is_newer = version.isdecimal() and int(version) > VERSION
        expect(is_newer, f"its format version {version!r} is not valid")
        raise ModelFileError(
            f"it is in format version {version}, and this axloom reads up to version {VERSION}. "
            "Upgrade axloom to load it"
        )


def _checked_texts(metadata: Mapping[str, str]) -> list[str]:
    keys = [_INTERFACE, _WEIGHTS]
    while (key := _GRAPH.format(len(keys) - 2)) in metadata:
        keys.append(key)
    texts = [metadata.get(key, "") for key in keys]
    expect(
        _digest(texts) == metadata.get(_CHECKSUM),
        "it is damaged or has been edited: its graph does not match its checksum",
    )
    return texts


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for each in texts:
        digest.update(hashlib.sha256(each.encode()).digest())
    return digest.hexdigest()


def _mapped(
    memory: mmap.mmap, listed: dict[str, Any], stored: Mapping[str, tuple[str, list[int]]]
) -> dict[str, Weight]:
    """The library copies what it reads, but has checked that the tensors fill the file's end."""
    expect(listed.keys() == stored.keys(), "they are not the tensors that the file holds")
    weights, end = {}, len(memory)
    for name, found in reversed(list(stored.items())):
        with inside(fields.text(name)):
            entry = fields.record(listed[name], "dtype shape crc32")
            dtype = fields.one_of(entry["dtype"], DTYPES, "dtype")
            shape = [
                fields.integer(n, 0) for n in fields.items(entry["shape"], 0, fields.MOST_AXES)
            ]
            expect(found == (_stored_dtype(dtype), shape), "its dtype or shape has been changed")
            fields.integer(math.prod(max(n, 1) for n in shape))
            end -= math.prod(shape) * dtype.itemsize
            expect(end >= 0, "the file changed while it was being read")
            array: NDArray[Any] = np.ndarray(shape, held_as(dtype).numpy, memory, end)
            expect(zlib.crc32(array.data) == entry["crc32"], "it is damaged or has been edited")
            weights[name] = Weight(dtype, array if array.flags.aligned else array.copy())
    return weights


def _stored_dtype(dtype: DType) -> str:
    element = held_as(dtype).numpy
    return "BOOL" if element.kind == "b" else f"{element.kind.upper()}{8 * element.itemsize}"
