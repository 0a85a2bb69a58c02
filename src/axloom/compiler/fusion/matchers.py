"""Matchers say where a stage applies. They compose with `&`, `|` and `~`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from axloom.compiler.fusion.mapping import has_offsets
from axloom.compiler.fusion.pattern_graph import PatternGraph
from axloom.compiler.fusion.patterns import Kind, connecting
from axloom.ir.graph import Scan

Pair: TypeAlias = tuple[int, int]
"""Two patterns, the earlier first: a producer and its consumer, or siblings."""
_Subject = TypeVar("_Subject")


@dataclass(frozen=True)
class Matcher(Generic[_Subject]):
    matches: Callable[[PatternGraph, _Subject], bool]

    def __and__(self, other: Matcher[_Subject]) -> Matcher[_Subject]:
        return Matcher(lambda graph, it: self.matches(graph, it) and other.matches(graph, it))

    def __or__(self, other: Matcher[_Subject]) -> Matcher[_Subject]:
        return Matcher(lambda graph, it: self.matches(graph, it) or other.matches(graph, it))

    def __invert__(self) -> Matcher[_Subject]:
        return Matcher(lambda graph, it: not self.matches(graph, it))


def kind(*kinds: Kind) -> Matcher[int]:
    return Matcher(lambda graph, number: graph.patterns[number].kind in kinds)


def first(matcher: Matcher[int]) -> Matcher[Pair]:
    return Matcher(lambda graph, pair: matcher.matches(graph, pair[0]))


def second(matcher: Matcher[int]) -> Matcher[Pair]:
    return Matcher(lambda graph, pair: matcher.matches(graph, pair[1]))


def both(matcher: Matcher[int]) -> Matcher[Pair]:
    return first(matcher) & second(matcher)


def either(matcher: Matcher[int]) -> Matcher[Pair]:
    return first(matcher) | second(matcher)


@Matcher
def is_output(graph: PatternGraph, number: int) -> bool:
    """It computes something that must exist in memory, whoever else reads it."""
    return any(result.strides is not None for result in graph.patterns[number].results)


@Matcher
def is_scan(graph: PatternGraph, number: int) -> bool:
    return any(isinstance(node, Scan) for node in graph.patterns[number].nodes)


@Matcher
def fans_out(graph: PatternGraph, number: int) -> bool:
    return len(graph.consumers[number]) > 1


@Matcher
def crosses_barrier(graph: PatternGraph, pair: Pair) -> bool:
    tensors = connecting(*map(graph.patterns.__getitem__, pair)) if graph.barriers else ()
    return any(tensor.storage in graph.barriers for tensor in tensors)


@Matcher
def reads_with_offsets(graph: PatternGraph, pair: Pair) -> bool:
    return has_offsets(*map(graph.patterns.__getitem__, pair))
