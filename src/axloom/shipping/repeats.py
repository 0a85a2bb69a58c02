"""Finds the layers that repeat in a file's graph, and leaves one of each for the compiler.

    x0 = embed(ids); mask = ...            x0 = embed(ids); mask = ...
    x1 = layer(x0, mask, w1)               y = layer(<x>, mask, <w>)       three times
    x2 = layer(x1, mask, w2)        =>     logits = head(<last>)
    x3 = layer(x2, mask, w3)
    logits = head(x3)                      <x> is x0, then y.  <w> is w1, w2, w3.  <last> is y.

A *stand-in*, such as `<x>`, is a further input of the graph, so no pass can assume anything of it.
The layers have the same text but for their reads, and so checking one checks all. `unrolling.py`
then repeats the layer's kernels. This works on JSON that nothing has checked yet.
"""

from __future__ import annotations

import contextlib
import itertools
import marshal
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from axloom import costs

Reference: TypeAlias = int | str
"""A tensor, as the file names it."""
_Result: TypeAlias = tuple[int, int]
"""An operation's position, and the number of one of its results."""
_Read: TypeAlias = _Result | str
_MOST_PERIODS = 256


@dataclass
class Repeat:
    """How one layer stands for several. Numbers are those of the rolled graph's outputs."""

    count: int
    operations: range
    named: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For an input of the layer, the weight or argument that it is each time."""
    carried: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For a stand-in, its value at the first time, and at each later one."""
    leaving: dict[str, int] = field(default_factory=dict)
    """The stand-ins for what the last time leaves to later operations."""


@dataclass
class Rolled:
    operations: list[Any]
    outputs: list[Reference]
    state: dict[str, Reference]
    """The new values of those states that the operations still name."""
    results: list[tuple[int, int | None]]
    """For each of the model's results, its output; and if a repeat makes it, at which time."""
    stand_ins: dict[str, Reference] = field(default_factory=dict)
    """For each, a tensor of its shape and dtype."""
    repeats: list[Repeat] = field(default_factory=list)

    @property
    def sections(self) -> list[list[str]]:
        """The inputs that become known in each: none, a repeat's, what it leaves, and so on."""
        pairs = (([*each.named, *each.carried], [*each.leaving]) for each in self.repeats)
        return [[], *itertools.chain(*pairs)]

    @staticmethod
    def whole(operations: list[Any], results: list[Any], state: dict[str, Any]) -> Rolled:
        return Rolled(operations, results, state, [(k, None) for k in range(len(results))])


def with_repeats_rolled(
    whole: Rolled, layouts: Mapping[str, object], weights: Container[str]
) -> Rolled | None:
    """None if nothing repeats. `layouts` are equal for inputs that can take each other's place."""
    # The decoder says what is wrong with a malformed graph.
    with contextlib.suppress(LookupError, TypeError, ValueError, RecursionError):
        graph = _Graph(whole, layouts, weights)
        if runs := list(graph.runs(0, len(graph.operations))):
            return _Writer(graph).rolled(runs)
    return None


class _Operation(NamedTuple):
    source: dict[str, Any]
    text: int
    """Equal for operations that differ only in which tensors they read."""
    reads: list[_Read]


class _Run(NamedTuple):
    start: int
    period: int
    times: int
    reads: dict[tuple[_Read, ...], list[tuple[int, int]]]
    """The reads that differ from time to time, each with its operations and places among theirs."""
    leaving: list[_Result]

    @property
    def end(self) -> int:
        return self.start + self.period * self.times


class _Graph:
    def __init__(self, whole: Rolled, layouts: Mapping[str, object], weights: Container[str]):
        made: list[_Result] = []
        texts: dict[bytes, int] = {}

        def read(reference: Any) -> _Read:
            if type(reference) is int and reference >= 0:
                return made[reference]
            if type(reference) is str and reference in layouts:
                return reference
            raise LookupError

        operations = []
        for position, source in enumerate(whole.operations):
            reads = [read(step[1]) for step in source["steps"] if step[0] == "read"]
            kinds = [layouts[each] if isinstance(each, str) else each[1] for each in reads]
            text = marshal.dumps(_reading(source, kinds), 2)  # As `repr`, but quicker.
            operations.append(_Operation(source, texts.setdefault(text, len(texts)), reads))
            made += [(position, k) for k in range(len(source["values"]))]
        results = list(map(read, whole.outputs))
        order = _in_layers(operations, results, lambda n: n in weights or n in whole.state)
        moved = {old: new for new, old in enumerate(order)}

        def now(each: _Read) -> _Read:
            return each if isinstance(each, str) else (moved[each[0]], each[1])

        ordered = (operations[position] for position in order)
        self.operations = [each._replace(reads=list(map(now, each.reads))) for each in ordered]
        self.results = list(map(now, results))
        self.state = {name: now(read(each)) for name, each in whole.state.items()}

    def runs(self, low: int, high: int) -> Iterator[_Run]:
        """In order. The stretch that saves the most operations is rolled first."""
        best, saved, length = None, 0, high - low
        least, longest = costs.FEWEST_REPEATED_OPERATIONS, length // costs.FEWEST_REPEATS
        for sample in (low + length // 2, low + length // 4, low + length * 3 // 4):
            periods = range(least, min(longest + 1, high - sample))
            for period in [p for p in periods if self._is_alike(sample, p)][:_MOST_PERIODS]:
                is_known = best and best.period == period and best.start <= sample < best.end
                if is_known or length - period <= saved:
                    continue
                start, stop = sample, sample + 1
                while start > low and self._is_alike(start - 1, period):
                    start -= 1
                while stop + period < high and self._is_alike(stop, period):
                    stop += 1
                run = self._cut(start, stop + period, period) if stop - start > saved else None
                if run and (run.times - 1) * period > saved:
                    best, saved = run, (run.times - 1) * period
        if best:
            yield from (*self.runs(low, best.start), best, *self.runs(best.end, high))

    def _is_alike(self, position: int, period: int) -> bool:
        one, other = self.operations[position], self.operations[position + period]
        return one.text == other.text and all(
            isinstance(a, str) or b in (a, (a[0] + period, a[1]))
            for a, b in zip(one.reads, other.reads)
        )

    def _cut(self, low: int, high: int, period: int) -> _Run | None:
        """Layers start where the fewest tensors cross. Those must be stored, so among such places
        one is best where they have several readers, as a residual has."""
        if high - low < period * costs.FEWEST_REPEATS:
            return None
        readers: dict[_Result, list[int]] = defaultdict(list)
        for position in range(low, low + period):
            pairs = zip(self.operations[position].reads, self.operations[position + period].reads)
            for one, other in pairs:
                if one != other and not isinstance(one, str):
                    readers[one[0] % period, one[1]].append(position - one[0])
        crossing, shared = Counter[int](), Counter[int]()
        for (phase, _), distances in readers.items():
            cuts = [(phase + k + 1) % period for k in range(min(max(distances), period))]
            crossing.update(cuts)
            shared.update(cuts if len(set(distances)) > 1 else ())
        price = {
            at: (crossing[at % period], -shared[at % period]) for at in range(low, low + period)
        }
        start = min(price, key=price.__getitem__)
        times = (high - start) // period
        # The first layer may make what all of them read, and the last may lack a part.
        for first, fewer in ((0, 0), (1, 1), (0, 1), (1, 2)):
            run = _Run(start + first * period, period, times - fewer, {}, [])
            if run.times >= costs.FEWEST_REPEATS and self._checked(run):
                return run
        return None

    def _checked(self, run: _Run) -> bool:
        """Whether one layer can stand for all of them. This fills in `run`."""
        start, period, end = run.start, run.period, run.end
        shifts = range(0, end - start, period)

        def is_moving(reads: Sequence[_Read], least: int) -> bool:
            if isinstance(first := reads[0], str) or not least <= first[0] < start + period:
                return False
            return all(each == (first[0] + by, first[1]) for each, by in zip(reads, shifts))

        around = (*self.operations[:start], *self.operations[end:])
        others = [each for operation in around for each in operation.reads]
        for position in range(start, start + period):
            columns = zip(*(self.operations[position + by].reads for by in shifts))
            for place, reads in enumerate(columns):
                if len(set(reads)) > 1:
                    run.reads.setdefault(reads, []).append((position, place))
                elif isinstance(reads[0], str) or reads[0][0] < start:
                    others.append(reads[0])
                else:
                    return False
        named = [reads for reads in run.reads if isinstance(reads[0], str)]
        if not all(is_moving(reads, start - period) for reads in run.reads.keys() - named):
            return False
        # A state is written in place, so it must belong to one layer, which gives its new value.
        uses = Counter(itertools.chain(others, self.results, self.state.values(), *named))
        state = dict(self.state)
        for names in (reads for reads in named if reads[0] in self.state):
            if any(uses[name] > 1 for name in names):
                return False
            if not is_moving([state.pop(str(name)) for name in names], start):
                return False
        read = dict.fromkeys((*others, *state.values()))
        run.leaving.extend(r for r in read if not isinstance(r, str) and start <= r[0] < end)
        return all(position >= end - period for position, _ in run.leaving)


def _in_layers(
    operations: Sequence[_Operation], results: Sequence[_Read], is_own: Callable[[str], bool]
) -> list[int]:
    """An order in which each layer is in one piece. What is made from weights or state alone moves
    down to its first reader. What only makes a new state, or copies a result, moves up."""
    inputs = [[each[0] for each in op.reads if not isinstance(each, str)] for op in operations]
    is_read, waiting = {each for own in inputs for each in own}, set[int]()
    feeding = {each[0] for each in results if not isinstance(each, str)}
    for position in reversed(range(len(operations))):
        feeding.update(inputs[position] if position in feeding else ())
    places: dict[int, int] = {}
    """For each operation that is not on the way to a result, the one that it can follow."""
    ends: dict[int, list[int]] = defaultdict(list)
    for position, (_, _, reads) in enumerate(operations):
        are_own = (is_own(each) if isinstance(each, str) else each[0] in waiting for each in reads)
        waiting.update([position] if reads and all(are_own) else ())
        is_end = position not in is_read
        if position not in feeding or (is_end and len(reads) == 1):
            after = (places.get(each, each) for each in inputs[position])
            places[position] = max(after, default=position)
        if is_end or not (position in waiting or position in places):
            ends[places.get(position, position)].append(position)
    order: dict[int, None] = {}

    def place(position: int) -> None:
        for each in inputs[position]:
            if each not in order:
                place(each)
        order[position] = None

    for position in itertools.chain(*map(ends.__getitem__, sorted(ends))):
        place(position)
    return list(order)


class _Writer:
    """Writes the graph again, with the first time of each run."""

    def __init__(self, graph: _Graph) -> None:
        self._graph, self._made = graph, Rolled([], [], {}, [])
        self._numbers: dict[_Read, Reference] = {}
        self._count, self._outputs, self._users = 0, dict[object, int](), Counter[object]()

    def rolled(self, runs: Sequence[_Run]) -> Rolled:
        graph, made, done = self._graph, self._made, 0
        for run in runs:
            self._copy(range(done, run.start), {})
            made.repeats.append(self._repeat(run))
            done = run.end
        self._copy(range(done, len(graph.operations)), {})
        for result in graph.results:
            time = None
            for run in runs:
                if not isinstance(result, str) and run.start <= result[0] < run.end:
                    time, phase = divmod(result[0] - run.start, run.period)
                    result = run.start + phase, result[1]
            made.results.append((self._output(result, (time,)), time))
        gone = {
            name for each in made.repeats for names in each.named.values() for name in names[1:]
        }
        made.state = {n: self._number(new) for n, new in graph.state.items() if n not in gone}
        return made

    def _repeat(self, run: _Run) -> Repeat:
        first = len(self._made.operations)
        repeat = Repeat(run.times, range(first, first + run.period))
        replaced: dict[tuple[int, int], str] = {}
        carried = {}
        for reads, places in run.reads.items():
            if reads[0] in self._graph.state:
                repeat.named[str(reads[0])] = tuple(map(str, reads))
            elif isinstance(reads[0], str) or reads[0][0] < run.start:
                replaced.update(dict.fromkeys(places, name := self._stand_in(reads[0])))
                if isinstance(reads[0], str):
                    repeat.named[name] = tuple(map(str, reads))
                else:
                    carried[name] = reads
        self._copy(range(run.start, run.start + run.period), replaced)
        for name, reads in carried.items():
            repeat.carried[name] = self._output(reads[0]), self._output(reads[1])
        for position, number in run.leaving:
            own = position - run.period * (run.times - 1), number
            self._numbers[position, number] = name = self._stand_in(own)
            repeat.leaving[name] = self._output(own)
        return repeat

    def _copy(self, positions: range, replaced: Mapping[tuple[int, int], str]) -> None:
        for position in positions:
            source, _, reads = self._graph.operations[position]
            own = [replaced.get((position, k)) or self._number(r) for k, r in enumerate(reads)]
            self._made.operations.append(_reading(source, own))
            for number in range(len(source["values"])):
                self._numbers[position, number] = self._count
                self._count += 1

    def _number(self, read: _Read) -> Reference:
        return read if isinstance(read, str) else self._numbers[read]

    def _stand_in(self, like: _Read) -> str:
        """No name in a file can be this."""
        self._made.stand_ins[name := f"\0{len(self._made.stand_ins)}"] = self._number(like)
        return name

    def _output(self, read: _Read, user: tuple[int | None] | None = None) -> int:
        """Links share an output, as do the results of different times. Two results never do."""
        key = (number := self._number(read)), user and self._users[number, user]
        self._users[number, user] += 1
        if key not in self._outputs:
            self._outputs[key] = len(self._made.outputs)
            self._made.outputs.append(number)
        return self._outputs[key]


def _reading(operation: Mapping[str, Any], tensors: Sequence[object]) -> dict[str, Any]:
    """The operation, with `tensors` in its reads."""
    given = iter(tensors)
    steps = [[s[0], next(given), *s[2:]] if s[0] == "read" else s for s in operation["steps"]]
    return {**operation, "steps": steps}
