"""A loaded model's weights, and what its plans have computed from them.

Packing only moves a weight's elements, so the file's copy is dropped once it is packed, unless a
plan reads it too. Whoever needs it later gets it back from the panels, bit for bit. So the model
takes about the memory of its file, and never needs the file again.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from axloom import costs
from axloom.errors import LimitError
from axloom.interruptions import interruptible
from axloom.ir import codec
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, example_bytes
from axloom.runtime.abi import ALIGNMENT
from axloom.runtime.compiling import compilation_lock
from axloom.runtime.cpu.runner import CpuRunner
from axloom.runtime.memory import lasting_memory
from axloom.runtime.program import EntryPoint, KernelLaunch, Program
from axloom.shipping.container import Weight
from axloom.shipping.host import ModelHost


class Layout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]


class Meaning(NamedTuple):
    """Equal for tensors with equal contents, so that a model's plans share what they compute."""

    formula: str
    """A digest of how it follows from `weights`."""
    weights: tuple[str, ...]


class Compiled(NamedTuple):
    """The call takes only the model's arguments. The weights that it reads are among its state."""

    program: Program
    weights: dict[Tensor, str]
    meanings: dict[Tensor, Meaning]
    """Of what `program.prepare` computes."""
    inverses: dict[str, str]
    """For some formulas, the encoding of a graph from the result to the weight."""


class Weights(Mapping[str, Weight]):
    """Looking a weight up may unpack it. `layouts` and `elements` never do."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self.layouts = {name: Layout(w.dtype, w.array.shape) for name, w in weights.items()}
        self.elements = sum(w.array.size for w in weights.values())
        self.packed: dict[Meaning, NDArray[np.uint8]] = {}
        self._held = {name: w.array for name, w in weights.items()}
        self._alive = weakref.WeakValueDictionary(self._held)
        self._inverses: dict[str, tuple[Meaning, str]] = {}
        self._unpackers: dict[str, Any] = {}
        self._host = ModelHost().for_constants()

    def __len__(self) -> int:
        return len(self.layouts)

    def __iter__(self) -> Iterator[str]:
        return iter(self.layouts)

    def __contains__(self, name: object) -> bool:
        return name in self.layouts

    def __getitem__(self, name: str) -> Weight:
        dtype, shape = self.layouts[name]
        with compilation_lock:
            if (array := self._alive.get(name)) is None:
                array = self._alive[name] = self._unpacked(*self._inverses[name]).reshape(shape)
                array.flags.writeable = False
        return Weight(dtype, array)

    def states(self, plans: Sequence[Compiled], most_bytes: int) -> list[list[NDArray[Any]]]:
        """The state of each call. Plans that are given together read each weight while it lasts."""
        with compilation_lock:
            read = (each.weights.get(t) for each in plans for t in each.program.call.state)
            kept = {name: self[name].array for name in read if name is not None}
            self._pack(plans, most_bytes)
        return [
            [
                kept[each.weights[t]] if t in each.weights else self.packed[each.meanings[t]]
                for t in each.program.call.state
            ]
            for each in plans
        ]

    def _pack(self, plans: Sequence[Compiled], most_bytes: int) -> None:
        """A few weights at a time, so that little is held twice."""
        jobs: dict[Meaning, tuple[int, Tensor]] = {}
        for number, each in enumerate(plans):
            if (wanted := sum(map(example_bytes, each.meanings))) > most_bytes:
                raise LimitError.of_bytes(wanted, most_bytes, "packed weights")
            for tensor, meaning in each.meanings.items():
                if meaning not in self.packed:
                    jobs.setdefault(meaning, (number, tensor))
        sizes = {meaning: example_bytes(tensor) for meaning, (_, tensor) in jobs.items()}
        # One mapping gets huge pages throughout, which separate ones among freed weights would not.
        total = sum(size + -size % ALIGNMENT for size in sizes.values())
        free = np.frombuffer(lasting_memory(total + ALIGNMENT), np.uint8)
        uses = Counter(name for meaning in jobs for name in meaning.weights)
        for batch in self._batches(sizes):
            made = {}
            for meaning in batch:
                size = sizes[meaning]
                made[meaning], free = free[:size], free[size + -size % ALIGNMENT :]
            for number, each in enumerate(plans):
                if own := {jobs[m][1]: made[m] for m in batch if jobs[m][0] == number}:
                    self._compute(each, own, most_bytes)
            self.packed.update(made)
            for meaning in batch:
                uses.subtract(meaning.weights)
                if inverse := plans[jobs[meaning][0]].inverses.get(meaning.formula):
                    self._inverses.setdefault(meaning.weights[0], (meaning, inverse))
            for name in (name for meaning in batch for name in meaning.weights):
                if not uses[name] and name in self._inverses:
                    self._held.pop(name, None)

    def _batches(self, sizes: Mapping[Meaning, int]) -> Iterator[list[Meaning]]:
        """What follows from one weight stays together."""
        order = {name: number for number, name in enumerate(self.layouts)}

        def place(meaning: Meaning) -> int:
            sized = ((math.prod(self.layouts[n].shape), order[n]) for n in meaning.weights)
            return max(sized, default=(0, 0))[1]

        batch: list[Meaning] = []
        for _, together in itertools.groupby(sorted(sizes, key=place), place):
            batch += together
            if sum(sizes[meaning] for meaning in batch) >= costs.PACKED_TOGETHER_BYTES:
                yield batch
                batch = []
        if batch:
            yield batch

    def _compute(
        self, plan: Compiled, results: Mapping[Tensor, NDArray[Any]], most_bytes: int
    ) -> None:
        """A nest may compute more than `results`, and so read other weights than theirs."""
        assert plan.program.prepare
        part = _part_for(plan.program.prepare, list(results))
        read = {t: self[plan.weights[t]].array for t in part.inputs}
        runner = CpuRunner(replace(part, inputs=(*read, *results)), self._host)
        runner.workspaces.most_bytes = most_bytes
        runner.run_once([*read.values(), *results.values()])

    @interruptible
    def _unpacked(self, meaning: Meaning, inverse: str) -> NDArray[Any]:
        from axloom import pipeline
        from axloom.options import Options

        if inverse not in self._unpackers:
            graph = codec.loads(inverse)
            self._unpackers[inverse] = pipeline.compile_graph(graph, Options(), self._host)
        array: NDArray[Any] = self._unpackers[inverse]([self.packed[meaning]])[0]
        return array


def _part_for(entry: EntryPoint, results: Sequence[Tensor]) -> EntryPoint:
    """Only the nests and inputs that `results` need."""
    needed, steps = set(results), list[KernelLaunch]()
    for launch in reversed(entry.steps):
        assert isinstance(launch, KernelLaunch)
        live = set()
        for nest in reversed(launch.nests):
            if not needed.isdisjoint(nest.outputs):
                needed.update(nest.inputs)
                live.add(nest)
        steps += [launch.only(live)] if live else []
    inputs = tuple(tensor for tensor in entry.inputs if tensor in needed)
    return replace(entry, inputs=inputs, steps=tuple(reversed(steps)), outputs=())
