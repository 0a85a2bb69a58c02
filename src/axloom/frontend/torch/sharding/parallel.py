"""`axloom.parallelize`: put a model's state on the mesh, and run its calls as compiled programs."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from axloom.errors import ShardingError
from axloom.frontend.torch.sharding import hugging_face, patches, processes
from axloom.frontend.torch.sharding.accumulation import no_sync
from axloom.frontend.torch.sharding.calls import ModelCall, ModelState
from axloom.frontend.torch.sharding.dtensors import storable
from axloom.frontend.torch.sharding.lengths import common_example
from axloom.frontend.torch.sharding.modules import Family, Forward, install_stand_ins
from axloom.frontend.torch.sharding.planning import Planner
from axloom.frontend.torch.sharding.processes import agree
from axloom.frontend.torch.sharding.rehearsal import rehearsed
from axloom.frontend.torch.sharding.saving import accept_whole_tensors
from axloom.frontend.torch.sharding.segmented import SegmentedDTensor
from axloom.frontend.torch.sharding.state import Blanks, CutBuffer, Optimisers, forward_to, placed
from axloom.frontend.torch.sharding.tracing import GraphBreak
from axloom.frontend.torch.sharding.variants import Variants, require_on
from axloom.ir import codec


def parallelize(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    planner: Planner,
    given_mesh: object,
) -> None:
    if isinstance(model.forward, Forward):
        raise ShardingError("the model is on a mesh already, and can be on one only")
    mesh = given_mesh if isinstance(given_mesh, DeviceMesh) else None
    processes.require_usable(planner.mesh, mesh)
    call, graph_break = common_example(ModelCall(model, model.forward, args, kwargs)), None
    try:
        job = planner.placing(call)
    except GraphBreak as error:
        if planner.options.strict:
            raise
        graph_break = error.where
    if graph_break:
        job = rehearsed(model, args, kwargs, planner)
    plan, state = job.for_rank(None), call.state
    plain = [(t, name) for t, name in zip(state, job.names) if not isinstance(t, DTensor)]
    moving = {id(t): name for t, name in plain if isinstance(t, torch.nn.Parameter)}
    optimisers, on_meta = Optimisers(moving), [tensor for tensor in state if tensor.is_meta]
    device_type = processes.join_world(call.tensors, mesh)
    # These decide which broadcasts follow, so the ranks must agree on them too.
    broadcasts = len(on_meta), optimisers.state, [t.grad is None for t in state if id(t) in moving]
    chosen = [port.placement for port in plan.inputs]
    if graph_break:  # The ranks' weights may still differ, and so may the branches they took.
        agree(zlib.crc32(repr((job.pins, [t.shape for t in state], broadcasts)).encode()))
        torch.distributed.broadcast_object_list(stored := [codec.dumps(chosen)], src=0)
        chosen = codec.loads(stored[0])
    else:
        agree(plan.fingerprint + zlib.crc32(repr(broadcasts).encode()))
    mesh = mesh or processes.device_mesh_for(
        planner.mesh, torch.distributed.group.WORLD, device_type
    )
    require_on(mesh, call)
    placements = {id(t): storable(each, t.shape, mesh) for t, each in zip(state, chosen)}
    saved = set(map(id, model.state_dict(keep_vars=True).values()))
    successors = {id(t): placed(t, placements[id(t)], mesh, id(t) in saved) for t in state}
    optimisers.move(successors, placements, mesh)
    call.set_state(list(successors.values()))
    buffers = []
    for position, old in enumerate(state):
        if (new := successors[id(old)]) is old:
            continue
        if id(old) in moving or position in job.traced.outline.updated:
            forward_to(old, new)
        else:
            buffers.append(CutBuffer(job.names[position], old, new))
    blanks = Blanks([successors[id(old)] for old in on_meta])
    vars(model).setdefault("no_sync", functools.partial(no_sync, model))

    def sharded(module: torch.nn.Module, forward: Any, shardings: Any) -> ShardedForward:
        its = planner if shardings is None else planner.for_submodule(shardings)
        return ShardedForward(module, forward, its, mesh, blanks, buffers)

    family = Family(sharded, planner.annotated)
    batch_dims = {dims[0] for _, dims in planner.annotated(call) if dims[0]}
    hugging_face.adapt(model, math.prod(mesh[name].size() for name in batch_dims))
    accept_whole_tensors(model)
    patches.keep_writes(model, mesh)
    if any(isinstance(tensor, SegmentedDTensor) for tensor in successors.values()):
        patches.accept_segments()
    install_stand_ins(model, family)
    if graph_break:
        family.warn(graph_break)


class ShardedForward:
    """A module's `forward` as compiled programs. Each new signature is traced and compiled."""

    def __init__(
        self,
        model: torch.nn.Module,
        forward: Any,
        planner: Planner,
        mesh: DeviceMesh,
        blanks: Blanks,
        buffers: Sequence[CutBuffer],
    ) -> None:
        self._model, self._forward, self._buffers = model, forward, buffers
        self._variants, self._is_strict = Variants(planner, mesh, blanks), planner.options.strict
        self._state: ModelState | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """A graph break is returned, as it is no failure that the other ranks should hear of."""
        with processes.reporting_failure():
            call = ModelCall(self._model, self._forward, args, kwargs, self._state)
            self._state = call.listing
        try:
            compiled = self._variants.choose(call)
        except GraphBreak as error:
            if self._is_strict:
                raise
            return error.with_traceback(None)
        with processes.reporting_failure():
            for buffer in self._buffers:
                buffer.follow(call.tensors[k] for k in compiled.traced.outline.updated)
            inputs = compiled.prepare(call)
        return compiled(call, *inputs)
