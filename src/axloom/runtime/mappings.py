"""Two memory maps of one file hold the same bytes at different addresses."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

_MAPS = Path("/proc/self/maps")
_MAPS_EXIST = _MAPS.exists()
_PAGE_IS_PRESENT, _PAGE_IS_OF_A_FILE = 1 << 63, 1 << 61
_FIRST_FILE, _FILE_SPAN = 1 << 62, 1 << 46
"""Files are given addresses that no real memory has."""

MappedMemory: TypeAlias = tuple[object, int, int]
"""The object that owns a buffer, a number that changes if the buffer moves, and its address."""


class _Mapping(NamedTuple):
    file: str
    shift: int | None
    """What turns an address into an offset in the file, if that is known."""


_known: dict[tuple[int, int], _Mapping | None] = {}


def may_be_in_a_file(memory: MappedMemory) -> bool:
    return _mapping(*memory) is not None


def file_addresses(memories: Mapping[int, MappedMemory]) -> dict[int, int]:
    """Made-up addresses that are equal where the bytes are shared, if a file is mapped twice."""
    found = {key: mapping for key, each in memories.items() if (mapping := _mapping(*each))}
    files = {mapping.file: number for number, mapping in enumerate(found.values())}
    if len(files) == len(set(found.values())) and _MAPS_EXIST:
        return {}
    return {
        key: _FIRST_FILE
        + files[file] * _FILE_SPAN
        + (0 if shift is None else memories[key][2] + shift)
        for key, (file, shift) in found.items()
    }


def _mapping(holder: object, version: int, address: int) -> _Mapping | None:
    key = id(holder), version
    if key not in _known:
        weakref.finalize(holder, _known.pop, key, None)
        is_private = not isinstance(holder, mmap.mmap) and _is_private_page(address)
        _known[key] = None if is_private else _mapping_at(address)
    return _known[key]


def _is_private_page(address: int) -> bool:
    """True only if certain. This takes microseconds, while reading `_MAPS` takes 1 ms."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        with open("/proc/self/pagemap", "rb", buffering=0) as pages:
            entry = os.pread(pages.fileno(), 8, address // mmap.PAGESIZE * 8)
        flags = int.from_bytes(entry, sys.byteorder) & (_PAGE_IS_PRESENT | _PAGE_IS_OF_A_FILE)
        return flags == _PAGE_IS_PRESENT
    return False


def _mapping_at(address: int) -> _Mapping | None:
    if not _MAPS_EXIST:
        return _Mapping("any file", None)
    for line in _MAPS.read_bytes().splitlines():
        span, _, offset, device, inode, *_ = line.split()
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end and inode != b"0":
            return _Mapping(f"{device!r} {inode!r}", int(offset, 16) - start)
    return None
