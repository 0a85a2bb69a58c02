"""Running an entry point on the CPU. Each run of launches between host calls is a *segment*, and
takes one native call. Tensors that the framework never sees lie in an arena."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from axloom import costs
from axloom.errors import IndexOutOfRangeError, IntegerDivisionError
from axloom.ir.expr import Tensor, example_bytes
from axloom.ir.index import Index, Symbol, nested_atoms, size_value
from axloom.runtime.abi import ALIGNMENT
from axloom.runtime.cpu.launcher import Segment, SegmentCall
from axloom.runtime.host import Host
from axloom.runtime.program import EntryPoint, HostCall, KernelLaunch, SizeValues
from axloom.runtime.runner import Picker, Runner, Stopwatch
from axloom.runtime.workspace import BoundStep, Workspace


@dataclass
class Arena:
    """The layout of a call's private memory at given sizes, and its segments at those sizes.

    Making one takes time for every nest, and each token of a generation has new sizes. So the
    latest also serves other sizes for which it has room.
    """

    calls: dict[Segment, SegmentCall]
    offsets: dict[Tensor, int]
    room: dict[Index, int]
    """For the bytes that a tensor takes, the fewest that any such tensor was given."""
    scratch: int
    """The offset of the kernels' scratch, which follows the tensors."""
    size: int
    sizes: Mapping[Symbol, int]
    """Those that its calls now have."""

    def resize(self, sizes: Mapping[Symbol, int], _values: object = None) -> None:
        if self.sizes is not sizes:
            self.sizes = {}  # An interruption must not leave it true of only some calls.
            for call in self.calls.values():
                call.resize(sizes)
            self.sizes = sizes

    def has_room_for(self, sizes: Mapping[Symbol, int]) -> bool:
        self.sizes = {}
        fits = all(size_value(size, sizes) <= room for size, room in self.room.items())
        return fits and all(call.has_scratch_for(sizes) for call in self.calls.values())


def _with_spare_room(size: int) -> int:
    fewest, most = costs.SPARE_BYTES
    size += min(max(size, fewest), most)
    return size + -size % ALIGNMENT


class CpuRunner(Runner):
    def __init__(
        self,
        entry: EntryPoint,
        host: Host,
        state: Picker | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        """With a `stopwatch`, each launch is a native call of its own, and is timed."""
        self._stopwatch, self._pickers = stopwatch, dict[Segment, tuple[Picker, ...]]()
        launches = [step for step in entry.steps if isinstance(step, KernelLaunch)]
        seen_outside = (t for s in entry.steps if isinstance(s, HostCall) for t in s.buffers)
        hosted = {*entry.inputs, *entry.state, *seen_outside, *entry.outputs}
        ends = set(launches if stopwatch else _where_inputs_die(entry, launches))
        self.parts = list(_segments_and_calls(entry, ends, hosted))
        # Only a failure runs these. They count as the last uses of what they read.
        undos = [KernelLaunch((n.undo,)) for launch in launches for n in launch.nests if n.undo]
        self._undos = [Segment([undo], hosted, set(entry.state)) for undo in undos]
        self._bins = [
            (tensors, {t.size * t.dtype.itemsize for t in tensors})
            for tensors in _share_memory([*launches, *undos], hosted)
        ]
        uses = [part.buffers for part in (*self.parts, *self._undos)]
        super().__init__(entry, uses, host, state)

    def arena(
        self, sizes: Mapping[Symbol, int], threads: int, room_for: Callable[[int], int] = int
    ) -> Arena:
        """`room_for` gives the bytes to set aside, from those that are needed at these sizes."""
        threads = threads if self._host.openmp else 1
        segments = (part for part in (*self.parts, *self._undos) if isinstance(part, Segment))
        calls = {each: SegmentCall(each, sizes, threads, room_for) for each in segments}
        offsets: dict[Tensor, int] = {}
        room: dict[Index, int] = {}
        scratch = 0
        for tensors, wanted in self._bins:
            offsets.update(dict.fromkeys(tensors, scratch))
            given = max(n if isinstance(n, int) else room_for(size_value(n, sizes)) for n in wanted)
            given += -given % ALIGNMENT
            room |= {n: min(room.get(n, given), given) for n in wanted if not isinstance(n, int)}
            scratch += given
        size = scratch + max((call.scratch_bytes for call in calls.values()), default=0)
        return Arena(calls, offsets, room, scratch, size, sizes)

    def fail(
        self, arena: Arena, start: int, status: int, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        """Undoes the writes of a direct call that met a fault, and raises its error."""
        values = [*inputs, *self._padding]
        for tensor, output in zip(self.entry.outputs, outputs):
            values[self._position[tensor]] = output
        call = next(iter(arena.calls.values()))
        self._place(arena, start)
        self._rollback(arena).on_fault(lambda _: call.fail(status), call)(values)

    def _place(self, arena: Arena, start: int) -> None:
        addresses = {tensor: start + offset for tensor, offset in arena.offsets.items()}
        for call in arena.calls.values():
            call.place(addresses, start + arena.scratch, self._host.openmp)

    def _rollback(self, arena: Arena) -> _Rollback:
        return _Rollback([self._launching(arena.calls[undo]) for undo in self._undos])

    def _arena_in(self, workspace: Workspace, sizes: Mapping[Symbol, int], threads: int) -> Arena:
        key, most = (self.entry, threads), self.workspaces.most_bytes
        latest: Arena | None = workspace.layouts.get(key)
        is_near = latest and all(call.is_dealt_for(sizes) for call in latest.calls.values())
        if latest and is_near and latest.has_room_for(sizes):
            return latest
        # Sizes that have changed once are likely to change again.
        arena = self.arena(sizes, threads, _with_spare_room if latest else int)
        if latest and most is not None and arena.size > most:
            arena = self.arena(sizes, threads)
        self._place(arena, workspace.reserve(arena.size, most))
        workspace.layouts[key] = arena
        return arena

    def _bind(self, workspace: Workspace, values: SizeValues, threads: int) -> list[BoundStep]:
        sizes, before = self.entry.conditions.bound(values), next(reversed(workspace.steps), None)
        arena = self._arena_in(workspace, sizes, threads)
        rollback, calls = self._rollback(arena), arena.calls
        steps: list[BoundStep] = [functools.partial(arena.resize, sizes)] if sizes else []
        steps += [self._allocating(self._born[-1], sizes)] if self._born[-1] else []
        for number, part in enumerate(self.parts):
            if self._born[number]:
                steps.append(rollback.on_error(self._allocating(self._born[number], sizes)))
            if isinstance(part, Segment):
                run = rollback.on_fault(self._launching(calls[part]), calls[part])
            else:
                run = rollback.on_error(self._calling(part, sizes))
            if self._stopwatch:
                run = self._stopwatch.timing(self.entry.steps[number], run)
            steps.append(run)
            if number < len(self.parts) - 1:
                steps.append(self._releasing(self._dying[number]))
        workspace.remember((values, threads, self.entry), steps, arena.size)
        changes = zip(sizes.items(), before[0] if before else values)
        match [(symbol, now - old) for (symbol, now), old in changes if now != old]:
            case [(symbol, 1)] if symbol in self._private_symbols:
                # It will go on growing, as a text does. Binding it now takes a fraction of the
                # time that it would after a call, which empties the caches of Python's code.
                for step in range(1, costs.SIZES_BOUND_AHEAD):
                    if not arena.has_room_for(later := {**sizes, symbol: sizes[symbol] + step}):
                        break
                    key = tuple(later.values()), threads, self.entry
                    workspace.keep(key, [functools.partial(arena.resize, later), *steps[1:]])
        return steps

    @functools.cached_property
    def _private_symbols(self) -> set[Symbol]:
        """Those that only kernels use, and no host call or allocation."""
        if not all(isinstance(part, Segment) for part in self.parts):
            return set()
        sizes = {size for born in self._born for t in born for size in (*t.shape, *t.layout)}
        return set(self.entry.conditions.symbols).difference(*map(nested_atoms, sizes))

    def _launching(self, call: SegmentCall) -> BoundStep:
        if call.segment not in self._pickers:
            tensors = call.segment.given, call.segment.state
            self._pickers[call.segment] = tuple(map(self._picker, tensors))
        address, (pick, pick_state) = self._host.address, self._pickers[call.segment]
        if not call.segment.state:
            return lambda values: call(*map(address, pick(values)))
        first = self._position[call.segment.state[0]]

        def launch(values: list[Any]) -> None:
            # The tensors of a state are made together and never move, so one stands for them all.
            if not call.placed_state or call.placed_state() is not values[first]:
                call.placed_state = None
                call.place_state(list(map(address, pick_state(values))))
                call.placed_state = weakref.ref(values[first])
            call(*map(address, pick(values)))

        return launch


def _segments_and_calls(
    entry: EntryPoint, ends: Container[KernelLaunch], hosted: Container[Tensor]
) -> Iterator[Segment | HostCall]:
    """A segment ends before a host call, and after each launch in `ends`."""
    launches: list[KernelLaunch] = []
    state = set(entry.state)
    for step, following in itertools.pairwise([*entry.steps, None]):
        if isinstance(step, KernelLaunch):
            launches.append(step)
            if step in ends or not isinstance(following, KernelLaunch):
                yield Segment(launches, hosted, state)
                launches = []
        elif step:
            yield step


def _where_inputs_die(entry: EntryPoint, launches: list[KernelLaunch]) -> Iterator[KernelLaunch]:
    """The launches after which to return to Python, which alone can free the framework's tensors.

    A backward pass then frees its saved values while it makes the gradients.
    """
    last_use = {buffer: launch for launch in launches for buffer in launch.buffers}
    dying: dict[object, int] = defaultdict(int)
    for tensor in entry.inputs if entry.consumes_inputs else ():
        dying[last_use.get(tensor)] += example_bytes(tensor)
    dead = 0
    for step in entry.steps:
        dead = dead + dying[step] if isinstance(step, KernelLaunch) else 0
        if dead >= costs.BYTES_WORTH_FREEING and isinstance(step, KernelLaunch):
            dead = 0
            yield step


def _share_memory(launches: list[KernelLaunch], hosted: Container[Tensor]) -> list[list[Tensor]]:
    """Deal the arena's tensors into bins, each of tensors that are never live together.

    Liveness does not depend on sizes, so the bins serve every size: a bin is as large as its
    largest member.
    """
    last_use = {buffer: launch for launch in launches for buffer in launch.buffers}
    bins: list[list[Tensor]] = []
    sizes: list[int] = []
    free: list[int] = []
    freed_after: dict[KernelLaunch, list[int]] = defaultdict(list)
    for launch in launches:
        for tensor in (t for nest in launch.nests for t in nest.outputs):
            if tensor in hosted or tensor not in last_use:  # An in-place write has its bin.
                continue
            size = example_bytes(tensor)
            # The bin freed last is preferred, as it is the likeliest to be in cache.
            near = [b for b in reversed(free) if size / 2 <= sizes[b] <= size * 8]
            chosen = min(near, key=lambda b: abs(sizes[b] - size), default=len(bins))
            if near:
                free.remove(chosen)
            else:
                bins.append([])
                sizes.append(0)
            bins[chosen].append(tensor)
            sizes[chosen] = max(sizes[chosen], size)
            freed_after[last_use.pop(tensor)].append(chosen)
        free += freed_after.pop(launch, [])
    return bins


class _Rollback:
    """Wraps a call's steps, in order, so that a failure undoes the earlier writes to arguments."""

    def __init__(self, undos: Sequence[BoundStep]) -> None:
        """There is one of `undos` for each nest that has an undo, in order."""
        self._undos, self._writes = undos, 0

    def on_error(self, step: BoundStep) -> BoundStep:
        """For a step that writes to no argument."""
        undos = self._undos[: self._writes]

        def run(values: list[Any]) -> None:
            try:
                step(values)
            except Exception:
                _undo(undos, values)
                raise

        return run if undos else step

    def on_fault(self, launch: BoundStep, call: SegmentCall) -> BoundStep:
        """A write that can be undone runs alone, so all those before the fault are complete."""
        writes_before = []
        for nest in call.segment.nests if self._undos else ():
            writes_before.append(self._writes)
            self._writes += nest.undo is not None
        undos = self._undos[: self._writes]

        def run(values: list[Any]) -> None:
            try:
                launch(values)
            except (IndexOutOfRangeError, IntegerDivisionError):
                _undo(undos[: writes_before[call.faulty_nest]], values)
                raise

        return run if undos else launch


def _undo(undos: Sequence[BoundStep], values: list[Any]) -> None:
    for undo in reversed(undos):
        undo(values)
