"""The safetensors file: weights as its tensors, everything else as its metadata.

The library of that name is not used. It writes the metadata in a random order, and it reads through
a mapping, which ends the process if the file is cut short meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import math
import os
import secrets
import stat
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from io import BufferedIOBase
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from axloom.errors import ModelFileError
from axloom.interruptions import interruptible
from axloom.ir.dtype import DType
from axloom.runtime.abi import ALIGNMENT
from axloom.runtime.cpu.code import background
from axloom.runtime.memory import lasting_memory
from axloom.shipping import fields
from axloom.shipping.fields import expect, inside
from axloom.shipping.vocabulary import DTYPE_NAMES, DTYPES, VERSION, held_as

_VERSION, _CHECKSUM = "axloom.version", "axloom.sha256"
_INTERFACE, _WEIGHTS, _GRAPH = "axloom.interface", "axloom.weights", "axloom.graph.{}"
_DOCUMENT = "axloom.document."
_LENGTH_BYTES, _MOST_HEADER_BYTES = 8, 100_000_000
_OWN_PAGES_BYTES, _CHUNK_BYTES = 1 << 15, 1 << 22
_NO_SAFETENSORS = "it is cut short, damaged or no safetensors file"

Checked = TypeVar("Checked")


class Weight(NamedTuple):
    dtype: DType
    array: NDArray[Any]

    @property
    def fingerprint(self) -> str:
        """Equal for weights with the same dtype, shape and bits."""
        array = np.asarray(self.array, order="C")
        return f"{self.dtype}{array.shape} {hashlib.sha256(array.data).hexdigest()}"


@dataclass(frozen=True)
class Contents:
    interface: str
    graphs: Sequence[str]
    """JSON, as the interface is. Most runs find their plan in the cache, and parse no graph."""
    weights: Mapping[str, Weight]
    version: int
    documents: Mapping[str, str] = field(default_factory=dict)
    """Further texts by name, such as a tokenizer."""
    digest: str = ""
    """The file's checksum, which covers the texts and the weights' own checksums."""


def write(path: Path, contents: Contents, check: Callable[[Path], Checked]) -> Checked:
    """`path` changes only once the new file is whole, on disk, and has passed `check`."""
    parts = _parts(contents)
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".axloom-{secrets.token_hex(8)}.partial")
    try:
        # The file that it replaces may be private.
        partial.touch(0o600 if path.exists() else 0o666, exist_ok=False)
        with open(partial, "wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        checked = check(partial)
        if path.exists():
            partial.chmod(stat.S_IMODE(path.stat().st_mode))
        os.replace(partial, path)
        return checked
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def to_bytes(contents: Contents) -> bytes:
    return b"".join(_parts(contents))


def read(path: Path) -> Contents:
    with _opened(path) as file:
        return read_from(file)


def read_from(file: BufferedIOBase) -> Contents:
    """The weights are read-only copies. A write to the file meanwhile fails their checksums."""
    metadata, stored, size = _header(file)
    version, (texts, documents) = _checked_version(metadata), _checked_texts(metadata)
    with inside("its weights"):
        weights = _weights(file, fields.typed(fields.parsed(texts[1]), dict), stored, size)
    return Contents(texts[0], texts[2:], weights, version, documents, metadata[_CHECKSUM])


@interruptible
def holds(path: Path, contents: Contents) -> bool:
    """Whether the file still has these contents, going by its header and size."""
    with contextlib.suppress(OSError, ModelFileError), _opened(path) as file:
        return _header(file).metadata.get(_CHECKSUM) == contents.digest
    return False


def compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _parts(contents: Contents) -> list[bytes | memoryview]:
    """The bytes of the file, in order."""
    arrays = {name: np.asarray(w.array, order="C") for name, w in contents.weights.items()}
    listed = {
        name: {
            "dtype": DTYPE_NAMES[dtype],
            "shape": arrays[name].shape,
            "crc32": zlib.crc32(arrays[name].data),
        }
        for name, (dtype, _) in contents.weights.items()
    }
    texts = {_INTERFACE: contents.interface, _WEIGHTS: compact_json(listed)}
    texts |= {_GRAPH.format(number): graph for number, graph in enumerate(contents.graphs)}
    digest = _digest(texts.values(), contents.documents)
    metadata = {_VERSION: str(contents.version), _CHECKSUM: digest, **texts}
    metadata |= {_DOCUMENT + name: text for name, text in sorted(contents.documents.items())}
    entries: dict[str, object] = {"__metadata__": metadata}
    # The format allows no gaps, so tensors stay aligned by going first if their sizes are round.
    names, end = sorted(arrays, key=lambda name: -math.gcd(arrays[name].nbytes, ALIGNMENT)), 0
    for name in names:
        dtype, array = _stored_dtype(contents.weights[name].dtype), arrays[name]
        start, end = end, end + array.nbytes
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (start, end)}
    header = compact_json(entries).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % ALIGNMENT)
    return [len(header).to_bytes(_LENGTH_BYTES, "little"), header, *(arrays[n].data for n in names)]


def _opened(path: Path) -> BufferedIOBase:
    # Opening a pipe would wait for a writer.
    expect(stat.S_ISREG(os.stat(path).st_mode), "it is not a regular file")
    return open(path, "rb")


class _Stored(NamedTuple):
    start: int
    end: int
    dtype: Any
    shape: Any


class _Header(NamedTuple):
    metadata: dict[str, str]
    tensors: dict[str, _Stored]
    data_bytes: int


def _header(file: BufferedIOBase) -> _Header:
    """A length, then that much JSON, whose tensors must fill the rest of the file."""
    size = file.seek(0, os.SEEK_END) - _LENGTH_BYTES
    file.seek(0)
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    expect(length <= min(size, _MOST_HEADER_BYTES), _NO_SAFETENSORS)
    with inside(_NO_SAFETENSORS):
        entries = fields.typed(fields.parsed(file.read(length)), dict)
        texts = fields.typed(entries.pop("__metadata__", None) or {}, dict)
        metadata = {key: fields.typed(text, str) for key, text in texts.items()}
        tensors, end = {name: _stored(entry) for name, entry in entries.items()}, 0
        for tensor in sorted(tensors.values(), key=lambda each: (each.start, each.end)):
            expect(end == tensor.start <= tensor.end, "its tensors overlap or leave a gap")
            end = tensor.end
        expect(end == size - length, f"it has {size - length:,} bytes of tensors, not {end:,}")
    return _Header(metadata, tensors, end)


def _stored(value: Any) -> _Stored:
    entry = fields.record(value, "dtype shape data_offsets")
    start, end = map(fields.integer, fields.items(entry["data_offsets"], 2, 2))
    return _Stored(start, end, entry["dtype"], entry["shape"])


def _checked_version(metadata: Mapping[str, str]) -> int:
    expect(_VERSION in metadata, "it holds tensors, but no model that axloom.export wrote")
    version = metadata[_VERSION][:20]
    if version not in map(str, range(1, VERSION + 1)):
        is_newer = version.isdecimal() and int(version) > VERSION
        expect(is_newer, f"its format version {version!r} is not valid")
        raise ModelFileError(
            f"it is in format version {version}, and this axloom reads up to version {VERSION}. "
            "Upgrade axloom to load it"
        )
    return int(version)


def _checked_texts(metadata: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The interface, the list of weights and the graphs; and the documents."""
    keys = [_INTERFACE, _WEIGHTS]
    while (key := _GRAPH.format(len(keys) - 2)) in metadata:
        keys.append(key)
    texts = [metadata.get(key, "") for key in keys]
    named = (key for key in metadata if key.startswith(_DOCUMENT))
    documents = {key.removeprefix(_DOCUMENT): metadata[key] for key in named}
    expect(
        _digest(texts, documents) == metadata.get(_CHECKSUM),
        "it is damaged or has been edited: its graph does not match its checksum",
    )
    return texts, documents


def _digest(texts: Iterable[str], documents: Mapping[str, str]) -> str:
    digest = hashlib.sha256()
    for each in itertools.chain(texts, *sorted(documents.items())):
        digest.update(hashlib.sha256(each.encode(errors="surrogatepass")).digest())
    return digest.hexdigest()


def _weights(
    file: BufferedIOBase, listed: dict[str, Any], stored: Mapping[str, _Stored], size: int
) -> dict[str, Weight]:
    """The file is at the start of its tensors. One thread reads while another checks."""
    expect(listed.keys() == stored.keys(), "they are not the tensors that the file holds")
    layouts, memories, checksums = {}, {}, {}
    # All the memory is mapped before any is touched, so that neighbours share huge pages.
    for name, found in sorted(stored.items(), key=lambda each: each[1][:2]):
        with inside(fields.text(name)):
            layouts[name] = _layout(listed[name], found)
            memories[name] = _memory(found.end - found.start)
    with background(is_worth_it=size > _CHUNK_BYTES) as start:
        for name, memory in memories.items():
            checksum: Callable[[], int] = int
            for offset in range(0, len(memory), _CHUNK_BYTES):
                chunk = memory[offset : offset + _CHUNK_BYTES]
                expect(file.readinto(chunk) == len(chunk), _NO_SAFETENSORS)
                job = functools.partial(zlib.crc32, chunk, checksum())
                checksum = start(job) if len(chunk) >= _OWN_PAGES_BYTES else job
            checksums[name] = checksum
        for name, checksum in checksums.items():
            is_right = checksum() == listed[name]["crc32"]
            expect(is_right, f"{name}: it is damaged or has been edited")
    weights = {}
    for name in listed:
        (dtype, shape), memory = layouts[name], memories[name].toreadonly()
        weights[name] = Weight(dtype, np.frombuffer(memory, held_as(dtype).numpy).reshape(shape))
    return weights


def _layout(listed: Any, found: _Stored) -> tuple[DType, list[int]]:
    entry = fields.record(listed, "dtype shape crc32")
    dtype = fields.one_of(entry["dtype"], DTYPES, "dtype")
    shape = [fields.integer(n, 0) for n in fields.items(entry["shape"], 0, fields.MOST_AXES)]
    end = found.start + math.prod(shape) * dtype.itemsize
    expected = _Stored(found.start, end, _stored_dtype(dtype), shape)
    expect(found == expected, "its dtype or shape has been changed")
    fields.integer(math.prod(max(n, 1) for n in shape))
    return dtype, shape


def _memory(size: int) -> memoryview:
    """A large weight gets pages of its own, which go back to the system once it is packed."""
    if size >= _OWN_PAGES_BYTES:
        return memoryview(lasting_memory(size))
    padded = np.empty(size + ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % ALIGNMENT :][:size].data


def _stored_dtype(dtype: DType) -> str:
    element = held_as(dtype).numpy
    return "BOOL" if element.kind == "b" else f"{element.kind.upper()}{8 * element.itemsize}"
