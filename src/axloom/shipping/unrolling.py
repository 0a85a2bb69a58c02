"""Repeats the kernels of the one layer that `repeats.py` has left, for each of the model's layers.

    y = nest(<x>, <w>)            y1 = nest(x0, w1)
    logits = nest(<last>)   =>    y2 = nest(y1, w2)
                                  logits = nest(y2)

The program is right for any values of its stand-ins. Its nests fall into *sections* by what they
depend on: those before the first repeat, those of that repeat, those after it, and so on. If only
the graph's outputs pass from a repeat to another section, it may run any number of times.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from axloom.costs import PARALLEL_WORK
from axloom.ir.expr import Tensor
from axloom.ir.index import hint
from axloom.runtime.program import CompiledNest, EntryPoint, KernelLaunch, Program
from axloom.shipping.repeats import Repeat, Rolled
from axloom.shipping.weights import Meaning
from axloom.targets.assembly import with_dependences


class EntangledError(Exception):
    """A nest of a repeat shares a tensor with another section, other than through an output."""


class Unroller:
    def __init__(self, rolled: Rolled, inputs: Mapping[str, Tensor]) -> None:
        self._rolled, self._given = rolled, inputs
        self._repeats = {2 * k + 1: repeat for k, repeat in enumerate(rolled.repeats)}
        """By section."""
        self.inputs = {name: t for name, t in inputs.items() if name not in rolled.stand_ins}
        """By name, with those of every layer."""
        self._copies: dict[Tensor, list[Tensor]] = {}
        """For a tensor of a repeat, the one that it is each time."""
        self._known_from = {
            inputs[name]: number for number, names in enumerate(rolled.sections) for name in names
        }
        for repeat in rolled.repeats:
            for name, times in repeat.named.items():
                self.inputs |= {n: replace(inputs[name]) for n in times if n not in self.inputs}
                self._copies[inputs[name]] = [self.inputs[each] for each in times]

    def unrolled(self, program: Program) -> Program:
        call, prepare = program.call, program.prepare
        if prepare:
            lasting = {*self._given.values(), *prepare.outputs}
            prepare = replace(self._entry(prepare, ()), outputs=self._every(prepare.outputs))
            # A tensor that both entry points compute has nothing to do with itself in the other.
            self._known_from = {t: n for t, n in self._known_from.items() if t in lasting}
            self._copies = {t: copies for t, copies in self._copies.items() if t in lasting}
        call = self._entry(call, call.outputs)
        results = []
        for number, time in self._rolled.results:
            made = call.outputs[number]
            _require((made in self._copies) == (time is not None))
            results.append(made if time is None else self._copies[made][time])
        state, updated = self._every(call.state), self._every(call.updated)
        call = replace(call, outputs=tuple(results), state=state, updated=updated)
        return replace(program, call=call, prepare=prepare)

    def meanings(self, meanings: Mapping[Tensor, Meaning]) -> dict[Tensor, Meaning]:
        """For the outputs of the unrolled program's `prepare`."""
        named = {n: times for each in self._rolled.repeats for n, times in each.named.items()}
        return {
            copy: Meaning(formula, tuple(named[n][time] if n in named else n for n in weights))
            for tensor, (formula, weights) in meanings.items()
            for time, copy in enumerate(self._every([tensor]))
        }

    def _every(self, tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(each for tensor in tensors for each in self._copies.get(tensor, [tensor]))

    def _entry(self, entry: EntryPoint, links: Sequence[Tensor]) -> EntryPoint:
        """`links` are the graph's outputs. What prepares the weights has none."""
        steps, work, left = list[KernelLaunch](), entry.conditions.work, dict[Tensor, Tensor]()
        for number, launches in enumerate(self._sections(entry)):
            if (repeat := self._repeats.get(number)) is None:
                _append(steps, launches, left)
                continue
            nests = [nest for launch in launches for nest in launch.nests]
            work += (repeat.count - 1) * sum(nest.work for nest in nests)
            for tensor in (t for nest in nests for t in nest.outputs if t not in self._copies):
                _require(tensor not in entry.inputs)
                self._copies[tensor] = [replace(tensor) for _ in range(repeat.count)]
            if links:
                self._link(repeat, number, links, left)
            own = [t for t in self._copies if self._known_from[t] == number]
            for time in range(repeat.count):
                _append(steps, launches, left | {t: self._copies[t][time] for t in own})
        inputs = tuple(self.inputs.values())
        conditions = replace(entry.conditions, work=work)
        return replace(
            entry, conditions=conditions, inputs=inputs, steps=with_dependences([*steps])
        )

    def _link(
        self, repeat: Repeat, number: int, links: Sequence[Tensor], left: dict[Tensor, Tensor]
    ) -> None:
        """`left` gets what the repeat leaves for the stand-ins of later sections."""

        def made(output: int) -> list[Tensor]:
            _require(self._known_from.get(links[output]) == number)
            return self._copies[links[output]]

        for name, (first, later) in repeat.carried.items():
            _require(self._known_from.get(links[first], number) < number)
            _require(links[first] not in self._copies)
            self._copies[self._given[name]] = [links[first], *made(later)[:-1]]
        left.update({self._given[name]: made(k)[-1] for name, k in repeat.leaving.items()})

    def _sections(self, entry: EntryPoint) -> list[list[KernelLaunch]]:
        """Each nest follows those that wrote what it uses, or that used what it overwrites."""
        known, users = self._known_from, defaultdict[Tensor, set[int]](set)
        sections: list[list[KernelLaunch]] = [[] for _ in self._rolled.sections]
        for launch in entry.steps:
            assert isinstance(launch, KernelLaunch)
            placed: dict[CompiledNest, int] = {}
            for nest in launch.nests:
                used = (*nest.arguments, *(nest.undo.arguments if nest.undo else ()))
                earlier = (number for tensor in nest.outputs for number in users[tensor])
                placed[nest] = number = max([*earlier, *(known.get(t, 0) for t in used)])
                _require(all(known.get(t) not in self._repeats or known[t] == number for t in used))
                known.update(dict.fromkeys(nest.outputs, number))
                for tensor in used:
                    users[tensor].add(number)
            for number in set(placed.values()):
                sections[number].append(launch.only({n for n in placed if placed[n] == number}))
        _require(all(users[t] == {known[t]} for t in users if known.get(t) in self._repeats))
        return sections


def _require(holds: bool) -> None:
    if not holds:
        raise EntangledError


def _append(
    steps: list[KernelLaunch], launches: Sequence[KernelLaunch], names: Mapping[Tensor, Tensor]
) -> None:
    """A small first launch becomes the tail of the one before, as it would have in one graph."""
    for launch in launches:
        first, tail = (
            tuple(_renamed(n, names) for n in ns) for ns in (launch.independent, launch.tail)
        )
        may_follow = launch is launches[0] and steps and len(first) == 1
        if may_follow and hint(sum(n.work for n in steps[-1].tail + first + tail)) <= PARALLEL_WORK:
            steps[-1] = replace(steps[-1], tail=steps[-1].tail + first + tail)
        else:
            steps.append(replace(launch, independent=first, tail=tail))


def _renamed(nest: CompiledNest, names: Mapping[Tensor, Tensor]) -> CompiledNest:
    inputs, outputs = (tuple(names.get(t, t) for t in ts) for ts in (nest.inputs, nest.outputs))
    undo = nest.undo and _renamed(nest.undo, names)
    return replace(nest, inputs=inputs, outputs=outputs, undo=undo)
