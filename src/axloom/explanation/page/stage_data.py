"""The graph of patterns after each stage of fusion, as the page's data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from axloom.compiler.fusion.dump import Snapshot
from axloom.compiler.fusion.patterns import Pattern
from axloom.explanation.page.document import Data
from axloom.explanation.page.folding import folds_in
from axloom.explanation.page.listings import definitions, type_of
from axloom.explanation.page.sources import Sources
from axloom.explanation.page.wording import STAGE_PURPOSES, label_of, name_of_kind
from axloom.explanation.short_names import short_name
from axloom.explanation.source_lines import source_lines
from axloom.ir.expr import Call, Tensor, walk
from axloom.ir.graph import Node, Reduce, Scan, joined_origins
from axloom.ir.index import hint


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
