"""A stage as it stands in the loop nest, after it has taken on its consumers' loops."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import (
    Derived,
    Merged,
    lineage,
    replaced,
    restricted,
    roots,
    values_of,
)
from axloom.compiler.schedule.stage import Stage
from axloom.ir.axes import point_of
from axloom.ir.index import Index, Var


@dataclass(frozen=True)
class Window:
    """The part of a root that one iteration of the loops around a stage needs."""

    axis: Var
    start: Index
    extent: Index
    """That of the whole root, which the window may stick out of."""
    sliding: Var | None = None
    """The loop along which the part that the last iteration computed is kept."""

    @property
    def bounds(self) -> tuple[Index, Index]:
        """Both are >= 0 where the element exists."""
        position = self.start + point_of([self.axis])[0]
        return position, self.extent - 1 - position


class Placed:
    """Its loops differ from the stage's in four ways. Broadcasts are left out. The vectorized
    loop is innermost. A root that a loop around it also has is renamed. A loop shared with a
    wider one takes that one's extent."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        lane_last = sorted(stage.loops, key=lambda axis: stage.marks.get(axis) is Mark.VECTORIZE)
        own = {axis: self._real(axis) for axis in lane_last}
        self.written = [axis for axis, loop in own.items() if loop]
        """For each of `loops`, the stage's own."""
        self.loops = [loop for loop in own.values() if loop]
        self.storage = [loop for axis in stage.storage if (loop := self._real(axis))]
        self.position = sum(own[axis] is not None for axis in stage.loops[: stage.compute_at])
        """The stage's `compute_at`, counted in `loops`."""
        self.nest: list[Var] = []
        """All the loops around its statement."""
        self.opened = 0
        """How many of `loops` are in `nest`."""
        self.depth = 0
        """How many of `nest` also hold its consumers."""
        self.is_widened = False
        self.names: dict[Var, Var] = {}
        """For each root that has been replaced, by what."""
        self.windows: dict[Var, Window] = {}
        """By root, as the operation knows it."""

    @property
    def next_loop(self) -> Var | None:
        return self.loops[self.opened] if self.opened < len(self.loops) else None

    def name_of(self, axis: Var) -> Var:
        """What has become of a variable of the operation."""
        return replaced(axis, self.names) if self.names else axis

    def carries(self, loop: Var) -> bool:
        return self.stage.carries(self.written[self.loops.index(loop)])

    def mark(self, loop: Var) -> Mark | None:
        return self.stage.marks.get(self.written[self.loops.index(loop)])

    def is_guarded(self, window: Window) -> bool:
        """Whether the window is a plain loop, which can skip the elements that do not exist."""
        axis = window.axis
        return axis in self.loops and axis.extent != 1 and self.mark(axis) is not Mark.VECTORIZE

    def label(self, loop: Var) -> str:
        if loop not in self.loops:
            return loop.name
        return self.stage.label(self.written[self.loops.index(loop)])

    def point(self) -> dict[Var, Index]:
        """The operation's variables in terms of `nest`."""
        values = values_of(self.loops)
        variables = {a for root in self.stage.node.loops for a in lineage(root)}
        point = {variable: values.get(self.name_of(variable), 0) for variable in variables}
        point.update((root, window.start + point[root]) for root, window in self.windows.items())
        return point

    def widening(self, loop: Var) -> dict[Var, Var] | None:
        """The replacements that turn the next loop into `loop`, which may merge more axes in."""
        if self.next_loop is loop:
            return {}
        given = {self.name_of(root) for root in self.stage.real_roots}
        own_roots = {root for axis in self.loops for root in roots(axis)}
        opened = {ancestor for axis in self.loops[: self.opened] for ancestor in lineage(axis)}
        found: dict[Var, Var] = {}

        def fits(own: Var, wide: Var) -> bool:
            if own is wide:
                return True
            if own in opened:
                return False
            found.setdefault(own, wide)
            for extra, rest in (
                (wide.parents, wide.parents[::-1]) if isinstance(wide, Merged) else ()
            ):
                if own_roots.isdisjoint(roots(extra)):
                    return fits(own, rest)
            return (
                own not in given
                and isinstance(own, Derived)
                and isinstance(wide, Derived)
                and len(own.parents) == len(wide.parents)
                and own.made_from(*wide.parents) is wide
                and all(map(fits, own.parents, wide.parents))
            )

        return found if self.next_loop and fits(self.next_loop, loop) else None

    def advance(self, loop: Var, widening: Mapping[Var, Var]) -> None:
        """Run the next of its loops as `loop`."""
        if widening:
            self.is_widened = True
            self.loops = [replaced(axis, widening) for axis in self.loops]
            self.storage = [axis for axis in self.loops if not self.carries(axis)]
        self.nest.append(loop)
        self.opened += 1

    def rename(self, new: Mapping[Var, Var], depth: int) -> None:
        """Replace roots in its own loops, and in those around it from `depth` inward."""
        current = {r: self.name_of(r) for root in self.stage.real_roots for r in roots(root)}
        self.names.update((root, new[name]) for root, name in current.items() if name in new)
        self.loops, self.storage = (
            [replaced(a, new) for a in each] for each in (self.loops, self.storage)
        )
        self.nest[depth:] = (replaced(axis, new) for axis in self.nest[depth:])

    def _real(self, axis: Var) -> Var | None:
        return restricted(axis, self.stage.real_roots) if self.stage.broadcasts else axis


@dataclass(eq=False)
class Loop:
    depth: int
    members: list[Placed]
    """The stages inside it, in dependency order."""
    owners: list[Placed]
    """Those for which it is a loop of their own. The others are repeated in it."""
    mark: Mark | None = None
    body: list[Loop | Placed] = field(default_factory=list)

    @property
    def axis(self) -> Var:
        return self.owners[-1].nest[self.depth]

    @property
    def label(self) -> str:
        return self.owners[-1].label(self.axis)


def members_of(item: Loop | Placed) -> list[Placed]:
    return item.members if isinstance(item, Loop) else [item]
