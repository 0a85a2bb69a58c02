"""Arrays that may lie in a mapped file, where they can overlap though their addresses do not."""

from __future__ import annotations

import mmap
from types import SimpleNamespace
from typing import Any

import numpy as np

from axloom.runtime.mappings import Memory, file_addresses, may_be_in_a_file


def at_file_addresses(arrays: list[Any], written: int) -> list[Any]:
    """Arrays that overlap by address wherever one of the first `written` shares bytes with another.

    They must never be read.
    """
    for array in arrays[:written]:
        base = array.base
        is_numpys = base is None or (type(base) is np.ndarray and base.base is None)
        if not is_numpys and (memory := _memory(array)) and may_be_in_a_file(memory):
            return _moved(arrays)
    return arrays


def _moved(arrays: list[Any]) -> list[Any]:
    memories = {position: each for position, x in enumerate(arrays) if (each := _memory(x))}
    moved = arrays.copy()
    for position, address in file_addresses(memories).items():
        interface = arrays[position].__array_interface__ | {"data": (address, True)}
        moved[position] = np.asarray(SimpleNamespace(__array_interface__=interface))
    return moved


def _memory(array: Any) -> Memory | None:
    """None if it is on the heap."""
    holder = owner = array
    while isinstance(owner, (np.ndarray, memoryview)):
        holder, owner = (holder, owner.obj) if type(owner) is memoryview else (owner, owner.base)
        if type(owner).__name__ == "DummyArray":  # From `as_strided`.
            owner = vars(owner)["base"]
    if owner is None or isinstance(owner, (bytes, bytearray)) or not array.size:
        return None
    address = array.__array_interface__["data"][0]
    return (owner, len(owner), address) if isinstance(owner, mmap.mmap) else (holder, 0, address)
