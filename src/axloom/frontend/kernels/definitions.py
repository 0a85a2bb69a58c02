"""Turns the terms that a kernel's code builds into graph nodes, hoisting reductions and checking
reads.

    out[i, j] = x[i, j] / sum over r of x[i, r]     =>     out_sum[i] = sum over r of x[i, r]
                                                           out[i, j] = x[i, j] / out_sum[i]

Python evaluates a read before the `np.where` that guards it, so both steps wait until the whole
expression is known.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from axloom.errors import OutOfBoundsError
from axloom.frontend.kernels.values import KernelTerm, Names, refusal
from axloom.frontend.numpy.guards import GuardedSizes
from axloom.frontend.numpy.operations.elementwise import checked_exponent
from axloom.ir.axes import point_of
from axloom.ir.bounds import is_proved_within, survey
from axloom.ir.combiners import Combiner
from axloom.ir.expr import (
    Call,
    Expr,
    Guard,
    Guards,
    IndexValue,
    Lookup,
    Read,
    Tensor,
    When,
    const,
    gather,
    index_value,
    lookup,
    lookups_in,
    reads_in,
    walk,
    within,
)
from axloom.ir.graph import Compute, Map, Origin, Reduce
from axloom.ir.index import Index, Var, hint
from axloom.ir.regions import Scheduled
from axloom.ir.rewrite import Copier

_MOST_COPIES = 128
"""Paths of choices to one value. Each gets its own code, so more would take minutes to compile."""


@dataclass(eq=False)
class Reduction:
    """A reduction in the kernel's code. It becomes a node once its `placeholders` are read."""

    axes: tuple[Var, ...]
    """The enclosing loops that the reduction depends on."""
    over: tuple[Var, ...]
    combiner: Combiner
    bodies: tuple[Expr, ...]
    origin: Origin
    names: tuple[str, ...] = ()

    @cached_property
    def placeholders(self) -> tuple[Tensor, ...]:
        return _results([self.combiner.name] * len(self.bodies), self.axes, self.bodies)


class Definitions:
    """A kernel's nodes, in order."""

    def __init__(self, sizes: GuardedSizes, origin: Origin) -> None:
        self.nodes: list[Compute | Scheduled] = []
        self.names = Names()
        self.read_origins: dict[Expr, Origin] = {}
        self._sizes, self._origin = sizes, origin
        self._copies: Counter[When] = Counter()
        self._reductions: dict[Tensor, Reduction] = {}
        self._hoisted: dict[tuple[Reduction, Guards], list[Expr]] = {}
        self._resolved: dict[tuple[Expr, Guards], Expr] = {}

    def declare(self, reduction: Reduction) -> None:
        self._reductions.update(dict.fromkeys(reduction.placeholders, reduction))

    def whole_reduction(self, terms: Sequence[KernelTerm]) -> Reduction | None:
        """The unnamed reduction whose results are exactly `terms`, if there is one."""
        read = [term.expr.tensor for term in terms if term.is_reduction and type(term.expr) is Read]
        found = self._reductions[read[0]] if len(read) == len(terms) else None
        return found if found and not found.names and found.placeholders == tuple(read) else None

    def add_map(self, name: str, axes: tuple[Var, ...], body: Expr, origin: Origin) -> Tensor:
        resolved = const(0, body.dtype) if _is_empty(axes) else self.resolve(body)
        origins = (replace(origin, operation=name),)
        return self._add(Map(_results([name], axes, [body]), axes, (resolved,), origins))[0]

    def add_reduce(
        self, names: Sequence[str], axes: tuple[Var, ...], reduction: Reduction, guards: Guards = ()
    ) -> tuple[Tensor, ...]:
        bodies = reduction.combiner.start([body.dtype for body in reduction.bodies])
        if not _is_empty(axes + reduction.over):
            bodies = [
                within(guards, self.resolve(body, guards), start)
                for body, start in zip(reduction.bodies, bodies)
            ]
        results, origin = _results(names, axes, bodies), reduction.origin
        origins = (replace(origin, operation=names[0]),)
        return self._add(
            Reduce(results, axes, tuple(bodies), origins, reduction.over, reduction.combiner)
        )

    def _add(self, node: Compute) -> tuple[Tensor, ...]:
        """Add a copy of `node` with fresh loops, since a reduction still uses those around it."""
        self.nodes.append(node.copied(Copier({result: result for result in node.results})))
        return node.results

    def resolve(self, expr: Expr, guards: Guards = ()) -> Expr:
        """`expr` with its reductions made nodes, and its reads proved or checked."""
        # A choice that was already resolved under fewer guards is valid here too.
        for count in range(0 if isinstance(expr, When) else len(guards), len(guards) + 1):
            if (expr, guards[:count]) in self._resolved:
                return self._resolved[expr, guards[:count]]
        match expr:
            case Read(tensor) if tensor in self._reductions:
                reduction = self._reductions[tensor]
                done = self._hoist(reduction, guards)[reduction.placeholders.index(tensor)]
            case Read():
                done = self._checked(expr, guards)
            case Call(op, args, dtype):
                done = Call(op, tuple([self.resolve(arg, guards) for arg in args]), dtype)
            case When(conditions, then, otherwise):
                self._count_copy(expr)
                for choice in expr.shared:
                    self.resolve(choice, guards)
                then = self.resolve(then, (*guards, Guard(conditions, True)))
                otherwise = self.resolve(otherwise, (*guards, Guard(conditions, False)))
                done = When(conditions, then, otherwise)
            case IndexValue(Lookup(value=value, extent=extent)):
                self._refuse_negative_exponent(expr, guards)
                done = IndexValue(Lookup(self.resolve(value, guards), extent))
            case _:
                done = expr
        self._resolved[expr, guards] = done
        return done

    def _refuse_negative_exponent(self, check: Expr, guards: Guards) -> None:
        """Report this now: at run time the fault could only say that an index is out of range."""
        if (exponent := checked_exponent(check)) is not None:
            least, _ = survey(exponent, 0, guards).reached or (0, 0)
            if least < 0:
                problem = f"an integer is raised to the power {least}\nWrite the base as a float."
                raise refusal(problem, self._origin)

    def _count_copy(self, choice: When) -> None:
        self._copies[choice] += 1
        if self._copies[choice] > _MOST_COPIES:
            problem = (
                f"choices by np.where on indices lead to one value in over {_MOST_COPIES} ways\n"
                "Define a tensor for that value with axloom.compute, and read that."
            )
            raise refusal(problem, self._origin)

    def _hoist(self, reduction: Reduction, guards: Guards) -> list[Expr]:
        """Make `reduction` a node. The guards around it move into it, if its reads need them."""
        guards = tuple(g for g in guards if not g.variables or g.variables & {*reduction.axes})
        if guards and self._is_safe(reduction):
            guards = ()
        if (reduction, guards) not in self._hoisted:
            loops = frozenset(reduction.axes).union(*(guard.variables for guard in guards))
            axes, names = tuple(sorted(loops, key=lambda loop: loop.serial)), reduction.names
            if any(earlier is reduction for earlier, _ in self._hoisted):
                names = tuple(map(self.names.unique, names))
            results = self.add_reduce(names, axes, reduction, guards)
            self._hoisted[reduction, guards] = [result[point_of(axes)] for result in results]
        return self._hoisted[reduction, guards]

    def _is_safe(self, reduction: Reduction) -> bool:
        """Whether `reduction` can neither read out of bounds nor fail, even without guards."""
        if any(any(lookups_in(expr.indices)) for expr in walk(reduction.bodies)):
            return False
        return all(map(self._is_safe_read, reads_in(reduction.bodies)))

    def _is_safe_read(self, read: Read) -> bool:
        if read.tensor in self._reductions:
            return self._is_safe(self._reductions[read.tensor])
        axes = zip(read.at, read.tensor.shape)
        return all(is_proved_within(index, extent, (), self._sizes) for index, extent in axes)

    def _checked(self, read: Read, guards: Guards) -> Expr:
        at: list[Index] = []
        for axis, (index, extent) in enumerate(zip(read.at, read.tensor.shape)):
            if isinstance(index, Lookup) and extent != 0:
                index = Lookup(self.resolve(index.value, guards), extent)
            elif extent == 0 or not is_proved_within(index, extent, guards, self._sizes):
                found = survey(0 if isinstance(index, Lookup) else index, extent, guards)
                if found.reached is None and found.is_complete:
                    return const(0, read.dtype)
                low, high = found.reached or (0, 0)
                if low < 0 or high >= hint(extent):
                    raise self._out_of_bounds(read, axis, low, high)
                index = index if found.is_complete else lookup(index_value(index), extent)
            at.append(index)
        return gather(read.tensor, at)

    def _out_of_bounds(self, read: Read, axis: int, low: int, high: int) -> Exception:
        positions = f"position {low}" if low == high else f"positions {low} to {high}"
        problem = (
            f"`{read.tensor.name}` is read out of bounds: axis {axis} has extent "
            f"{hint(read.tensor.shape[axis])} and is read at {positions}\n"
            "Check the shapes, guard the read with np.where on its indices, or clamp them with "
            "np.clip. Negative indices do not wrap."
        )
        return refusal(problem, self.read_origins[read], OutOfBoundsError)


def _results(
    names: Sequence[str], axes: Sequence[Var], bodies: Sequence[Expr]
) -> tuple[Tensor, ...]:
    shape = tuple(axis.extent for axis in axes)
    return tuple(Tensor(name, shape, body.dtype) for name, body in zip(names, bodies))


def _is_empty(loops: Sequence[Var]) -> bool:
    return any(loop.extent == 0 for loop in loops)
