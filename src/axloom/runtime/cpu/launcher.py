"""One native call for a segment: the tables that `launcher.ll` walks, and each nest's threads."""

from __future__ import annotations

import ctypes
import enum
import functools
import itertools
import struct
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from axloom.costs import (
    AWAITED_L2_SHARE,
    PARALLEL_WORK,
    REBOUND_SHARE,
    REBOUND_WORK,
    SMALLEST_AWAITED_WEIGHT,
    WAKING_L2_SHARE,
    WAKING_WORK,
    serial_allowance,
)
from axloom.errors import OutOfMemoryError
from axloom.ir.expr import Tensor, example_bytes
from axloom.ir.index import Symbol, size_value
from axloom.runtime.abi import ALIGNMENT, Fault
from axloom.runtime.cpu.code import LoadedKernel, loaded_kernel, support_code
from axloom.runtime.cpu.llvm import LoadedCode
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.threads import pause_function
from axloom.runtime.host import OpenMP
from axloom.runtime.program import CompiledNest, KernelLaunch

_MOST_WORK = 1 << 56
"""Beyond this, the 64-bit arithmetic that sizes a kernel's scratch could wrap around."""
RUN_WORDS = 14
"""The length of a `Run` of `launcher.ll`."""

Address = TypeVar("Address")


class Segment:
    """Launches that one native call runs, with the slot that holds each argument of each nest.

    The slots are the framework's tensors, those of the program's state last, then the tensors in
    the arena, then the symbols.
    """

    def __init__(
        self, launches: Sequence[KernelLaunch], hosted: Container[Tensor], state: Container[Tensor]
    ) -> None:
        self.launches = launches
        self.nests = [nest for launch in launches for nest in launch.nests]
        self.kernels = [loaded_kernel(nest.code) for nest in self.nests]
        tensors = dict.fromkeys(tensor for nest in self.nests for tensor in nest.arguments)
        self.given = [tensor for tensor in tensors if tensor in hosted and tensor not in state]
        self.state = [tensor for tensor in tensors if tensor in state]
        self.buffers = [*self.given, *self.state]
        """The framework's tensors."""
        self.in_arena = [tensor for tensor in tensors if tensor not in hosted]
        self.symbols = list(dict.fromkeys(s for nest in self.nests for s in nest.symbols))
        slot = {item: n for n, item in enumerate([*self.buffers, *self.in_arena, *self.symbols])}
        self._tables = [_words([slot[a] for a in (*n.arguments, *n.symbols)]) for n in self.nests]
        self.arguments = [table.ctypes.data for table in self._tables]
        self.fetching = _Fetching(launches, {tensor: slot[tensor] for tensor in self.state})
        # Layers are alike, so few of their nests differ in what they need at given sizes.
        self.works = list(dict.fromkeys(nest.work for nest in self.nests))
        alike = {(k, n.symbols): a for n, k, a in zip(self.nests, self.kernels, self.arguments)}
        self.fixed = [(k, a) for (k, symbols), a in alike.items() if not symbols]
        self.symbolic = [(k, a) for (k, symbols), a in alike.items() if symbols]


class SegmentCall:
    """A segment at given sizes, or at others near them. It serves one call at a time."""

    def __init__(
        self,
        segment: Segment,
        sizes: Mapping[Symbol, int],
        threads: int,
        room_for: Callable[[int], int] = int,
    ) -> None:
        """`room_for` gives the bytes to set aside, from those that are needed."""
        self.segment, kernels = segment, segment.kernels
        self.faulty_nest = 0
        """The position of the nest that reported the latest fault."""
        self._work = {each: size_value(each, sizes) for each in segment.works}
        work = [self._work[nest.work] for nest in segment.nests]
        if max(work) > _MOST_WORK:
            raise OutOfMemoryError(
                f"tensors are too large: a kernel would take {max(work):.1e} steps"
            )
        addresses = len(segment.buffers) + len(segment.in_arena)
        self._slots = _words([0] * addresses + [sizes[symbol] for symbol in segment.symbols])
        self._write_addresses = functools.partial(
            struct.Struct(f"{len(segment.given)}Q").pack_into, self._slots.data, 0
        )
        self._write_sizes = functools.partial(
            struct.Struct(f"{len(segment.symbols)}q").pack_into, self._slots.data, 8 * addresses
        )
        total = sum(work)
        self.is_brief = total < PARALLEL_WORK or (
            total < WAKING_WORK and not _fills_l2(segment, sizes)
        )
        """Whether it ends too soon to be worth waking a thread, or releasing the GIL."""
        threads = 1 if self.is_brief else threads
        self._is_short = total < WAKING_WORK
        teams = deal(segment.launches, work, [k.code.is_parallel for k in kernels], threads)
        self._threads = threads if any(team.size > 1 or team.first for team in teams) else 1
        rows = zip(kernels, segment.arguments, teams, segment.fetching.steps)
        self._steps = _words([n for k, a, team, w in rows for n in (k.address, a, *team, *w)])
        self._slots_address = self._slots.ctypes.data
        self._scratch_each = room_for(self._scratch_needed([*segment.fixed, *segment.symbolic]))
        self.placed_state: weakref.ref[Any] | None = None
        """One tensor of the state whose addresses are in the slots."""
        self._counter_bytes = len(teams) * self._threads * ALIGNMENT
        self.scratch_bytes = self._counter_bytes + self._threads * self._scratch_each

    def resize(self, sizes: Mapping[Symbol, int]) -> None:
        self._write_sizes(*map(sizes.__getitem__, self.segment.symbols))

    def is_dealt_for(self, sizes: Mapping[Symbol, int]) -> bool:
        """Whether its teams are about right for these sizes too."""
        return all(
            abs(size_value(work, sizes) - dealt) <= dealt // REBOUND_SHARE + REBOUND_WORK
            for work, dealt in self._work.items()
        )

    def has_scratch_for(self, sizes: Mapping[Symbol, int]) -> bool:
        """It is left with these sizes."""
        self.resize(sizes)
        return self._scratch_needed(self.segment.symbolic) <= self._scratch_each

    def _scratch_needed(self, users: Iterable[tuple[LoadedKernel, int]]) -> int:
        return max((k.scratch_bytes(self._slots_address, a) for k, a in users), default=0)

    def place(self, addresses: Mapping[Tensor, int], scratch: int, openmp: OpenMP | None) -> None:
        """Say where the arena's tensors and `scratch_bytes` of working memory are."""
        in_arena, start = self.segment.in_arena, len(self.segment.buffers)
        self._slots[start : start + len(in_arena)] = [addresses[tensor] for tensor in in_arena]
        self._run = _words(self.run(self._slots_address, scratch.__add__, openmp))
        # Threads that race to load the launcher each get a copy, which this keeps alive.
        self._launcher_code, launch = launcher()
        self._launch = functools.partial(
            launch, ctypes.byref(ctypes.c_char.from_buffer(self._run.data))
        )

    def run(
        self, slots: Address, in_scratch: Callable[[int], Address], openmp: OpenMP | None
    ) -> list[Address | int]:
        """The fields of a `Run`. `in_scratch` gives the address at an offset in working memory."""
        return [
            *(self._steps.ctypes.data, len(self.segment.nests), slots),
            *(in_scratch(self._counter_bytes), self._scratch_each, in_scratch(0), self._threads, 0),
            *vars(openmp or OpenMP()).values(),
            self._is_short,
        ]

    def place_state(self, addresses: Sequence[int]) -> None:
        self._slots[len(self.segment.given) : len(self.segment.buffers)] = addresses

    def __call__(self, *addresses: int) -> None:
        self._write_addresses(*addresses)
        if status := self._launch():
            self.fail(status)

    def fail(self, status: int) -> NoReturn:
        self.faulty_nest, fault = divmod(status, 256)
        raise Fault(fault).error(self.segment.nests[self.faulty_nest].source)


def _fills_l2(segment: Segment, sizes: Mapping[Symbol, int]) -> bool:
    """Each instruction then takes longer, and a second core brings a second cache."""
    tensors = (*segment.buffers, *segment.in_arena)
    size = sum(size_value(tensor.size, sizes) * tensor.dtype.itemsize for tensor in tensors)
    return size >= WAKING_L2_SHARE * host_target(cores=1).l2_bytes


class Wait(enum.IntEnum):
    """What a thread waits for before it starts a nest."""

    NOTHING = 0
    BARRIER = 1
    LAST_TO_ARRIVE = 2
    """Every thread reports that it has come this far, and only the last one runs the nest."""
    SAME_THREAD = 3
    """The thread that was the last to arrive runs this nest too."""


class Team(NamedTuple):
    """The threads of one nest. These are a step's fields in `launcher.ll`, after its arguments."""

    size: int
    first: int
    wait: Wait


class Ahead(NamedTuple):
    """The weights that threads fetch before they need them. These are a step's last fields."""

    slot: int
    size: int
    most: int
    """The next large weight, its bytes or 0, and how many a thread may fetch while it waits."""
    small: int
    """The address of a list of small ones that the launch's tail reads, such as a norm's."""


class _Fetching:
    """An `Ahead` for each nest of the launches. `slots` has the weights."""

    def __init__(self, launches: Sequence[KernelLaunch], slots: Mapping[Tensor, int]) -> None:
        def weights(nests: Sequence[CompiledNest]) -> list[tuple[int, int]]:
            return [
                (example_bytes(t), slots[t]) for nest in nests for t in nest.inputs if t in slots
            ]

        self._lists, steps = [_words([0])], list[Ahead]()
        most = host_target(cores=1).l2_bytes // AWAITED_L2_SHARE
        coming = Ahead(0, 0, most, self._lists[0].ctypes.data)
        for launch in reversed(launches):
            steps += [coming] * len(launch.tail)
            size, slot = max(weights(launch.independent), default=(0, 0))
            is_large = size >= SMALLEST_AWAITED_WEIGHT
            coming = coming._replace(slot=slot, size=size) if is_large else coming
            steps += [coming] * len(launch.independent)
            small = (pair for pair in weights(launch.tail) if 0 < pair[0] < SMALLEST_AWAITED_WEIGHT)
            if is_large:
                self._lists.append(_words([*itertools.chain(*small), 0]))
                steps[-1] = coming._replace(small=self._lists[-1].ctypes.data)
        self.steps = steps[::-1]


def deal(
    launches: Sequence[KernelLaunch], work: Sequence[int], is_parallel: Sequence[bool], threads: int
) -> list[Team]:
    """A team for each nest of the launches, given its work and whether threads can share it."""
    if threads == 1:
        return [Team(1, 0, Wait.NOTHING)] * len(work)
    teams: list[Team] = []
    were_many = False

    def side_by_side(count: int) -> None:
        """No barrier is needed for as long as the first thread works alone."""
        nonlocal were_many
        span = slice(len(teams), len(teams) + count)
        shares = list(_shares(work[span], is_parallel[span], threads))
        are_many = any(share != (1, 0) for share in shares)
        wait = Wait.BARRIER if teams and (were_many or are_many) else Wait.NOTHING
        teams.extend(Team(*share, Wait.NOTHING if n else wait) for n, share in enumerate(shares))
        were_many = are_many

    for launch in launches:
        shared = sum(work[len(teams) : len(teams) + len(launch.independent)])
        if launch.independent:
            side_by_side(len(launch.independent))
        # A tail was small at the example sizes, but need not be at these.
        tail = sum(work[len(teams) : len(teams) + len(launch.tail)])
        for position in range(len(launch.tail)):
            if tail > serial_allowance(shared, threads):
                side_by_side(1)
            elif were_many:
                teams.append(Team(1, 0, Wait.SAME_THREAD if position else Wait.LAST_TO_ARRIVE))
            else:
                teams.append(Team(1, 0, Wait.NOTHING))
    return teams


def _shares(
    work: Sequence[int], is_parallel: Sequence[bool], threads: int
) -> Iterator[tuple[int, int]]:
    """For each nest, how many threads and the first, with the work laid end to end across them."""
    total, done = sum(work), 0
    longest = max((amount for amount, shares in zip(work, is_parallel) if not shares), default=0)
    # If nearly all the work is one thread's, that should be the caller's, which is awake.
    everyone = _worth_waking(total, threads) if 2 * (total - longest) >= PARALLEL_WORK else 1
    for amount, may_share in zip(work, is_parallel):
        size = _worth_waking(amount, threads) if may_share else 1
        middle = (2 * done + amount) * everyone // max(2 * total, 1)
        yield size, min(max(middle - size // 2, 0), everyone - size)
        done += amount


def _worth_waking(work: int, threads: int) -> int:
    return max(min(2 * work // PARALLEL_WORK, threads), 1)


def _words(values: Sequence[int]) -> np.ndarray[Any, np.dtype[np.int64]]:
    return np.array(values, np.int64)


@functools.cache
def launcher() -> tuple[LoadedCode, Callable[..., int]]:
    source, target = Path(__file__).with_suffix(".ll").read_text(), host_target(cores=1)
    code = support_code(source + pause_function(target.triple), target, ["launch"])
    # CFUNCTYPE releases the GIL for the call. Declaring the argument would only add a conversion.
    return code, ctypes.CFUNCTYPE(ctypes.c_int64)(code.addresses["launch"])
