"""A graph that is compiled for the CPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Graph
from axloom.ir.index import size_value
from axloom.ir.kernel import Cluster, Kernel, clusters_in
from axloom.runtime.abi import ALIGNMENT
from axloom.runtime.cpu.code import KernelCode
from axloom.runtime.cpu.launcher import SegmentCall, SegmentLayout
from axloom.runtime.cpu.plan import Segment, cut_where_inputs_die, segments, share_memory
from axloom.runtime.cpu.rollback import Rollback
from axloom.runtime.frozen import FrozenValues
from axloom.runtime.host import Host
from axloom.runtime.runner import Runner
from axloom.runtime.stopwatch import Stopwatch
from axloom.runtime.workspace import Step, Workspace


class Executable(Runner):
    def __init__(
        self,
        graph: Graph,
        plan: Sequence[Segment | External],
        code: Mapping[Cluster, KernelCode],
        host: Host,
        stopwatch: Stopwatch | None = None,
        frozen: FrozenValues | None = None,
    ) -> None:
        """With a `stopwatch`, each kernel is a native call of its own, and is timed."""
        steps = [s for p in plan for s in (p.kernels if isinstance(p, Segment) else [p])]
        self._stopwatch = stopwatch
        if stopwatch:
            plan = [part for step in steps for part in segments([step])]
        if graph.consumes_inputs:
            plan = cut_where_inputs_die(plan, graph.inputs)
        self._forward = len(plan)
        undos = [cluster.undo for cluster in clusters_in(steps) if cluster.undo]
        # As the last parts of the plan, these keep what they read alive. Only a failure runs them.
        plan = [*plan, *(Segment((Kernel((undo,)),)) for undo in undos)]
        externals = [step for step in plan if isinstance(step, External)]
        seen_outside = (t for step in externals for t in (*step.inputs, *step.results))
        hosted = {*graph.inputs, *seen_outside, *graph.outputs}
        self._bins = share_memory(plan, hosted)
        self._parts = [
            SegmentLayout(step, code, hosted) if isinstance(step, Segment) else step
            for step in plan
        ]
        uses = [
            p.hosted if isinstance(p, SegmentLayout) else (*p.inputs, *p.results)
            for p in self._parts
        ]
        super().__init__(graph, steps, uses, host, frozen)

    def _prepare(self, workspace: Workspace, values: tuple[int, ...], threads: int) -> list[Step]:
        sizes, openmp = dict(zip(self._symbols, values, strict=True)), self._host.openmp
        launches = {
            part: SegmentCall(part, sizes, threads if openmp else 1)
            for part in self._parts
            if isinstance(part, SegmentLayout)
        }
        offsets: dict[Tensor, int] = {}
        scratch = 0
        for tensors in self._bins:
            offsets.update(dict.fromkeys(tensors, scratch))
            largest = max(size_value(t.size, sizes) * t.dtype.itemsize for t in tensors)
            scratch += largest + -largest % ALIGNMENT
        total = scratch + max((each.scratch_bytes for each in launches.values()), default=0)
        start = workspace.reserve(total, self.workspaces.most_bytes)
        addresses = {tensor: start + offset for tensor, offset in offsets.items()}
        runs: list[Step] = []
        for part in self._parts:
            if isinstance(part, SegmentLayout):
                launches[part].place(addresses, start + scratch, openmp)
                runs.append(self._launching(launches[part], part.hosted))
            else:
                runs.append(self._calling(part, sizes))
        rollback = Rollback(runs[self._forward :])
        steps = [self._allocating(self._born[-1], sizes)] if self._born[-1] else []
        for number, (part, run) in enumerate(zip(self._parts[: self._forward], runs)):
            if self._born[number]:
                steps.append(rollback.on_error(self._allocating(self._born[number], sizes)))
            if isinstance(part, SegmentLayout):
                run = rollback.on_fault(run, launches[part])
            else:
                run = rollback.on_error(run)
            steps.append(
                self._stopwatch.timing(self.steps[number], run) if self._stopwatch else run
            )
            if number < self._forward - 1:
                steps.append(self._releasing(self._dying[number]))
        workspace.remember((values, threads), steps, total)
        return steps

    def _launching(self, launch: SegmentCall, tensors: Sequence[Tensor]) -> Step:
        address, pick = self._host.address, self._picker(tensors)
        return lambda values: launch(*map(address, pick(values)))
