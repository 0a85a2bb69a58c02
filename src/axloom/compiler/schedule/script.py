"""A user's steps, which name tensors and loops, applied to a schedule.

Steps are data, so that a scheduled kernel can apply them again for each new shape.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule import inlining, staging
from axloom.compiler.schedule.inlining import Mode, checked_position
from axloom.compiler.schedule.replay import replay
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Domain, Journal, Stage
from axloom.errors import ScheduleError
from axloom.hardware import Target
from axloom.ir.axes import LoopGroups, ties, with_loops
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, walk
from axloom.ir.graph import Compute
from axloom.ir.index import Index, Var, minimum
from axloom.ir.kernel import Cluster
from axloom.ir.regions import Argument, Step

_MARKS = {mark.value: mark for mark in Mark}
_RENEWING_SIBLINGS = {"squeeze", "cache_write", "rfactor", "clone"}
_ON_OPERATIONS = {"layout", "slide", "prefetch", "stage", "read_from", "recompute"}
"""Both sets of steps act on a whole operation, whichever of its results they name."""
_MOST_LOOPS = 64


class Script:
    """The method `_name` checks the arguments of the public step `name`, and applies it."""

    def __init__(self, cluster: Cluster, target: Target) -> None:
        self.schedule, self._target = naive_schedule(cluster, Journal(is_open=False)), target
        self.trace: list[str] = []
        self._give_siblings_loops()

    def apply(self, step: Step) -> list[Any]:
        """Returns the step's result for each of its tensors. Call this inside `schedule.atomic`."""
        if not step.tensors:
            chosen = self._selection(dict(step.keywords).get("selected"))
            self.trace = inlining.inline_by_footprint(self.schedule, self._target, chosen)
            return [None]
        domains = list(map(self.domain, step.tensors))
        if step.method in _MARKS:
            for domain in domains:
                self._mark(domain, _MARKS[step.method], step.args)
            return [None]
        if step.method in _ON_OPERATIONS | _RENEWING_SIBLINGS:
            domains = list(dict.fromkeys(map(self._operation, domains)))
            inlining.check_siblings(self.schedule)
        method = getattr(self, f"_{step.method}")
        results = [method(domain, *step.args, **dict(step.keywords)) for domain in domains]
        if step.method in _RENEWING_SIBLINGS:
            self._give_siblings_loops()
        return results

    def domain(self, name: Argument) -> Domain:
        for domain in self.schedule.domains:
            if domain.name == name:
                return domain
        names = ", ".join(domain.name for domain in self.schedule.domains)
        raise ScheduleError(f"there is no tensor {name!r}; there are {names}")

    def _split(self, domain: Domain, loop: Argument, factor: int) -> tuple[str | int, ...]:
        if len(domain.loops) >= _MOST_LOOPS:
            raise ScheduleError(f"{domain.name} has {_MOST_LOOPS} loops, which is the most")
        parts = domain.split(_loop(domain, loop), _whole_number("a split's factor", factor))
        return tuple(map(domain.reference, parts))

    def _merge(self, domain: Domain, outer: Argument, inner: Argument = None) -> str | int:
        axis = _loop(domain, outer)
        if inner is None and axis is domain.loops[-1]:
            raise domain.refusal(axis, "no loop follows it to merge with")
        other = _loop(domain, domain.loops.index(axis) + 1 if inner is None else inner)
        return domain.reference(domain.merge(axis, other))

    def _reorder(self, domain: Domain, *loops: Argument) -> None:
        axes = _distinct_loops(domain, loops)
        moved = iter(axes)
        domain.reorder([next(moved) if axis in axes else axis for axis in domain.loops])

    def _squeeze(self, stage: Stage) -> None:
        stage.squeeze()
        self.schedule.relink()

    def _mark(self, domain: Domain, mark: Mark, loops: Sequence[Argument]) -> None:
        stage = self._operation(domain)
        for axis in _distinct_loops(domain, loops):
            (stage if stage.loops == domain.loops else domain).mark(axis, mark)

    def _replay(self, domain: Domain, position: Argument = -1, selected: Argument = None) -> None:
        count = checked_position(domain, _position(domain, position))
        replay(self.schedule, domain, count, self._selection(selected))

    def _inline(
        self,
        domain: Domain,
        position: Argument = -1,
        mode: Argument = "standard",
        selected: Argument = None,
        uninlinable: Argument = None,
    ) -> None:
        barred = []
        for pair in _items("uninlinable", uninlinable):
            if not (isinstance(pair, tuple) and len(pair) == 2):
                raise ScheduleError(f"uninlinable takes (tensor, loop) pairs, not {pair!r}")
            barred.append((self.domain(pair[0]), _loop(self.domain(pair[0]), pair[1])))
        count, chosen = _position(domain, position), self._selection(selected)
        self.trace = inlining.inline(self.schedule, domain, count, _mode(mode), chosen, barred)

    def _compute_at(
        self, domain: Domain, consumer: Argument, position: Argument, mode: Argument = "standard"
    ) -> None:
        reader = self.domain(consumer)
        count = _position(reader, position)
        self.trace = inlining.compute_at(self.schedule, domain, reader, count, _mode(mode))

    def _layout(self, stage: Stage, *loops: Argument) -> None:
        if self.schedule.escapes(stage):
            raise ScheduleError(f"{stage.name} is a result of the kernel, so keeps its layout")
        stage.lay_out(_distinct_loops(stage, loops))

    def _slide(self, stage: Stage, loop: Argument) -> None:
        stage.slide(_loop(stage, loop))

    def _prefetch(self, stage: Stage, tensor: Argument, offset: Argument) -> None:
        (found, *_) = self.domain(tensor).results
        if self.schedule.is_temporary(found):
            raise ScheduleError(f"{found.name} is a temporary; only arguments are prefetched")
        loops = {stage.label(axis): axis for axis in stage.loops}
        stage.prefetch(found, _parse_offset(str(offset), loops))

    def _stage(self, stage: Stage, value: Argument, name: Argument = None) -> str:
        tensor = next((t for t in stage.node.inputs if t.name == value), None)
        part = _part_of(stage, value)
        stem = self._new_name(name) or (f"{tensor.name}_copy" if tensor else f"{stage.name}_factor")
        if tensor and not (
            len(stage.node.reads_of[tensor]) == 1 and staging.can_run_ahead(stage.node, part)
        ):
            return staging.stage_tensor(self.schedule, stage, tensor, stem).name
        return staging.stage_value(self.schedule, stage, part, stem).name

    def _read_from(self, stage: Stage, copy: Argument) -> None:
        staging.read_from(self.schedule, stage, self._operation(self.domain(copy)))

    def _cache_write(self, stage: Stage, dtype: Argument = None) -> tuple[str, ...]:
        if dtype not in (None, "float64"):
            raise ScheduleError(f"{stage.name}: a sum can be kept in 'float64', not in {dtype!r}")
        staging.cache_write(self.schedule, stage, DType.FLOAT64 if dtype else None)
        return _names(stage.results)

    def _rfactor(self, stage: Stage, *loops: Argument) -> tuple[str, ...]:
        return _names(staging.rfactor(self.schedule, stage, _distinct_loops(stage, loops)).results)

    def _recompute(self, stage: Stage) -> None:
        staging.recompute(self.schedule, stage)

    def _clone(self, stage: Stage, consumer: Argument) -> tuple[str, ...]:
        reader = self._operation(self.domain(consumer))
        return _names(staging.clone(self.schedule, stage, reader).results)

    def _operation(self, domain: Domain) -> Stage:
        stage = domain.operation or domain
        if not isinstance(stage, Stage):
            raise ScheduleError(f"{domain.name} is an input, so nothing computes it; stage a copy")
        return stage

    def _selection(self, names: Argument) -> list[Domain]:
        return list(map(self.domain, _items("selected", names)))

    def _new_name(self, name: Argument) -> str | None:
        taken = self.schedule.journal.names
        if name is None or (isinstance(name, str) and name.isidentifier() and name not in taken):
            return name
        raise ScheduleError(f"{name!r} cannot name a new tensor: it needs an unused identifier")

    def _give_siblings_loops(self) -> None:
        for stage in self.schedule.stages:
            stage.siblings = [stage.for_sibling(result) for result in stage.results[1:]]


def _loop(domain: Domain, loop: Argument) -> Var:
    """Find a loop by name, or by number from either end."""
    loops = domain.loops
    if isinstance(loop, str):
        found = [axis for axis in loops if domain.label(axis) == loop]
    else:
        number = _whole_number("a loop's number", loop)
        found = [loops[number]] if -len(loops) <= number < len(loops) else []
    if len(found) != 1:
        problem = "several loops called" if found else "no loop"
        raise ScheduleError(f"{domain.name} has {problem} {loop!r}; it has {domain.listed(loops)}")
    return found[0]


def _distinct_loops(domain: Domain, loops: Sequence[Argument]) -> list[Var]:
    axes = [_loop(domain, loop) for loop in loops]
    for axis in (axis for axis in axes if axes.count(axis) > 1):
        raise domain.refusal(axis, "it is listed twice")
    return axes


def _position(domain: Domain, position: Argument) -> int:
    """`position` is a count of loops, or the name of the innermost of them."""
    if isinstance(position, str):
        return domain.loops.index(_loop(domain, position)) + 1
    return _whole_number("a position", position)


def _part_of(stage: Stage, text: Argument) -> Expr:
    parts: dict[Argument, Expr] = {t.name: reads[0] for t, reads in stage.node.reads_of.items()}
    parts.update((staging.text_of(stage, e), e) for e in walk(stage.node.bodies) if e.variables)
    parts.update(enumerate(stage.node.bodies[0].operands))
    if text not in parts:
        options = ", ".join(map(repr, list(parts)[:12]))
        raise ScheduleError(f"{stage.name} has no operand {text!r}; it can stage {options}")
    return parts[text]


def _mode(name: Argument) -> Mode:
    if name not in (modes := [mode.value for mode in Mode]):
        raise ScheduleError(f"there is no mode {name!r}; there are {', '.join(modes)}")
    return Mode(name)


def _items(what: str, given: Argument) -> tuple[Argument, ...]:
    if isinstance(given, int):
        raise ScheduleError(f"{what} takes a list, not {given!r}")
    return (given,) if isinstance(given, str) else given or ()


def _whole_number(what: str, given: Any) -> int:
    try:
        return operator.index(given)
    except TypeError:
        raise ScheduleError(f"{what} must be a whole number, not {given!r}") from None


def _names(tensors: Iterable[Tensor]) -> tuple[str, ...]:
    return tuple(tensor.name for tensor in tensors)


_Owner: TypeAlias = Compute | Tensor
"""An operation, or an input."""
_Loop: TypeAlias = tuple[_Owner, Var]


def naive_schedule(cluster: Cluster, journal: Journal) -> Schedule:
    """Each stage in its own loops. Tied loops get one variable, and a broadcast gets the variable
    of the loop that it is expanded to."""
    dims: dict[_Owner, tuple[Var, ...]] = {node: node.axes for node in cluster.nodes}
    for tensor in cluster.inputs:
        dims[tensor] = tuple(Var(f"{tensor.name}{n}", e) for n, e in enumerate(tensor.shape))
    own = {owner: owner.loops if isinstance(owner, Compute) else dims[owner] for owner in dims}
    groups = LoopGroups((owner, loop) for owner, loops in own.items() for loop in loops)
    pairs = list(_pairs(cluster, dims))
    # Tie operations before inputs, and real axes before broadcasts. Going from the last reader
    # back, a conflict then shows at the tensor where two paths divide.
    pairs.sort(key=lambda pair: (isinstance(pair[0][0], Tensor), pair[0][1].extent == 1))
    torn = {first for first, second in pairs if not groups.tie(first, second)}
    variables: dict[int, Var] = {}
    for group in groups.groups.values():
        widest = min(group.values(), key=lambda loop: loop.extent == 1)
        variables.setdefault(id(group), Var(widest.name, widest.extent))
    names = {loop: variables[id(group)] for loop, group in groups.groups.items()}

    def real(owner: _Owner) -> dict[Var, Var]:
        return {loop: loop if loop.extent == 1 else names[owner, loop] for loop in own[owner]}

    nodes = tuple(with_loops(node, real(node)) for node in cluster.nodes)
    journal.names |= {t.name for t in (*cluster.inputs, *(r for n in nodes for r in n.results))}
    schedule = Schedule(replace(cluster, nodes=nodes), journal)
    schedule.inputs = [Domain(t, list(real(t).values()), journal) for t in cluster.inputs]
    for owner, domain in zip(dims, (*schedule.stages, *schedule.inputs)):
        ones = [loop for loop in own[owner] if loop.extent == 1]
        domain.roots = tuple(names[owner, loop] for loop in own[owner])
        domain.loops = list(domain.roots)
        domain.broadcasts = frozenset(names[owner, loop] for loop in ones)
        domain.trivial = frozenset(names[owner, loop] for loop in ones if loop not in dims[owner])
        domain.torn = frozenset(names[owner, loop] for loop in ones if (owner, loop) in torn)
        if isinstance(owner, Compute):
            domain.labels = {names[owner, loop]: loop.name for loop in own[owner]}
    return schedule


def _pairs(
    cluster: Cluster, dims: Mapping[_Owner, tuple[Var, ...]]
) -> Iterator[tuple[_Loop, _Loop]]:
    """Each axis of a tensor with a reader's loop that runs over it, last reader first."""
    producers = {result: node for node in cluster.nodes for result in node.results}
    for node in reversed(cluster.nodes):
        for tensor in node.inputs:
            owner, tied = producers.get(tensor, tensor), ties(node, tensor)
            mentioned = frozenset().union(*(read.variables for read in node.reads_of[tensor]))
            free = [loop for loop in node.loops if loop not in mentioned]
            for number, dim in enumerate(dims[owner]):
                loop = tied.get(number)
                if loop is None and dim.extent == 1:
                    loop = _expansion(node, free, len(tensor.shape) - number)
                    free = [other for other in free if other is not loop]
                if loop:
                    yield (owner, dim), (node, loop)


def _expansion(node: Compute, free: list[Var], from_the_end: int) -> Var | None:
    """The loop that an axis of extent 1 is expanded to. Any loop that the read does not use would
    do, so prefer the one that NumPy's broadcasting would align with it."""
    aligned = (
        loops[-from_the_end] for loops in (node.loops, node.axes) if len(loops) >= from_the_end
    )
    candidates = (*aligned, *(loop for loop in free if loop.extent == 1))
    return next((loop for loop in candidates if loop in free), None)


_OPERATORS: dict[type, Callable[[Index, Index], Index]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}
_LONGEST_TEXT = 400


def _parse_offset(text: str, loops: Mapping[str, Var]) -> Index:
    refusal = ScheduleError(
        f"{text!r} is no offset: write whole numbers below 2**40 and the loops "
        f"[{', '.join(loops)}] with +, -, *, min, and // or % by a positive number"
    )

    def value(node: ast.expr) -> Index:
        match node:
            case ast.Constant(int(number)) if number < 1 << 40:
                return number
            case ast.Name(name) if name in loops:
                return loops[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.BinOp(left, ast.FloorDiv(), ast.Constant(int(divisor))) if divisor > 0:
                return value(left) // divisor
            case ast.BinOp(left, ast.Mod(), ast.Constant(int(divisor))) if divisor > 0:
                return value(left) % divisor
            case ast.Call(ast.Name("min"), [left, right], []):
                return minimum(value(left), value(right))
        raise refusal

    if len(text) > _LONGEST_TEXT:
        raise refusal
    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        raise refusal from None
