"""Collectives between the processes of one Linux machine, through memory that they all map.

Each process has two slots, which it uses in turn. In a *round* it fills one, meets the others, and
reads theirs. One meeting a round is enough: it fills that slot again only after the next meeting,
to which the others come when they have read it. Meetings use POSIX semaphores, which order memory
on every processor.

The memory is a file with no name, so it goes when its last process does. Each process holds a lock
on one byte of it, which the kernel releases if the process dies.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import time
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from axloom import costs
from axloom.sharding.exchanges import DISAGREEMENT, LEFT_UNFINISHED, Disconnected
from axloom.sharding.placement import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    HALO_EXCHANGE,
    REDUCE_SCATTER,
)

_LINE = 128
"""Bytes that hold a semaphore, and that no two processors' cache lines share."""
_POLL_SECONDS = 0.1
"""How often a sleeping process checks that the one it waits for is alive."""


class Address(NamedTuple):
    """How another process of the same user finds the memory."""

    path: str
    name: str


def machine() -> str | None:
    """Equal in processes that see the same processes and network. Two containers count as two."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return boot.read() + "".join(os.readlink(f"/proc/self/ns/{n}") for n in ("pid", "net"))
    except OSError:
        return None


def create(ranks: int) -> tuple[int, Address]:
    """A descriptor of new memory for so many processes. It may raise OSError."""
    name = f"axloom-{os.urandom(16).hex()}"
    descriptor = os.memfd_create(name)
    os.fchmod(descriptor, 0o600)
    os.posix_fallocate(descriptor, 0, _size(ranks))
    with mmap.mmap(descriptor, _size(ranks)) as memory:
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for number in range(ranks * ranks):
            if _libc().sem_init(ctypes.c_void_p(start + number * _LINE), 1, 0):
                raise OSError("semaphores cannot be shared")
    return descriptor, Address(f"/proc/{os.getpid()}/fd/{descriptor}", name)


def opened(address: Address) -> int:
    if address.name not in os.readlink(address.path):
        raise OSError(f"{address.path} is another file")
    return os.open(address.path, os.O_RDWR | os.O_CLOEXEC)


class SharedMemory:
    """One process's end. All must have made theirs before any runs a collective."""

    def __init__(self, descriptor: int, rank: int, ranks: int, timeout_seconds: float) -> None:
        import fcntl

        self._rank, self._ranks, self._timeout = rank, ranks, timeout_seconds
        self._peers = [peer for peer in range(ranks) if peer != rank]
        memory = np.frombuffer(mmap.mmap(descriptor, _size(ranks)), np.uint8)
        semaphores, tags, slots = np.split(memory, [ranks * ranks * _LINE, _slots_start(ranks)])
        self._tags = tags.view(np.int64).reshape(2, ranks, -1)[:, :, 0]
        self._slots = slots.reshape(2, ranks, -1)
        start = semaphores.ctypes.data
        self._posted = [ctypes.c_void_p(start + (p * ranks + rank) * _LINE) for p in self._peers]
        self._awaited = [ctypes.c_void_p(start + (rank * ranks + p) * _LINE) for p in self._peers]
        self._lock = functools.partial(fcntl.lockf, descriptor)
        self._testing, self._unlocking = fcntl.LOCK_SH | fcntl.LOCK_NB, fcntl.LOCK_UN
        self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        self._turn, self._is_open = 0, True

    def close(self) -> None:
        """The others then take this process to be dead."""
        self._is_open = False
        self._lock(self._unlocking, 1, self._rank)

    def run(
        self,
        kind: str,
        buffers: Sequence[NDArray[Any]],
        results: Sequence[NDArray[Any]],
        shifts: Sequence[int] = (),
    ) -> None:
        """The arrays are flat. Every process adds in the order of the ranks, so sums are equal."""
        if not self._is_open:
            raise Disconnected(LEFT_UNFINISHED)
        try:
            if kind == ALL_REDUCE and self._ranks > 2:
                self._all_reduce_in_shares(buffers, results)
            else:
                self._in_rounds(kind, buffers, results, shifts)
        except BaseException:
            self.close()
            raise

    def _all_reduce_in_shares(
        self, buffers: Sequence[NDArray[Any]], results: Sequence[NDArray[Any]]
    ) -> None:
        """Each process sums a share of a large buffer, so that none reads all of every other's."""
        ranks, least = self._ranks, costs.SHARED_SUM_BYTES
        shares = [len(each) // ranks if each.nbytes >= least else 0 for each in buffers]
        heads, sums = ([a[: n * ranks] for a, n in zip(e, shares)] for e in (buffers, results))
        own = [each[n * self._rank :][:n] for each, n in zip(sums, shares)]
        self._in_rounds(REDUCE_SCATTER, heads, own)
        self._in_rounds(ALL_GATHER, own, sums)
        tails, rests = ([a[n * ranks :] for a, n in zip(e, shares)] for e in (buffers, results))
        self._in_rounds(ALL_REDUCE, tails, rests)

    def _in_rounds(
        self,
        kind: str,
        buffers: Sequence[NDArray[Any]],
        results: Sequence[NDArray[Any]],
        shifts: Sequence[int] = (),
    ) -> None:
        rank, ranks, is_dealt = self._rank, self._ranks, kind in (REDUCE_SCATTER, ALL_TO_ALL)
        rows, own_row = (ranks, rank) if is_dealt else (1, 0)
        sent = [each.view(np.uint8).reshape(rows, each.nbytes // rows) for each in buffers]
        received = [each.view(np.uint8) for each in results]
        tag, room, rounds = _rounds(kind, rows, tuple(each.shape[1] for each in sent))
        for pieces in rounds:
            self._turn ^= 1
            slots = self._slots[self._turn, :, : rows * room].reshape(ranks, rows, room)
            for k, part, place in pieces:
                for row in self._peers if is_dealt else (0,):
                    slots[rank, row, place] = sent[k][row, part]
            self._meet(tag)
            for k, part, place in pieces:
                terms = [slots[sender, own_row, place] for sender in range(ranks)]
                terms[rank] = sent[k][own_row, part]
                if kind in (ALL_REDUCE, REDUCE_SCATTER):
                    _add(terms, received[k][part].view(results[k].dtype))
                elif kind == HALO_EXCHANGE:
                    received[k][part] = terms[(rank - shifts[k]) % ranks]
                else:
                    for target, term in zip(received[k].reshape(ranks, -1), terms):
                        target[part] = term

    def _meet(self, tag: int) -> None:
        libc, tags = _libc(), self._tags[self._turn]
        tags[self._rank] = tag
        for semaphore in self._posted:
            libc.sem_post(semaphore)
        for peer, semaphore in zip(self._peers, self._awaited):
            if libc.sem_trywait(semaphore):
                self._wait(peer, semaphore)
            if tags[peer] != tag:
                raise Disconnected(f"the ranks are in different collectives. {DISAGREEMENT}")

    def _wait(self, peer: int, semaphore: ctypes.c_void_p) -> None:
        libc, start = _libc(), time.monotonic()
        while time.monotonic() - start < costs.SPIN_SECONDS:
            os.sched_yield()
            if not libc.sem_trywait(semaphore):
                return
        while True:
            # It may have posted just before it ended, so the semaphore is tried after the lock.
            is_gone = self._is_gone(peer)
            until = divmod(time.time_ns() + int(_POLL_SECONDS * 1e9), 10**9)
            if not libc.sem_timedwait(semaphore, (ctypes.c_long * 2)(*until)):
                return
            if is_gone:
                raise Disconnected("another rank has died, or has left a collective unfinished")
            if time.monotonic() - start > self._timeout:
                raise Disconnected(f"another rank has not answered for {self._timeout:g} s")

    def _is_gone(self, peer: int) -> bool:
        try:
            self._lock(self._testing, 1, peer)
        except (BlockingIOError, PermissionError):
            return False
        return True


@functools.lru_cache(maxsize=1024)
def _rounds(
    kind: str, rows: int, lengths: tuple[int, ...]
) -> tuple[int, int, list[list[tuple[int, slice, slice]]]]:
    """A tag for the collective, the bytes of a row of a slot, and what each round moves: the number
    of a buffer, a part of each of its rows, and the place of that part in a row of the slot."""
    room = costs.SHARED_SLOT_BYTES // rows // _LINE * _LINE
    rounds: list[list[tuple[int, slice, slice]]] = []
    used = room
    for k, length in enumerate(lengths):
        start = 0
        while start < length:
            if used == room:
                rounds.append([])
                used = 0
            count = min(length - start, room - used)
            rounds[-1].append((k, slice(start, start + count), slice(used, used + count)))
            start, used = start + count, used + count + -count % _LINE
    return zlib.crc32(repr((kind, lengths)).encode()), room, rounds


@np.errstate(all="ignore")
def _add(terms: Sequence[NDArray[np.uint8]], total: NDArray[Any]) -> None:
    first, second, *others = (term.view(total.dtype) for term in terms)
    np.add(first, second, out=total)
    for term in others:
        total += term


def _slots_start(ranks: int) -> int:
    """The slots follow a semaphore for each pair of processes, and two tags for each process."""
    return (ranks + 2) * ranks * _LINE


def _size(ranks: int) -> int:
    return _slots_start(ranks) + 2 * ranks * costs.SHARED_SLOT_BYTES


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
