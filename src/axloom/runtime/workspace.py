"""The private memory of one call in flight: an arena, and steps bound to its addresses."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from axloom.errors import LimitError, OutOfMemoryError
from axloom.runtime.abi import ALIGNMENT
from axloom.runtime.memory import release_pages

BoundStep: TypeAlias = Callable[[list[Any]], None]
"""A step with its sizes and addresses filled in. It takes the call's list of framework tensors."""
Key: TypeAlias = tuple[tuple[int, ...], int, object]
"""The symbols' values, the thread count, and the plan."""

_REMEMBERED_SIZES = 64
SMALLEST_WATCHED = 4 << 20
_IDLE_CALLS = 100
"""An arena of `SMALLEST_WATCHED` bytes or more is freed after this many calls in a row have
used under a quarter of it."""
_SPARE_BYTES = 4 << 20
"""Spare arenas that take no more than this in all are kept."""


class Workspace:
    def __init__(self) -> None:
        self.steps: dict[Key, list[BoundStep]] = {}
        self.layouts: dict[object, Any] = {}
        """For each plan, how it last divided the arena."""
        self._arena = np.empty(0, np.uint8)
        self._idle_calls = 0

    @property
    def arena_bytes(self) -> int:
        return self._arena.size

    def reserve(self, size: int, most_bytes: int | None = None) -> int:
        """The address of `size` bytes. Growing the arena drops the steps bound to the old one."""
        if most_bytes is not None and size > most_bytes:
            raise LimitError.of_bytes(size, most_bytes, "intermediate values")
        if size + ALIGNMENT > self._arena.size:
            self.clear()
            try:
                self._arena = np.empty(size + ALIGNMENT, np.uint8)
            except (MemoryError, ValueError):
                message = f"cannot allocate {size:,} bytes for intermediate values"
                raise OutOfMemoryError(message) from None
        start = self._arena.ctypes.data
        return start + -start % ALIGNMENT

    def remember(self, key: Key, steps: list[BoundStep], size: int) -> None:
        """`steps` use `size` bytes. In a large arena, an added step counts the idle calls."""
        if self._arena.size >= SMALLEST_WATCHED:
            # A cycle would keep the arena until the next collection.
            owner, is_idle = weakref.proxy(self), size < self._arena.size // 4
            steps.append(lambda _: owner._count_call(is_idle))
        self.keep(key, steps)

    def keep(self, key: Key, steps: list[BoundStep]) -> None:
        """For steps that count idle calls already."""
        self.steps.pop(key, None)  # The latest comes last.
        if len(self.steps) >= _REMEMBERED_SIZES:
            del self.steps[next(iter(self.steps))]
        self.steps[key] = steps

    def clear(self) -> None:
        self.steps.clear()
        self.layouts.clear()
        release_pages(self._arena.ctypes.data, self._arena.size)
        self._arena, self._idle_calls = np.empty(0, np.uint8), 0

    def _count_call(self, is_idle: bool) -> None:
        self._idle_calls = self._idle_calls + 1 if is_idle else 0
        if self._idle_calls >= _IDLE_CALLS:
            self.clear()


class Workspaces:
    """The workspaces of one program. There is no lock, which a signal handler could deadlock on."""

    def __init__(self) -> None:
        self.idle: list[Workspace] = []
        """The workspace for the next call. Calls that never overlap need no other."""
        self.most_bytes: int | None = None
        """The limit on each arena."""
        self._spare: list[Workspace] = []
        self._all: weakref.WeakSet[Workspace] = weakref.WeakSet()

    def another(self) -> Workspace:
        """For a call that finds none idle."""
        try:
            return self._spare.pop()
        except IndexError:
            self._all.add(workspace := Workspace())
            return workspace

    def keep_spare(self, workspace: Workspace) -> None:
        """Spares do not outnumber the calls in flight, so they go as a burst of calls ends."""
        self._spare.append(workspace)
        with contextlib.suppress(IndexError):  # Another thread may take the last.
            while self._has_too_many_spare():
                self._all.discard(oldest := self._spare.pop(0))
                oldest.clear()

    def has_watched_arena(self) -> bool:
        """Whether an idle arena is so large that smaller calls are counted, so as to free it."""
        return any(each.arena_bytes >= SMALLEST_WATCHED for each in self.idle.copy())

    def release_idle(self) -> None:
        with contextlib.suppress(IndexError):  # Another thread may have taken it.
            self._all.discard(workspace := self.idle.pop())
            workspace.clear()

    def _has_too_many_spare(self) -> bool:
        spare = self._spare.copy()
        in_flight = len(self._all) - len(self.idle) - len(spare)
        return len(spare) > in_flight and sum(each.arena_bytes for each in spare) > _SPARE_BYTES
