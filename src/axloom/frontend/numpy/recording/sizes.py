"""Which sizes are symbols, and the guards under which what a trace assumes of them is true."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from axloom.frontend.numpy.recording.guards import Guards
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.index import Index, Symbol, format_index, hint, is_nonnegative, nested_atoms


@dataclass
class History:
    """What a function's earlier traces saw. A number is a constant until it has changed once."""

    _first: dict[Hashable, object] = field(default_factory=dict)
    _varying: set[Hashable] = field(default_factory=set)
    _asked: Counter[Hashable] = field(default_factory=Counter)
    changes: list[str] = field(default_factory=list)
    """What this trace found to vary."""

    def continued(self) -> History:
        return History(dict(self._first), set(self._varying))

    def varies(self, subject: str, value: object, kind: object) -> bool:
        """`kind` keeps apart subjects of one name, such as the first axes of different ranks."""
        self._asked[subject] += 1
        key = subject, self._asked[subject], kind
        first = self._first.setdefault(key, value)
        if key not in self._varying and repr(first) != repr(value):
            self._varying.add(key)
            self.changes.append(f"{subject} changed from {first} to {value}; it is now symbolic")
        return key in self._varying


class Sizes:
    """A symbol is named after the guards' variable that holds its value.

    A symbolic extent is always guarded to be 2 or more, since NumPy treats 0 and 1 specially.
    """

    def __init__(self, build: GraphBuilder, guards: Guards) -> None:
        self._build, self._guards = build, guards
        self._by_example: dict[int, Symbol] = {}
        self.in_graph: dict[Symbol, None] = {}
        """Others, such as a step counter, never reach the runtime, which plans for each value."""

    def symbolic(self, variable: str, example: int, least: int = 0) -> Index:
        """Numbers that are equal now are taken to stay equal, so that their loops can be shared."""
        if example < 0:
            return -self.symbolic(self._guards.let(f"-{variable}"), -example, 1)
        symbol = self._by_example.get(example)
        if symbol is None:
            symbol = Symbol(variable, example, least)
            self._guards.require(f"{variable} >= {least}", f"a number fell below {least}")
            if example > 1:
                self._by_example[example] = symbol
        elif symbol.name != variable:
            self._guards.require(f"{variable} == {symbol}", "two sizes that were equal now differ")
        return symbol

    def has_symbol_for(self, example: int) -> bool:
        return example in self._by_example

    def used(self, index: Index) -> Index:
        """`index`, with its symbols now passed to the executable."""
        self.in_graph.update(dict.fromkeys(_symbols(index)))
        return index

    def is_at_hand(self, index: Index) -> bool:
        """Whether kernels can compute it exactly, from symbols that they are given anyway."""
        is_polynomial = all(atom in self.in_graph for atom in nested_atoms(index))
        return is_polynomial and self.at_most(index, 2**53) and self.at_most(-(2**53), index)

    def code(self, index: Index) -> str:
        return f"({format_index(index, repr)})"

    def at_most(self, left: Index, right: Index) -> bool:
        holds = hint(left) <= hint(right)
        margin = right - left if holds else left - right - 1
        if not is_nonnegative(margin):
            self._guard(f"{self.code(margin)} >= 0", "a comparison of sizes came out differently")
        return holds

    def equal(self, left: Index, right: Index) -> bool:
        holds, gap = hint(left) == hint(right), left - right
        if not isinstance(gap, int):
            test = f"{self.code(gap)} {'==' if holds else '!='} 0"
            self._guard(test, "a comparison of sizes came out differently")
        return holds

    def same_shape(self, left: Shape, right: Shape) -> bool:
        return len(left) == len(right) and all(map(self.equal, left, right))

    def fixed(self, index: Index) -> int:
        if not isinstance(index, int):
            self._guard(
                f"{self.code(index)} == {hint(index)}", "a size that the code needs changed"
            )
        return hint(index)

    def extent(self, index: Index) -> Index:
        return index if self.at_most(2, index) else self.fixed(index)

    def smaller(self, left: Index, right: Index) -> Index:
        return left if self.at_most(left, right) else right

    def larger(self, left: Index, right: Index) -> Index:
        return left if self.at_most(right, left) else right

    def broadcast(self, shapes: Iterable[Shape]) -> Point:
        common: list[Index] = []
        for shape in shapes:
            common[:0] = [1] * (len(shape) - len(common))
            for axis, extent in enumerate(shape, len(common) - len(shape)):
                if extent != 1 and common[axis] != 1 and not self.equal(extent, common[axis]):
                    raise ValueError("the shapes do not broadcast")
                if common[axis] == 1:
                    common[axis] = extent
        return tuple(common)

    def require_broadcast(self, shape: Shape, target: Shape) -> None:
        if self.broadcast([target, shape]) != tuple(target):
            raise ValueError("the shapes do not broadcast")

    def _guard(self, condition: str, change: str) -> None:
        origin = self._build.origin
        self._guards.require(condition, f"{change}, for {origin.operation} at {origin.location}")


def _symbols(index: Index) -> list[Symbol]:
    return [atom for atom in nested_atoms(index) if isinstance(atom, Symbol)]
