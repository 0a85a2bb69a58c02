"""The compiled variants of a sharded call, and the choice among them that every rank must share.

A rank may have to trace again when the others need not, or be unable to use symbols. So before each
call the ranks compare their choices, and if those differ they all use fixed sizes.
"""

from __future__ import annotations

import copy
import logging
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from axloom.costs import SYMBOLIC_TRAFFIC
from axloom.errors import RankError, ShardingError
from axloom.frontend.torch.sharding import lengths
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.history import History
from axloom.frontend.torch.sharding.planning import Planner, RankPlan
from axloom.frontend.torch.sharding.processes import agree, coordinates_in, reporting_failure
from axloom.frontend.torch.sharding.rank_calls import RankCall
from axloom.frontend.torch.sharding.state import Blanks
from axloom.frontend.torch.sharding.symbols import Conditions, Pattern
from axloom.frontend.torch.sharding.tracing import GraphBreak, TracedCall
from axloom.interruptions import reraise_interruption
from axloom.progress import progress

_MOST_TRACES = 64
_MOST_ALIKE = 4
"""How many traces may compute the same and differ only in their guards, before a warning."""
_MOST_FAILURES = 2
"""How often symbols are tried in vain, before they are given up."""
_BROKEN = 0xB0CE
"""Sent in place of a fingerprint by a rank that has met a graph break."""
_HALF = 1 << 31
"""A rank sends two digests as one number: that of its shapes, and that of its choice."""

_Key: TypeAlias = tuple[int, Hashable]
"""A signature. Its hash comes first, to make mismatches quick."""
_Everyone: TypeAlias = Sequence[Sequence[Any]]
"""Each device's numbers if they differ, and otherwise only this rank's."""
_logger = logging.getLogger("axloom")


class Variants:
    def __init__(self, planner: Planner, mesh: DeviceMesh, blanks: Blanks) -> None:
        self._planner, self._mesh, self._blanks = planner, mesh, blanks
        self._compiled: dict[RankCall, _Key] = {}
        """Oldest first."""
        self._history, self._disagreements = History(), 0
        self._failures = Counter[tuple[_Key, Pattern]]()

    def choose(self, call: ModelCall) -> RankCall:
        """The programs for `call`, at its sizes. Every rank must call this together."""
        everyone = [call.numbers]
        with reporting_failure():
            key = hash(signature := call.signature()), signature
            self._history.calls += 1
            chosen = self._found(call, key, everyone)
        shapes, choices = self._compared(call, chosen)
        if len(shapes) > 1:
            with reporting_failure():
                everyone, chosen = lengths.everyones_numbers(call), None
        elif chosen and len(choices) == 1:
            return chosen
        chosen = chosen or self._made(call, key, everyone)
        if len(everyone) > 1 or len(self._compared(call, chosen)[1]) == 1:
            return chosen
        with reporting_failure():  # A rank that has traced again lacks the older variants.
            chosen = self._found(call, key, everyone, is_newest=True) or chosen
        if len(self._compared(call, chosen)[1]) == 1:
            return chosen
        # Every rank forgets what it has seen, so that they learn it again in step.
        self._history = History()
        self._compiled = {c: k for c, k in self._compiled.items() if not c.traced.symbols.pattern}
        if chosen.traced.symbols.pattern:
            chosen = self._made(call, key, everyone)
        self._disagreements += len(self._compared(call, chosen)[1]) == 1
        return chosen

    def _made(self, call: ModelCall, key: _Key, everyone: _Everyone) -> RankCall:
        with reporting_failure():
            try:
                return self._found(call, key, everyone) or self._compile(call, key, everyone)
            except GraphBreak as error:
                graph_break = error
        agree(_BROKEN)  # That is no failure, if every rank has met it.
        try:
            raise graph_break
        finally:
            del graph_break  # The cycle would keep the call's tensors.

    def _compared(self, call: ModelCall, chosen: RankCall | None) -> tuple[set[int], set[int]]:
        """The distinct digests of the ranks' shapes, and those of their choices."""
        shapes = hash(tuple(call.numbers[: call.extent_count])) % _HALF
        own = shapes * _HALF + (chosen.plan.fingerprint % (_HALF - 1) + 1 if chosen else 0)
        answers = set(lengths.poll(call, own)) if self._planner.mesh.size > 1 else {own}
        return {each // _HALF for each in answers}, {each % _HALF for each in answers}

    def _found(
        self, call: ModelCall, key: _Key, everyone: _Everyone, is_newest: bool = False
    ) -> RankCall | None:
        """Training takes the oldest that fits, so that a checkpoint repeats a call as it ran."""
        known, is_newest = self._compiled.items(), is_newest or not torch.is_grad_enabled()
        for compiled, its_key in reversed(known) if is_newest else known:
            if its_key == key and all(map(compiled.traced.conditions.hold, everyone)):
                fits = compiled.traced.fits(call.tensors)
                if bound := fits and compiled.suiting(call).at(call.numbers, everyone):
                    return bound
        return None

    @progress("compiling a sharded call")
    def _compile(self, call: ModelCall, key: _Key, everyone: _Everyone) -> RankCall:
        call.require_values(allow_dtensors=True)
        self._blanks.require_loaded(call.state, call.names)
        planner, example = self._planner, lengths.example_among(call, everyone)
        fixed = planner.trace(example, torch.is_grad_enabled())
        if fixed.outline.differentiated:
            planner.options.warn_if_lost_in_training()
        if example is not call and not all(
            call.tensors[k].is_contiguous() for k in fixed.outline.updated
        ):
            raise ShardingError(
                "the ranks' lengths differ, and the call writes to an argument that is not "
                "contiguous.\nPass a clone."
            )
        constant = planner.short_extents(example) | fixed.symbols.unread
        patterns = self._history.patterns(example, everyone, constant)
        is_ragged, causes = len(everyone) > 1, []
        # Another trace would repeat the code's side effect, and could leave symbols in its objects.
        if not is_ragged and (fixed.guards.effect or self._disagreements >= _MOST_FAILURES):
            patterns = []
        for pattern in patterns:
            if is_ragged or self._failures[key, pattern] < _MOST_FAILURES:
                try:
                    return self._symbolic(call, example, key, everyone, fixed, pattern)
                except Exception as error:
                    reraise_interruption(error)
                    _logger.debug("a sharded call cannot be symbolic: %s", error, exc_info=True)
                    self._failures[key, pattern] += 1
                    causes.append(str(error))
        if causes and not fixed.guards.effect and not fixed.fits(example.tensors):
            fixed = planner.trace(example, torch.is_grad_enabled())  # It replaces stored symbols.
        if is_ragged:
            raise RankError(_different_lengths(call, everyone, causes))
        return self._kept(call, example, key, everyone, fixed)

    def _symbolic(
        self,
        call: ModelCall,
        example: ModelCall,
        key: _Key,
        everyone: _Everyone,
        fixed: TracedCall,
        pattern: Pattern,
    ) -> RankCall:
        """Raises if symbols would be wrong or slow."""
        traced = self._planner.trace(example, torch.is_grad_enabled(), pattern)
        is_alike = traced.outline.structure == fixed.outline.structure
        if not is_alike or traced.transcript != fixed.transcript:
            raise ShardingError("the code does something else when it is given symbolic sizes.")
        if traced.guards.effect and not fixed.guards.effect:
            raise ShardingError(f"the code {traced.guards.effect}")
        for positions in traced.symbols.needed_exactly():
            self._history.note_needed(example, positions)
        _require(traced.conditions, call, everyone)
        return self._kept(call, example, key, everyone, traced, fixed)

    def _kept(
        self,
        call: ModelCall,
        example: ModelCall,
        key: _Key,
        everyone: _Everyone,
        traced: TracedCall,
        fixed: TracedCall | None = None,
    ) -> RankCall:
        """Compile `traced` unless another trace computes the same. `fixed` is its rival."""
        alike = [
            each
            for each, its_key in self._compiled.items()
            if its_key == key and traced.computes_as(each.traced)
            if each.plan.at(call.numbers, everyone)
        ]
        if alike:
            compiled = copy.copy(alike[-1])
            compiled.traced = traced
        else:
            job = self._planner.later(example, traced)
            require_on(self._mesh, call)
            plan = job.for_rank(coordinates_in(self._mesh))
            if fixed:
                self._require_useful(plan, call, everyone, fixed)
            compiled = RankCall(job, self._mesh, self._planner.options, plan)
        if len(alike) == _MOST_ALIKE:
            guards, slow = alike[-1].traced.guards, "a sharded model is slow"
            change = guards.first_change(call.tensors) or "a number that steers it"
            cause = f"it {guards.effect}" if guards.effect else f"{change} keeps changing."
            warnings.warn(f"{slow}, being traced again and again: {cause}", stacklevel=1)
            del self._compiled[alike[0]]
        bound = compiled.suiting(call).at(call.numbers, everyone)
        assert bound, "a trace does not serve its own example"
        self._compiled[compiled] = key
        if len(self._compiled) > _MOST_TRACES:
            del self._compiled[next(iter(self._compiled))]
        return bound

    def _require_useful(
        self, plan: RankPlan, call: ModelCall, everyone: _Everyone, fixed: TracedCall
    ) -> None:
        _require(plan.rule.conditions, call, everyone)
        if not plan.at(call.numbers, everyone):
            if len(everyone) > 1 and isinstance(plan.rule.ragged, str):
                raise ShardingError(plan.rule.ragged)
            raise ShardingError(
                "only the ranks along the mesh dim that cuts the batch may differ, and each device "
                "must hold some of every cut axis."
            )
        if plan.traffic and len(everyone) == 1:
            rival = self._planner.later(call, fixed).for_rank(None)
            if plan.traffic > SYMBOLIC_TRAFFIC * rival.traffic:
                raise ShardingError("with fixed sizes it communicates less.")


def require_on(mesh: DeviceMesh, call: ModelCall) -> None:
    """A plan knows only the names and sizes of its mesh's dims, so the ranks are checked here."""
    ours = mesh.mesh.tolist()
    for tensor, names in zip(call.tensors, call.names):
        if tensor.is_cuda and mesh.device_type == "cpu":
            raise ShardingError(f"{names[0]} is on {tensor.device}, but the mesh is of CPUs")
        if isinstance(tensor, DTensor) and (theirs := tensor.device_mesh.mesh.tolist()) != ours:
            raise ShardingError(
                f"{names[0]} is a DTensor on the ranks {theirs}, but a plan has one mesh: {ours}"
            )


def _require(conditions: Conditions, call: ModelCall, everyone: _Everyone) -> None:
    for test in conditions.tests:
        if not all(map(Conditions((test,)).hold, everyone)):
            named = re.sub(
                r"n\[(\d+)\]", lambda found: f"({call.number_names[int(found[1])]})", test
            )
            raise ShardingError(f"the code needs {named}, which does not hold on every rank.")


def _different_lengths(call: ModelCall, everyone: _Everyone, causes: Sequence[str]) -> str:
    by_position = list(zip(*everyone))[: call.extent_count]
    k, extents = next((k, each) for k, each in enumerate(by_position) if len(set(each)) > 1)
    cause = causes[0] if causes else "a length of 0 or 1 must be the same on every rank."
    found = " or ".join(map(str, dict.fromkeys(extents)))
    return (
        f"{call.number_names[k]} is {found} long on different ranks, but {cause}\n"
        "Pad the ranks' batches to one length."
    )
