"""Steps by name: what each call of the public API does to a schedule."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule import staging
from axloom.compiler.schedule.domain import Domain
from axloom.compiler.schedule.inlining import positions
from axloom.compiler.schedule.inlining.positions import Mode, checked_position
from axloom.compiler.schedule.inlining.replay import replay
from axloom.compiler.schedule.inlining.walk import operation_of
from axloom.compiler.schedule.journal import Journal
from axloom.compiler.schedule.manual.naive import naive_schedule
from axloom.compiler.schedule.manual.offsets import parse_offset
from axloom.compiler.schedule.stage import Stage
from axloom.errors import ScheduleError
from axloom.hardware import Target
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, walk
from axloom.ir.index import Var
from axloom.ir.kernel import Cluster
from axloom.ir.steps import Argument, Step

_MARKS = {mark.value: mark for mark in Mark}
_RENEWING_SIBLINGS = ("squeeze", "cache_write", "rfactor", "clone")
_ON_OPERATIONS = (
    *_RENEWING_SIBLINGS,
    "layout",
    "slide",
    "prefetch",
    "stage",
    "read_from",
    "recompute",
)
"""These act on an operation, whichever of its results they are addressed to."""
_MOST_LOOPS = 64


class Script:
    """Applies steps. Each method named after one takes the arguments of the public call."""

    def __init__(self, cluster: Cluster, target: Target) -> None:
        self.schedule, self._target = naive_schedule(cluster, Journal(is_open=False)), target
        self.trace: list[str] = []
        self._give_siblings_loops()

    def apply(self, step: Step) -> list[Any]:
        """What the step gives for each of its tensors. Call it inside `schedule.atomic`."""
        if not step.tensors:
            self._inline_by_footprint(**dict(step.keywords))
            return [None]
        domains = list(map(self.domain, step.tensors))
        if step.method in _MARKS:
            for domain in domains:
                self._mark(domain, _MARKS[step.method], step.args)
            return [None]
        if step.method in _ON_OPERATIONS:
            domains = list(dict.fromkeys(map(self._operation, domains)))
            positions.check_siblings(self.schedule)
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
        self.trace = positions.inline(self.schedule, domain, count, _mode(mode), chosen, barred)

    def _compute_at(
        self, domain: Domain, consumer: Argument, position: Argument, mode: Argument = "standard"
    ) -> None:
        reader = self.domain(consumer)
        count = _position(reader, position)
        self.trace = positions.compute_at(self.schedule, domain, reader, count, _mode(mode))

    def _inline_by_footprint(self, selected: Argument = None) -> None:
        chosen = self._selection(selected)
        self.trace = positions.inline_by_footprint(self.schedule, self._target, chosen)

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
        stage.prefetch(found, parse_offset(str(offset), loops))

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
        stage = operation_of(self.schedule, domain)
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
    """By name, or by number from either end."""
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
    """A count of loops, or the name of the innermost of them."""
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
