"""Two memory maps of one file hold the same bytes at different addresses."""

from __future__ import annotations

import mmap
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

_MAPS = Path("/proc/self/maps")
_MAPS_EXIST = _MAPS.exists()
_FIRST_FILE, _FILE_SPAN = 1 << 62, 1 << 46
"""Files are given addresses that no real memory has."""


class _Mapping(NamedTuple):
    file: str
    shift: int | None
    """What turns an address into an offset in the file, if that is known."""


_known: dict[tuple[int, int], _Mapping | None] = {}
"""By the id of a live object that keeps the memory mapped. Reading `_MAPS` takes long."""


def at_file_addresses(arrays: list[Any]) -> list[Any]:
    """Arrays that overlap by address wherever these share bytes. They must never be read."""
    holders = {}
    for position, array in enumerate(arrays):
        base = array.base
        is_numpys = base is None or (type(base) is np.ndarray and base.base is None)
        if not is_numpys and array.size and (holder := _holder(array)) is not None:
            holders[position] = holder
    if len(holders) < 2:
        return arrays
    found = {k: each for k, holder in holders.items() if (each := _mapping(holder, arrays[k]))}
    files = {mapping.file: number for number, mapping in enumerate(found.values())}
    if len(files) == len(set(found.values())) and _MAPS_EXIST:
        return arrays
    moved = arrays.copy()
    for position, (file, shift) in found.items():
        interface = dict(arrays[position].__array_interface__)
        offset = 0 if shift is None else interface["data"][0] + shift
        interface["data"] = _FIRST_FILE + files[file] * _FILE_SPAN + offset, True
        moved[position] = np.asarray(SimpleNamespace(__array_interface__=interface))
    return moved


def _holder(array: Any) -> Any:
    """An object that keeps the array's memory alive, or None if that is on the heap."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        array, owner = (array, owner.obj) if isinstance(owner, memoryview) else (owner, owner.base)
        if type(owner).__name__ == "DummyArray":  # From `as_strided`.
            owner = vars(owner)["base"]
    if isinstance(owner, mmap.mmap):
        return owner
    is_private_tensor = hasattr(type(owner), "is_shared") and not owner.is_shared()
    return None if isinstance(owner, bytes | bytearray | None) or is_private_tensor else array


def _mapping(holder: Any, array: Any) -> _Mapping | None:
    key = id(holder), len(holder) if isinstance(holder, mmap.mmap) else 0  # Resizing may move it.
    if key not in _known:
        weakref.finalize(holder, _known.pop, key, None)
        _known[key] = _mapping_at(array.__array_interface__["data"][0])
    return _known[key]


def _mapping_at(address: int) -> _Mapping | None:
    if not _MAPS_EXIST:
        return _Mapping("any file", None)
    for line in _MAPS.read_bytes().splitlines():
        span, _, offset, device, inode, *_ = line.split()
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end and inode != b"0":
            return _Mapping(f"{device!r} {inode!r}", int(offset, 16) - start)
    return None
