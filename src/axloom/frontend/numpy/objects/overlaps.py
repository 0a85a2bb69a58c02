"""Guards on the arrays that a function writes. Kernels assume that no other array overlaps them."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from axloom.frontend.numpy.objects.capture import Captured
from axloom.frontend.numpy.trace import Trace
from axloom.runtime.mappings import MappedMemory, file_addresses, may_be_in_a_file

_MOST_TESTED_PAIRWISE = 8
"""With more written arrays than this, sorting by address is cheaper than testing every pair."""
_WAY_OUT = "Pass one array, and take the views inside the function."

_Span: TypeAlias = tuple[int, int, int]
"""The address of an array's first byte, the address after its last, and its position in the
list."""


def guard_writing(trace: Trace, written: Sequence[Captured], read: Sequence[Captured]) -> None:
    """Gives up if a written array overlaps itself or any other array."""
    guards = trace.guards
    for found in written:
        guards.require(f"{found.variable}.flags.writeable", f"{found.label} became read-only")
        if not (found.real.flags.c_contiguous or found.real.flags.f_contiguous):
            overlaps = _overlaps_itself(found.real)
            code = f"{guards.constant(_overlaps_itself)}({found.variable})"
            # Where the layout has no symbols, its own guards settle this.
            if any(type(n) is not int for n in (*found.stand_in.extents, *found.stand_in.steps)):
                guards.require(f"{code} is {overlaps}", f"{found.label} now overlaps itself")
            if overlaps:
                trace.give_up(f"it writes to {found.label}, which overlaps itself", _WAY_OUT)
    arrays = [*written, *read]
    if not written or len(arrays) == 1:
        return
    variables = [found.variable for found in arrays]
    code = f"{guards.constant(_first_overlap)}([{', '.join(variables)}], {len(written)})"
    if pair := _first_overlap([found.real for found in arrays], len(written)):
        first, second = (arrays[position].label for position in pair)
        guards.require(code, f"{first} no longer overlaps {second}")
        trace.give_up(f"it writes to {first}, which overlaps {second}", _WAY_OUT)
    own_their_data = " and ".join(f"{variable}.base is None" for variable in variables)
    condition = f"{own_their_data} or not {code}"
    guards.require(condition, "an array that it writes overlaps another")
    if len(written) <= _MOST_TESTED_PAIRWISE:
        tests = (f"are_apart({', '.join(variables[k:])})" for k in range(len(written)))
        guards.shortcut(f"{' and '.join(tests)} or {condition}", [condition])


def _first_overlap(arrays: list[Any], written: int) -> tuple[int, int] | None:
    """The positions of two arrays that may share memory, of which one is in `arrays[:written]`."""
    arrays, count = at_file_addresses(arrays, written), len(arrays)
    for group in (range(count),) if written <= _MOST_TESTED_PAIRWISE else _neighbours(arrays):
        for later, first in enumerate(group, 1):
            if first >= written:
                break
            for second in group[later:]:
                try:
                    if np.shares_memory(arrays[first], arrays[second], 10_000):  # type: ignore[arg-type]
                        return first, second
                except np.exceptions.TooHardError:
                    return first, second
    return None


def _neighbours(arrays: Sequence[Any]) -> Iterator[list[int]]:
    """Sorted groups of positions, such that arrays in different groups share no memory."""
    for spans in _clusters([(*byte_bounds(x), k) for k, x in enumerate(arrays) if x.size]):
        for cluster in _clusters(_folded(arrays, spans)):
            yield sorted(position for _, _, position in cluster)


def _clusters(spans: list[_Span]) -> list[list[_Span]]:
    clusters: list[list[_Span]] = []
    reach = -1
    for span in sorted(spans):
        if span[0] >= reach:
            clusters.append([])
        clusters[-1].append(span)
        reach = max(reach, span[1])
    return [cluster for cluster in clusters if len(cluster) > 1]


def _folded(arrays: Sequence[Any], spans: list[_Span]) -> list[_Span]:
    """The spans modulo a common stride, which separates the interleaved columns of a matrix."""
    axes = [_axes(arrays[position]) for _, _, position in spans]
    period = math.gcd(*(each[-1][0] for each in axes if each))
    if not period:
        return spans
    folded = []
    for (low, _, position), each in zip(spans, axes):
        start = (low - spans[0][0]) % period
        length = sum(step * (extent - 1) for step, extent in each if step % period)
        folded.append((start, start + length + arrays[position].itemsize, position))
    return folded if all(end <= period for _, end, _ in folded) else spans


def _overlaps_itself(array: Any) -> bool:
    """Whether two elements may share memory. False only if the strides prove that they do not."""
    reach = array.itemsize
    for step, extent in _axes(array):
        if step < reach:
            return True
        reach += step * (extent - 1)
    return False


def _axes(array: Any) -> list[tuple[int, int]]:
    """(absolute stride in bytes, extent) for each axis longer than 1, innermost first."""
    return sorted((abs(s), n) for s, n in zip(array.strides, array.shape) if n > 1)


def at_file_addresses(arrays: list[Any], written: int) -> list[Any]:
    """`arrays`, with any that are mapped from a file moved to an address given by their offset in
    it, so that two mappings of one file overlap. Such arrays must never be read."""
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


def _memory(array: Any) -> MappedMemory | None:
    """The buffer behind `array`, or None if it is known not to be a mapped file."""
    holder = owner = array
    while isinstance(owner, (np.ndarray, memoryview)):
        holder, owner = (holder, owner.obj) if type(owner) is memoryview else (owner, owner.base)
        if type(owner).__name__ == "DummyArray":  # From `as_strided`.
            owner = vars(owner)["base"]
    if owner is None or isinstance(owner, (bytes, bytearray)) or not array.size:
        return None
    address = array.__array_interface__["data"][0]
    return (owner, len(owner), address) if isinstance(owner, mmap.mmap) else (holder, 0, address)
