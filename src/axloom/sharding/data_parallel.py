"""FSDP and gradient accumulation, as changes to a finished partition.

Under FSDP the work is divided as if the parameters were whole along one mesh dim, so that nothing
moves to suit their storage. Only then are they cut, which turns into reshards like any other:

    y = x @ w                           y = x @ all_gather(w)       and again in the backward pass
    dw = all_reduce(x.T @ dy)     =>    dw = reduce_scatter(x.T @ dy)

A partition that accumulates leaves out that last reduction, and returns `dw` partial.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from axloom import costs
from axloom.ir.expr import Call, Read, Tensor, lookups_in, walk
from axloom.ir.graph import Map
from axloom.sharding.cuts import Cut
from axloom.sharding.division import UNDIVIDED, Division, Divisions
from axloom.sharding.partition import Partition, Request
from axloom.sharding.placement import PARTIAL, REPLICATED, Placement, Shard, shape_of
from axloom.sharding.steps import Run


def as_if_whole(request: Request) -> Request:
    """The request without FSDP's cuts, which its parameters may have from an earlier partition."""
    if (dim := request.fsdp) is None:
        return request
    pins = dict(request.pins)
    for parameter in request.parameters.keys() - request.exempt:
        for tensor in filter(pins.__contains__, (parameter, *request.parameters[parameter])):
            whole = pins[tensor].placement.with_role(dim, REPLICATED)
            pins[tensor] = replace(pins[tensor], placement=whole)
    return replace(request, pins=pins)


def finished(request: Request, made: Partition) -> Partition:
    """`made` is the partition of `as_if_whole(request)`."""
    if request.fsdp is None and not request.accumulates:
        return made
    mesh, late = request.mesh, set(request.gradients)
    sums, deliveries = _Sums(made), dict(made.deliveries)
    placements, annotations = sums.placements, dict(made.annotations)
    for parameter, outputs in request.parameters.items():
        if (dim := request.fsdp) is not None and parameter not in request.exempt:
            pin, why = request.pins.get(parameter), f'fsdp="{mesh.names[dim]}"'
            held = placements[parameter]
            if pin and isinstance(pin.placement[dim], Shard):
                held = held.with_role(dim, pin.placement[dim])
            stored = _stored(parameter, held, dim, mesh.shape[dim])
            if stored[dim] != placements[parameter][dim]:
                placements[parameter] = stored
                annotations[parameter] = _with(annotations[parameter], dim, why)
                for output in outputs:
                    old = deliveries[output]
                    sums.carry(old.source, dim)
                    because = _with(old.annotations, dim, why)
                    deliveries[output] = replace(old, placement=stored, annotations=because)
        for gradient in late.intersection(outputs) if request.accumulates else ():
            old, dims = deliveries[gradient], range(len(mesh.shape))
            roles = (PARTIAL if sums.carry(old.source, d) else old.placement[d] for d in dims)
            deliveries[gradient] = replace(old, placement=Placement(roles))
    runs = made.runs[0], list(sums.runs.values())
    made = replace(made, request=request, runs=runs, deliveries=deliveries)
    return replace(made, placements=placements, annotations=annotations)


def _stored(parameter: Tensor, held: Placement, dim: int, devices: int) -> Placement:
    """Cut the first axis that is free and long enough: the outermost is gathered with no copy."""
    shape, taken = shape_of(parameter), {role.axis for role in held if isinstance(role, Shard)}
    is_vector = sum(extent > 1 for extent in shape) < 2
    is_small = is_vector and held.local_bytes(parameter) < costs.SMALLEST_CUT_VECTOR_BYTES
    free = [axis for axis, extent in enumerate(shape) if axis not in taken and extent >= devices]
    if held[dim] is not REPLICATED or devices == 1 or is_small or not free:
        return held
    return held.with_role(dim, Shard(free[0], Cut.chunks(shape[free[0]], devices)))


class _Sums:
    """Keeps gradients partial through their last casts, which the chooser does not.

    Each device then rounds its own term, as under DistributedDataParallel.
    """

    def __init__(self, made: Partition) -> None:
        self.placements = dict(made.placements)
        self.runs = {run.node: run for run in made.runs[1]}
        self._makers = {node.result: node for node in self.runs if isinstance(node, Map)}
        self._readers = Counter(tensor for node in self.runs for tensor in node.inputs)
        self._readers.update(delivery.source for delivery in made.deliveries.values())

    def carry(self, tensor: Tensor, dim: int) -> bool:
        """Make `tensor` partial along `dim` if it can be, and say whether it is."""
        if not self._can_be_partial(tensor, dim):
            return False
        if self.placements[tensor][dim] is not PARTIAL:
            node = self._makers[tensor]
            old = self.runs[node].divisions
            roles = {each: PARTIAL for each in node.inputs if self.carry(each, dim)}
            divisions = Divisions((*old[:dim], Division({}, roles, PARTIAL), *old[dim + 1 :]))
            self.runs[node], self.placements[tensor] = Run(node, divisions), divisions.result
        return True

    def _can_be_partial(self, tensor: Tensor, dim: int) -> bool:
        if self.placements[tensor][dim] is PARTIAL:
            return True
        node = self._makers.get(tensor)
        return (
            node is not None
            and self._readers[tensor] == 1
            and self.runs[node].divisions[dim] is UNDIVIDED
            and all(_adds_or_casts(expr) for expr in walk(node.bodies))
            and all(self._can_be_partial(each, dim) for each in node.inputs)
        )


def _adds_or_casts(expr: object) -> bool:
    if isinstance(expr, Read):
        return expr.dtype.is_float and not lookups_in(expr.at)
    return isinstance(expr, Call) and expr.op in ("add", "cast") and expr.dtype.is_float


def _with(annotations: tuple[str, ...], dim: int, annotation: str) -> tuple[str, ...]:
    return (*annotations[:dim], annotation, *annotations[dim + 1 :])
