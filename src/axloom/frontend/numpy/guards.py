"""Guards: generated Python that finds a call's inputs and checks that a trace is valid for them.

    v0 = args[0]
    if not (type(v0) is c0): return MISS
    v1 = c1['SCALE']
    if not (type(v1) is int and v1 == 2): return MISS

The guards run at every call, and as straight-line code each costs only tens of nanoseconds.
A function that is called often runs them from a native table. There the guards on an array's layout
become one *shortcut*, as in `has_layout(v0, c2, 4, 8)`. A shortcut is true only if its guards hold.
It may be false although they do, since a call that every table misses goes on to the Python.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from axloom.interruptions import reraise_interruption
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.index import (
    Index,
    Symbol,
    format_index,
    hint,
    is_nonnegative,
    nested_atoms,
    terms_of,
)

MISS = object()
GuardedCall: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Takes a call's arguments and keywords. Returns its result, or MISS if a guard fails."""
_COMPARISON_CHANGED = "a comparison of sizes came out differently"
_ON_ERROR = "except Exception as error: reraise(error); return {}"


class GuardCode:
    def __init__(self) -> None:
        self._namespace: dict[str, Any] = {"MISS": MISS, "reraise": reraise_interruption}
        self._constants: dict[int, str] = {}
        self._variables: dict[str, str] = {}
        self._lines: dict[str, str] = {}
        """Each statement, and what has changed if it fails."""
        self._shortened: dict[str, None] = {}
        """The same statements, with those that have a shortcut merged."""

    def __len__(self) -> int:
        return len(self._lines)

    def constant(self, value: object) -> str:
        """The name under which the guard code can refer to `value`."""
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self._namespace[name] = value
        return name

    def let(self, code: str, change: str = "") -> str:
        """The variable that holds the value of `code`. If `code` raises, the call misses."""
        if code not in self._variables:
            self._variables[code] = f"v{len(self._variables)}"
            self._add(f"{self._variables[code]} = {code}", change)
        return self._variables[code]

    def call(self, function: Callable[..., Any], arguments: str) -> str:
        """Code that calls a pure function."""
        return f"{self.constant(function)}({arguments})"

    def require(self, condition: str, change: str = "") -> None:
        self._add(_requiring(condition), change)

    def shortcut(self, quick: str, conditions: Sequence[str]) -> None:
        """Says that `quick` implies `conditions`, which are required already. A table tests it here
        in their place, so the statements since must be harmless where they do not hold."""
        for condition in conditions:
            del self._shortened[_requiring(condition)]
        self._shortened[_requiring(quick)] = None

    def require_identical(self, code: str, value: object, change: str = "") -> None:
        self.require(f"{code} is {self.constant(value)}", change)

    def require_same(self, variable: str, value: object, change: str = "") -> None:
        name = self.constant(value)
        if type(value) in (int, str):
            condition = f"type({variable}) is {type(value).__name__} and {variable} == {name}"
        else:
            condition = f"{variable} is {name} or {self.constant(_same)}({variable}, {name})"
        self.require(condition, change)

    def entry(self, body: Sequence[str]) -> GuardedCall:
        """A function that runs `body` if every guard holds."""
        return self._function(_guarded(self._lines, body))

    def with_shortcuts(self, body: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
        """The lines of such a function, and its globals, for a table."""
        return _guarded(self._shortened, body), self._namespace

    def first_change(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Describes the first guard that fails for this call."""
        body = ["try:"]
        for line, change in self._lines.items():
            body.append(f"    change = {change!r}")
            body.append(f"    {line}".replace("return MISS", "return change"))
        return str(self._function([*body, _ON_ERROR.format("change"), "return ''"])(args, kwargs))

    def _add(self, line: str, change: str) -> None:
        self._lines.setdefault(line, change)
        self._shortened[line] = None

    def _function(self, body: Sequence[str]) -> GuardedCall:
        source = "\n    ".join(["def entry(args, kwargs):", *body])
        namespace = dict(self._namespace)
        exec(compile(source, "<axloom guards>", "exec"), namespace)
        entry: GuardedCall = namespace["entry"]
        return entry


def _requiring(condition: str) -> str:
    return f"if not ({condition}): return MISS"


def _guarded(checks: Iterable[str], body: Sequence[str]) -> list[str]:
    return ["try:", *(f"    {line}" for line in checks), _ON_ERROR.format("MISS"), *body]


def _same(value: Any, known: Any) -> bool:
    """Like `==`, but 1 differs from 1.0, 0.0 differs from -0.0, and NaN equals NaN."""
    if type(value) is not type(known):
        return False
    if isinstance(known, tuple):
        return len(value) == len(known) and all(map(_same, value, known))
    return bool(value == known or known != known) and repr(value) == repr(known)


@dataclass
class History:
    """The numbers that a function's earlier traces saw. Each is a constant until it changes."""

    _first: dict[Hashable, object] = field(default_factory=dict)
    _varying: set[Hashable] = field(default_factory=set)
    _asked: Counter[Hashable] = field(default_factory=Counter)
    changes: list[str] = field(default_factory=list)
    """A description of each number that the current trace found to have changed."""

    def continued(self) -> History:
        return History(dict(self._first), set(self._varying))

    def varies(self, subject: str, value: object, kind: object) -> bool:
        """Whether the number labelled `subject` has had another value in an earlier trace. Values
        are compared only within a `kind`: the first axis of a matrix is not that of a vector."""
        self._asked[subject] += 1
        key = subject, self._asked[subject], kind
        first = self._first.setdefault(key, value)
        if key not in self._varying and repr(first) != repr(value):
            self._varying.add(key)
            self.changes.append(f"{subject} changed from {first} to {value}; it is now symbolic")
        return key in self._varying


class GuardedSizes:
    """Answers questions about sizes for the example call, and guards each answer.

    A symbol is named after the variable of the guard code that holds its value. A symbolic extent
    is always guarded to be 2 or more, since NumPy treats extents of 0 and 1 specially.
    """

    def __init__(self, build: GraphBuilder, guards: GuardCode) -> None:
        self._build, self._guards = build, guards
        self._by_example: dict[int, Symbol] = {}
        self.conditions: dict[tuple[str, Index], str] = {}
        """Each guard `index <test> 0`, with what has changed if it fails. Export stores these."""
        self.in_graph: dict[Symbol, None] = {}
        """The symbols that kernels are given. The runtime prepares a call anew for each of their
        values, so a number that only Python uses, such as a step counter, is kept out."""

    def symbolic(self, variable: str, example: int, least: int = 0) -> Index:
        """The index for an integer that varies. Integers that are equal in the example share a
        symbol, and are guarded to stay equal, so that loops over them can be fused."""
        if example < 0:
            return -self.symbolic(self._guards.let(f"-{variable}"), -example, 1)
        symbol = self._by_example.get(example)
        if symbol is None:
            symbol = Symbol(variable, example, least)
            self._require(symbol - least, ">=", f"a number fell below {least}")
            if example > 1:
                self._by_example[example] = symbol
        elif symbol.name != variable:
            gap = Symbol(variable, example, least) - symbol
            self._require(gap, "==", "two sizes that were equal now differ")
        return symbol

    def has_symbol_for(self, example: int) -> bool:
        return example in self._by_example

    def used(self, index: Index) -> Index:
        """Returns `index`, after adding its symbols to those that the kernels are given."""
        self.in_graph.update(
            {atom: None for atom in nested_atoms(index) if isinstance(atom, Symbol)}
        )
        return index

    def is_at_hand(self, index: Index) -> bool:
        """Whether kernels can compute `index` exactly, from symbols that they are given anyway."""
        is_polynomial = all(atom in self.in_graph for atom in nested_atoms(index))
        return is_polynomial and self.at_most(index, 2**53) and self.at_most(-(2**53), index)

    def code(self, index: Index) -> str:
        return f"({format_index(index, repr)})"

    def tuple_code(self, indices: Iterable[Index]) -> str:
        return f"({''.join(f'{self.code(index)}, ' for index in indices)})"

    def at_most(self, left: Index, right: Index, change: str = "") -> bool:
        holds = hint(left) <= hint(right)
        margin = right - left if holds else left - right - 1
        if not is_nonnegative(margin):
            self._require(margin, ">=", change or self._here(_COMPARISON_CHANGED))
        return holds

    def equal(self, left: Index, right: Index, change: str = "") -> bool:
        holds, gap = hint(left) == hint(right), left - right
        if not isinstance(gap, int):
            self._require(gap, "==" if holds else "!=", change or self._here(_COMPARISON_CHANGED))
        return holds

    def same_shape(self, left: Shape, right: Shape) -> bool:
        return len(left) == len(right) and all(map(self.equal, left, right))

    def fixed(self, index: Index) -> int:
        """The example value of `index`, which is guarded to stay the same."""
        if not isinstance(index, int):
            self.equal(index, hint(index), self._here("a size that the code needs changed"))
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

    def _require(self, index: Index, test: str, change: str) -> None:
        self.conditions.setdefault((test, index), change)
        offset = dict(terms_of(index)).get((), 0)
        self._guards.require(f"{self.code(index - offset)} {test} {-offset}", change)

    def _here(self, change: str) -> str:
        return f"{change}, for {self._build.origin.operation} at {self._build.origin.location}"
