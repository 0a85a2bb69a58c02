"""A program's state: what it has computed from frozen weights, kept for as long as they live.

One program serves every instance of a model's class, so each instance has an entry of its own.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from axloom.runtime.host import Host
from axloom.runtime.runner import picker

Addresses: TypeAlias = tuple[int, ...]


@runtime_checkable
class WatchingHost(Protocol):
    """A host whose versions do not count every write."""

    def watch(self, tensors: Sequence[Any]) -> Callable[[], bool]:
        """A function that tells whether any of `tensors` has been written since."""


@runtime_checkable
class QueuingHost(Protocol):
    """A host whose kernels run after their call has returned, as a GPU's do."""

    def finish(self) -> None: ...


class _Entry(NamedTuple):
    versions: tuple[int, ...]
    saw_a_write: Callable[[], bool]
    values: Sequence[Any]
    watchers: list[weakref.ref[Any]]


class FrozenValues:
    def __init__(
        self,
        compute: Callable[[Sequence[Any]], Sequence[Any]],
        positions: Sequence[int],
        host: Host,
    ) -> None:
        """`compute` takes the weights, which are the inputs at `positions`."""
        self._compute, self._weights, self._host = compute, picker(tuple(positions)), host
        self._entries: dict[Addresses, _Entry] = {}

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        host, weights = self._host, self._weights(inputs)
        addresses, versions = tuple(map(host.address, weights)), host.versions(weights)
        entry = self._entries.get(addresses)
        if entry is None or entry.versions != versions or entry.saw_a_write():
            self._entries.pop(addresses, None)
            del entry  # So that the old values are freed before the new are made.
            watch = host.watch(weights) if isinstance(host, WatchingHost) else lambda: False
            values = self._compute(weights)
            if isinstance(host, QueuingHost):
                host.finish()  # A call on another stream may read them next.
            entry = _Entry(versions, watch, values, self._watching(weights, addresses))
            self._entries[addresses] = entry
        return entry.values

    def _watching(self, weights: Sequence[Any], addresses: Addresses) -> list[weakref.ref[Any]]:
        """Drops the entry when a weight is freed, since another may then take its address."""
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if values := owner():
                values._entries.pop(addresses, None)

        return [weakref.ref(self._host.memory_of(weight), forget) for weight in weights]
