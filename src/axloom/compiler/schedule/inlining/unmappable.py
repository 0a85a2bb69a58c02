"""Roots whose consumers cannot all run in one loop over them, whatever their transforms.

s[i] = sum over j of e[i, j]        `j` of `e` feeds the sum, and lines up with `j` of `y`,
y[i, j] = e[i, j] / s[i]            which needs the sum finished. A row of `e` must persist.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from axloom.compiler.schedule.axes import lineage
from axloom.compiler.schedule.domain import Domain
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.ir.axes import real_axes
from axloom.ir.index import Var


def unmappable_roots(schedule: Schedule) -> dict[Domain, dict[Var, str]]:
    """For each stage, those roots with the reason."""
    later: dict[Stage, set[Stage]] = {}
    lines: dict[Var, _Line] = defaultdict(lambda: _Line(later))
    found: dict[Domain, dict[Var, str]] = defaultdict(dict)
    for stage in reversed(schedule.stages):
        edges = schedule.edges_from(stage)
        later[stage] = {each for e in edges for each in (e.consumer, *later[e.consumer])}
        reduced = {a for axis in real_axes(stage.node.inner_axes) for a in lineage(axis)}
        for root in reduced:
            lines[root].feeds[stage] = {stage}
        for root in stage.roots:
            readers = [edge.consumer for edge in edges if root in edge.paired]
            reason = _TORN if root in stage.torn else lines[root].conflict(readers)
            lines[root].add(stage, readers, joins=reason is None)
            if reason:
                found[stage][root] = reason
    return found


_TORN = "it is a broadcast that its consumers expand to different axes"
_Group: TypeAlias = set[Stage]


class _Line:
    """What is known of one root, from the last stage back."""

    def __init__(self, later: dict[Stage, set[Stage]]) -> None:
        self._later = later
        self.feeds: dict[Stage, set[Stage]] = defaultdict(set)
        """The reductions over this root that each stage's values reach along it."""
        self._groups: dict[Stage, _Group] = {}
        """The stages in which the root is one and the same loop."""
        self._apart: list[tuple[Stage, Stage]] = []

    def conflict(self, readers: Sequence[Stage]) -> str | None:
        for one, other in itertools.permutations(readers, 2):
            lined_up = self._group(other)
            for reduction in sorted(self.feeds[one], key=lambda stage: stage.name):
                if not lined_up.isdisjoint(self._later[reduction]):
                    return f"all of it must persist: it is needed before and after {reduction.name}"
            for producer, reader in self._apart:
                if producer in self._group(one) and reader in lined_up:
                    return (
                        f"{producer.name} and {reader.name} cannot share it, and both depend on it"
                    )
        return None

    def add(self, stage: Stage, readers: Sequence[Stage], joins: bool) -> None:
        self.feeds[stage].update(*(self.feeds[reader] for reader in readers))
        if joins:
            group = {stage}.union(*map(self._group, readers))
            self._groups.update(dict.fromkeys(group, group))
        else:
            self._apart += ((stage, reader) for reader in readers)

    def _group(self, stage: Stage) -> _Group:
        return self._groups.get(stage, {stage})
