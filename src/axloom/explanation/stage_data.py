"""The graph of patterns after each stage of fusion, as the page's data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from axloom.compiler.fusion.patterns import Pattern
from axloom.compiler.fusion.records import Snapshot
from axloom.explanation.page import Data, Sources
from axloom.explanation.source_lines import source_lines
from axloom.explanation.wording import STAGE_PURPOSES, label_of, name_of_kind, short_name
from axloom.ir.expr import Call, Tensor, walk
from axloom.ir.graph import Node, Reduce, Scan, joined_origins
from axloom.ir.index import hint
from axloom.ir.printer import Printer


class Patterns:
    """Numbers the distinct patterns. One stands for its like in other layers and stages."""

    def __init__(self, sources: Sources) -> None:
        self.data: list[Data] = []
        self._sources = sources
        self._by_likeness: dict[Hashable, int] = {}
        self._known: dict[Pattern, int] = {}

    def number(self, pattern: Pattern) -> int:
        if pattern not in self._known:
            origins = tuple(node.origins for node in pattern.members)
            likeness = pattern.kind, origins, _work(pattern), tuple(map(type_of, pattern.results))
            if likeness not in self._by_likeness:
                self._by_likeness[likeness] = len(self.data)
                self.data.append(self._described(pattern))
            self._known[pattern] = self._by_likeness[likeness]
        return self._known[pattern]

    def _described(self, pattern: Pattern) -> Data:
        origins = joined_origins(pattern.members)
        return {
            "kind": name_of_kind(pattern.kind),
            "operations": list(dict.fromkeys(short_name(each.operation) for each in origins)),
            "lines": self._sources.numbers(source_lines(origins)),
            "result": type_of(pattern.results[-1]) if pattern.results else "",
            "work": _work(pattern),
            "members": len(pattern.members),
            "loops": [hint(loop[pattern.nodes[-1]].extent) for loop in pattern.loops],
            "definitions": definitions(pattern.members),
        }


def stage_data(
    snapshots: Sequence[Snapshot], patterns: Patterns, step_of: Mapping[Tensor, int]
) -> list[Data]:
    """A stage has a `graph` only if that differs from the one before."""
    stages: list[Data] = []
    previous: tuple[list[int], list[tuple[int, int]]] | None = None
    for snapshot in snapshots:
        position = {number: place for place, number in enumerate(snapshot.patterns)}
        nodes = list(map(patterns.number, snapshot.patterns.values()))
        edges = [(position[p], position[c]) for p in position for c in snapshot.consumers[p]]
        stage: Data = {
            "name": snapshot.stage,
            "purpose": STAGE_PURPOSES.get(snapshot.stage, ""),
            "refused": [_refusal(snapshot, pair, position) for pair in snapshot.refused],
        }
        if (nodes, edges) != previous:
            stage["graph"] = {"nodes": nodes, "edges": edges, "folds": folds_in(nodes)}
        if snapshot.launches:
            stage["steps"] = [_step(pattern, step_of) for pattern in snapshot.patterns.values()]
        stages.append(stage)
        previous = nodes, edges
    return stages


def _work(pattern: Pattern) -> tuple[str, ...]:
    """Its primitives and combiners, which tell the parts of one operation apart."""
    names: list[str] = []
    for node in pattern.nodes:
        names += (expr.op for expr in walk(node.expressions) if isinstance(expr, Call))
        names += [node.combiner.name] if isinstance(node, Reduce | Scan) else []
    return tuple(dict.fromkeys(names))


def _refusal(snapshot: Snapshot, pair: tuple[int, int], position: Mapping[int, int]) -> Data:
    rule = snapshot.refused[pair]
    producer, reader = (snapshot.patterns[number] for number in pair)
    contractions = reader.contractions[:1] or producer.contractions[-1:]
    text = rule.value.format(
        producer=_name(producer.members[-1:]),
        reader=_name(reader.members[:1]),
        contraction=_name(contractions),
    )
    return {
        "from": position[pair[0]],
        "to": position[pair[1]],
        "label": label_of(rule),
        "text": text,
    }


def _name(nodes: Sequence[Node]) -> str:
    origins = joined_origins(nodes)
    return f"`{short_name(origins[-1].operation) if origins else 'copy'}`"


def _step(pattern: Pattern, step_of: Mapping[Tensor, int]) -> int | None:
    return next((step_of[t.storage] for t in pattern.results if t.storage in step_of), None)


def definitions(nodes: Sequence[Node]) -> str:
    return "\n".join(map(Printer().node, nodes))


def type_of(tensor: Tensor) -> str:
    """At the example sizes."""
    return f"{tensor.dtype}{list(map(hint, tensor.shape))}"


_LONGEST_LAYER = 512
_FEWEST_HIDDEN = 2
"""Two alike in a row are easier to read as they are."""


class Fold(NamedTuple):
    start: int
    period: int
    times: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.times

    @property
    def hidden(self) -> int:
        return self.period * (self.times - 1)


def folds_in(items: Sequence[Hashable]) -> list[Fold]:
    """In order, and apart. The fold that hides the most is taken first."""
    numbers: dict[Hashable, int] = {}
    sequence = np.array([numbers.setdefault(item, len(numbers)) for item in items])
    folds, stretches = [], [(0, len(items))]
    while stretches:
        start, end = stretches.pop()
        periods = range(1, min((end - start) // 2, _LONGEST_LAYER) + 1)
        found = (_longest(sequence[start:end], period, start) for period in periods)
        best = max(found, key=lambda fold: fold.hidden, default=None)
        if best and best.hidden >= _FEWEST_HIDDEN:
            folds.append(best)
            stretches += [(start, best.start), (best.end, end)]
    return sorted(folds)


def _longest(sequence: NDArray[np.int_], period: int, offset: int) -> Fold:
    breaks = np.flatnonzero(np.r_[True, sequence[period:] != sequence[:-period], True])
    lengths = np.diff(breaks) - 1
    longest = lengths.argmax()
    return Fold(offset + int(breaks[longest]), period, 1 + int(lengths[longest]) // period)
