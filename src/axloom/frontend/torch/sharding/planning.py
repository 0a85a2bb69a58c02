"""Plan a PyTorch call for a mesh, and keep each rank's plan in the cache on disk."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from axloom import pipeline
from axloom.errors import ShardingError
from axloom.explanation.plan import Plan
from axloom.frontend.torch.aten.layouts import IR_DTYPES, as_pairs
from axloom.frontend.torch.aten.patches import function_aliases
from axloom.frontend.torch.aten.randomness import seed_source
from axloom.frontend.torch.aten.storage import torch_settings
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.sharding.accumulation import is_accumulating
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.dtensors import placement_of
from axloom.frontend.torch.sharding.marks import Marks
from axloom.frontend.torch.sharding.processes import checksum
from axloom.frontend.torch.sharding.reads import CodeSeen
from axloom.frontend.torch.sharding.sizing import SizeRule, planned_for_sizes
from axloom.frontend.torch.sharding.symbols import Pattern
from axloom.frontend.torch.sharding.tracing import TracedCall, trace
from axloom.ir import codec
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph
from axloom.ir.index import Index, Symbol, size_value
from axloom.options import Options
from axloom.runtime import cache
from axloom.sharding.annotations import RESULT, Goal, MeshDims, Pin, pin_by_name, require_matches
from axloom.sharding.mesh import Coordinates, Mesh
from axloom.sharding.partition import Partition, Request
from axloom.sharding.placement import Placement, Shard
from axloom.sharding.programs import device_program
from axloom.sharding.simulation import Simulation
from axloom.sharding.sizes import values_of
from axloom.sharding.steps import Move
from axloom.sharding.training import training_programs

codec.register(Placement, "placement", tuple, Placement)


@dataclass(frozen=True)
class Port:
    """An input or an output of the whole graph."""

    name: str
    shape: tuple[Any, ...]
    """Indices, which are all integers once a plan is `at` a call's sizes."""
    dtype: DType
    placement: Placement

    def local_shape(self, device: Coordinates) -> tuple[int, ...]:
        if (shape := self._local_shapes.get(device)) is None:
            shape = self._local_shapes[device] = self.placement.local_shape(self.shape, device)
        return shape

    @functools.cached_property
    def _local_shapes(self) -> dict[Coordinates, tuple[int, ...]]:
        return {}


@dataclass(frozen=True)
class RankPlan:
    """All that a rank needs of a partition."""

    fingerprint: int
    """Equal on ranks that compute and communicate alike, whatever their file names."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    tangents_read: tuple[int, ...]
    """For each output, a bit for each tangent that it depends on."""
    graphs: tuple[Graph, ...]
    """The rank's forward program, and its backward program if there are gradients."""
    traffic: float
    """The cost of its collectives at the example sizes."""
    rule: SizeRule
    sizes: Mapping[Symbol, int] = field(default_factory=dict)
    """One call's value for each symbol of `graphs`, in their order."""

    def at(self, numbers: Sequence[Any], everyone: Sequence[Sequence[Any]]) -> RankPlan | None:
        """The plan for a call with these numbers, or None if it does not serve that call.

        `everyone` has each device's numbers if those differ, and otherwise just `numbers`.
        """
        if not (found := self.rule.values(numbers, everyone)):
            return None
        (sizes, digest), symbols = found, self.graphs[0].symbols
        if (values := values_of(symbols, sizes)) is None:
            return None
        if not symbols:
            return self
        layouts, (inputs, outputs) = self._symbolic_ports
        made = [(tuple([size_value(n, sizes) for n in s]), p.at(sizes)) for s, p in layouts]

        def bound(ports: Sequence[Port], places: Sequence[tuple[int, int]]) -> tuple[Port, ...]:
            ports = list(ports)
            for position, k in places:
                port, (shape, placement) = ports[position], made[k]
                ports[position] = Port(port.name, shape, port.dtype, placement)
            return tuple(ports)

        return replace(
            self,
            fingerprint=self.fingerprint ^ digest,
            inputs=bound(self.inputs, inputs),
            outputs=bound(self.outputs, outputs),
            sizes=dict(zip(symbols, values)),
        )

    @functools.cached_property
    def _symbolic_ports(self) -> tuple[list[Any], list[list[tuple[int, int]]]]:
        """Their distinct layouts, which are few, and which input and output has which."""
        layouts: dict[tuple[tuple[Index, ...], Placement], int] = {}
        places = [
            [
                (position, layouts.setdefault((port.shape, port.placement), len(layouts)))
                for position, port in enumerate(ports)
                if not all(isinstance(extent, int) for extent in port.shape)
            ]
            for ports in (self.inputs, self.outputs)
        ]
        return list(layouts), places


@dataclass(frozen=True)
class PlanningJob:
    """All that a partition depends on. Its `repr` is part of the cache's key."""

    traced: TracedCall = field(repr=False)
    mesh: Mesh
    strict: bool
    names: list[str]
    pins: list[Pin | None]
    result_pins: list[Pin | None]
    """For each of the call's tensors, where its new value and its gradient must end up."""
    frozen: list[int]
    """The positions of the tensors that the user has promised not to change."""
    parameters: list[int]
    fsdp: int | None
    exempt: list[int]
    accumulates: bool
    goal: Goal
    """`Request` describes these five. The lists hold positions."""
    own_parts: list[int]
    """The positions of the arguments that are DTensors, so that each rank gives its own part."""

    def partition(self) -> Partition:
        return pipeline.shard(self._request(self.traced.translated()[0]))

    def _request(self, graph: Graph) -> Request:
        outline = self.traced.outline
        graph = replace(graph, weights=frozenset(graph.inputs[k] for k in self.frozen))
        names = dict(zip(graph.inputs, self.names))
        pins = {tensor: pin for tensor, pin in zip(graph.inputs, self.pins) if pin}
        given = (n for n in self.traced.module.graph.nodes if torch.is_tensor(n.meta.get("val")))
        for tensor, node in zip(graph.inputs, given):
            if (
                tensor in pins
                and not pins[tensor].placement.is_whole
                and tensor.dtype is DType.OPAQUE
            ):
                dtype = node.meta["val"].dtype
                raise ShardingError(f"{names[tensor]} is of {dtype}, and cannot be cut")
        results, rest = graph.outputs[: outline.results], graph.outputs[outline.results :]
        names |= {tensor: f"output {number}" for number, tensor in enumerate(results)}
        subjects = [(k, "the new") for k in outline.updated]
        subjects += [(k, "the gradient of") for k in outline.differentiated]
        for tensor, (position, phrase) in zip(rest, subjects, strict=True):
            names[tensor] = f"{phrase} {self.names[position]}"
            if pin := self.result_pins[position]:
                pins[tensor] = pin
        differentiable = (results[k] for k in outline.differentiable)
        tangents = dict(zip(graph.inputs[len(self.names) :], differentiable))
        gradients = rest[len(outline.updated) :]
        request = Request(graph, self.mesh, names, pins, gradients, tangents, self.strict)
        alike: dict[int, tuple[Tensor, ...]] = dict.fromkeys(self.parameters, ())
        for tensor, (position, _) in zip(rest, subjects):
            if position in alike:
                alike[position] += (tensor,)
        request = replace(
            request,
            parameters={graph.inputs[position]: outputs for position, outputs in alike.items()},
            fsdp=self.fsdp,
            exempt=frozenset(graph.inputs[position] for position in self.exempt),
            accumulates=self.accumulates,
            goal=self.goal,
        )
        return request

    def for_rank(self, device: Coordinates | None) -> RankPlan:
        """Without a `device`, the plan has no programs.

        The cache involves no communication, and a stored plan has the fingerprint of a new one.
        So the ranks agree even if only some of them find their plan there.
        """
        key = self._key(device)
        if not (entry := key and cache.found(key)):
            made = planned_for_sizes(self.traced, self._request, self.own_parts)
            plan = _rank_plan(*made, self.traced.code, device)
            with contextlib.suppress(codec.Unstorable):
                entry = key and cache.keep(key, codec.dumps(plan))
        # A new plan is decoded too. Decoding reorders the terms of indices, and the graphs must be
        # the same in every process for their compiled programs to be found.
        return codec.loads(entry) if entry else plan

    def _key(self, device: Coordinates | None) -> str | None:
        """None if a name does not define an operator: it is another library's, or is patched.

        The key starts from the traced graph, not from the guards. Those cover only what can change
        within a process, whereas two processes also differ in native state, such as their ranks,
        and in what they have registered with PyTorch.
        """
        traced, nodes = self.traced, self.traced.module.graph.nodes
        called = {node.target for node in nodes if node.op == "call_function"} - {operator.getitem}
        if any(getattr(op, "namespace", "") not in ("aten", "prims", "axloom") for op in called):
            return None
        lines = [node.meta.get("stack_trace") for node in nodes]
        # Translation relies on what is known of the symbols, and plans for their examples.
        symbols = traced.symbols.guarded(), [symbol.node.hint for symbol in traced.symbols.own]
        graph = traced.code, traced.details, traced.outline, lines, symbols
        try:
            # Translation runs decompositions, which call PyTorch's functions.
            pytorch = codec.dumps((torch_settings(), function_aliases()))
            return cache.cache_key("rank plan", self, device, graph, pytorch)
        except (codec.Unstorable, AttributeError):  # Another PyTorch may lack some of the settings.
            return None


def _rank_plan(
    partition: Partition, rule: SizeRule, code: str, device: Coordinates | None
) -> RankPlan:
    request, graph = partition.request, partition.request.graph

    def port(tensor: Tensor, placement: Placement) -> Port:
        name = request.names.get(tensor, "a gradient")
        return Port(name, tensor.shape, tensor.dtype, placement)

    inputs = tuple(port(tensor, partition.placements[tensor]) for tensor in graph.inputs)
    outputs = tuple(port(t, partition.deliveries[t].placement) for t in graph.outputs)
    steps = [
        (s.reshard.tensor.name, s.reshard.after) if isinstance(s, Move) else s.divisions.result
        for s in (*partition.forward, *partition.backward)
    ]
    text = repr((request.mesh, code, [(p.shape, p.dtype, p.placement) for p in inputs], steps))
    fingerprint = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])
    bits = {tangent: 1 << number for number, tangent in enumerate(request.tangents)}
    for node in graph.nodes:
        read = functools.reduce(operator.or_, (bits.get(t, 0) for t in node.inputs), 0)
        bits.update(dict.fromkeys(node.results, read))
    graphs: tuple[Graph, ...] = ()
    if device is not None and request.gradients:
        graphs = training_programs(partition, device)
    elif device is not None:
        graphs = (device_program(partition, device),)
    moves = (s for s in (*partition.forward, *partition.backward) if isinstance(s, Move))
    traffic = sum(move.reshard.cost(request.mesh) for move in moves)
    tangents_read = tuple(bits.get(t, 0) for t in graph.outputs)
    return RankPlan(fingerprint, inputs, outputs, tangents_read, graphs, traffic, rule)


class Planner:
    def __init__(
        self,
        mesh: Mesh,
        shardings: Mapping[str, MeshDims],
        options: Options,
        fsdp: str | None = None,
        goal: Goal | None = None,
    ) -> None:
        self.mesh, self.options, self._goal = mesh, options, goal or Goal()
        self._shardings = {g: dims for g, dims in shardings.items() if not g.endswith(RESULT)}
        if fsdp is not None and fsdp not in mesh.names:
            raise ShardingError(f"fsdp takes the name of a dim of {mesh}, not {fsdp!r}")
        self.fsdp = None if fsdp is None else mesh.names.index(fsdp)
        self._whole = Pin.replicated(mesh)
        self._unsettled: CodeSeen = {}

    def trace(self, call: ModelCall, backward: bool, pattern: Pattern = ()) -> TracedCall:
        return trace(call, backward, self._unsettled, pattern)

    def short_extents(self, call: ModelCall) -> set[int]:
        """The positions in `call.numbers` of axes that are to be cut, but would leave some device
        with nothing. Those cannot be symbolic."""
        short, first = set(), len(call.state)
        for pin, positions in zip(self._pins(call, first)[first:], call.extents):
            for role, devices in zip(pin.placement if pin else (), self.mesh.shape):
                if isinstance(role, Shard) and not role.cut.length(devices - 1):
                    short.add(positions[role.axis])
            if pin and pin.notes:
                short.update(k for k in positions if call.numbers[k] < max(self.mesh.shape))
        return short

    @torch.no_grad()
    def first(self, call: ModelCall) -> PlanningJob:
        """For the forward pass of the example call, which decides where the state goes."""
        require_matches(self._shardings, [name for names in call.names for name in names])
        pins, traced = self._pins(call, 0), self.trace(call, backward=False)
        # Eager would not run the example call, so its side effects must not alter the next call.
        if effect := traced.guards.effect:
            values, again = checksum(traced.constants), self.trace(call, backward=False)
            if not again.computes_as(traced) or checksum(again.constants) != values:
                raise ShardingError(
                    f"the call computes something else each time, as it {effect}\nDo that outside "
                    "the model, or keep the value in a buffer and change that in place."
                )
            traced = again
        return self._job(call, traced, pins, is_first=True)

    def training(self, call: ModelCall, first: PlanningJob) -> PlanningJob:
        """For both passes of the example call. Only the search lets the second place the state."""
        traced = self.trace(call, backward=True)
        if self._goal.is_automatic:
            return self._job(call, traced, first.pins, is_first=True)
        forward = replace(first, goal=Goal()).partition()
        return replace(self.later(call, traced, forward), goal=self._goal)

    def placing(self, call: ModelCall) -> PlanningJob:
        """The job that places a model's state. With gradients on, the model will be trained."""
        job = self.first(call)
        is_trained = torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors)
        return self.training(call, job) if is_trained and self._goal != Goal() else job

    def later(
        self, call: ModelCall, traced: TracedCall, first: Partition | None = None
    ) -> PlanningJob:
        """The state stays where it is, or where the `first` partition would have put it."""
        pins = self._pins(call, len(call.state))
        pins[: len(call.state)] = [pin or self._whole for pin in pins[: len(call.state)]]
        if first:
            for position, tensor in enumerate(first.request.graph.inputs[: len(call.state)]):
                pins[position] = Pin(first.placements[tensor], first.annotations[tensor])
        return self._job(call, traced, pins)

    def for_submodule(self, shardings: Mapping[str, MeshDims]) -> Planner:
        """The globs name the model's tensors, so a submodule's arguments have other `shardings`."""
        planner = copy.copy(self)
        planner._shardings = dict(shardings)
        return planner

    def annotated(self, call: ModelCall) -> list[tuple[torch.Tensor, MeshDims]]:
        """The arguments of `call` that a glob cuts, or would cut if they were longer."""
        found = []
        for tensor, names in zip(call.arguments, call.names[len(call.state) :]):
            pin = pin_by_name(self._shardings, names, [self.mesh.size] * tensor.ndim, self.mesh)
            roles = zip(pin.placement if pin else (), self.mesh.names)
            if dims := {role.axis: name for role, name in roles if isinstance(role, Shard)}:
                found.append((tensor, tuple(map(dims.get, range(tensor.ndim)))))
        return found

    def _pins(self, call: ModelCall, placed: int) -> list[Pin | None]:
        """The first `placed` tensors are on the mesh already, so the globs do not apply to them."""
        pins: list[Pin | None] = []
        for position, (tensor, names) in enumerate(zip(call.tensors, call.names)):
            shardings = self._shardings if position >= placed else {}
            pin = pin_by_name(shardings, names, tensor.shape, self.mesh)
            if isinstance(tensor, DTensor):
                placement = placement_of(tensor, names[0], self.mesh)
                if pin and pin.placement != placement and not pin.notes:
                    raise ShardingError(
                        f"{names[0]} is a DTensor placed as {tensor.placements}, but "
                        f"{pin.annotations[0]} asks for another placement."
                    )
                pin = Pin(placement, (f"the DTensor {names[0]}",) * len(placement))
            pins.append(pin)
        return pins

    def _job(
        self, call: ModelCall, traced: TracedCall, pins: list[Pin | None], is_first: bool = False
    ) -> PlanningJob:
        # The caller holds all of a plain argument, so it needs all of its new value and gradient.
        results = [
            pin if position < len(call.state) or isinstance(tensor, DTensor) else self._whole
            for position, (tensor, pin) in enumerate(zip(call.tensors, pins))
        ]
        names, outline = [each[0] for each in call.names], traced.outline
        # Only parameters: a buffer may be a model's state, which code outside the call writes to.
        frozen = [
            position
            for position, tensor in enumerate(call.state)
            if self.options.freeze and not outline.differentiated
            if isinstance(tensor, torch.nn.Parameter) and position not in outline.updated
        ]
        parameters = [k for k, t in enumerate(call.state) if isinstance(t, torch.nn.Parameter)]
        exempt = [k for k in parameters if self._is_exempt(call, k, pins[k], is_first)]
        accumulates = bool(outline.differentiated) and is_accumulating(call.state)
        goal = replace(self._goal, must_fit=is_first)
        training = parameters, self.fsdp, exempt, accumulates, goal
        arguments = enumerate(call.arguments, len(call.state))
        own_parts = [position for position, tensor in arguments if isinstance(tensor, DTensor)]
        strict = self.options.strict
        return PlanningJob(
            traced, self.mesh, strict, names, pins, results, frozen, *training, own_parts
        )

    def _is_exempt(self, call: ModelCall, position: int, pin: Pin | None, is_first: bool) -> bool:
        """Whether FSDP must leave a parameter alone: a glob cuts it, or it has to stay whole."""
        if (dim := self.fsdp) is None:
            return False
        tensor = call.state[position]
        asked = pin_by_name(self._shardings, call.names[position], tensor.shape, self.mesh)
        if asked and isinstance(asked.placement[dim], Shard):
            return True
        if is_first and not isinstance(tensor, DTensor):
            return as_pairs(tensor).dtype not in IR_DTYPES
        return not (pin and isinstance(pin.placement[dim], Shard))


def plan_torch(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    planner: Planner,
    backward: bool,
    shardings: Mapping[str, MeshDims],
) -> Plan:
    owner = getattr(function, "__self__", function)
    model = owner if isinstance(owner, torch.nn.Module) else None
    call = ModelCall(model, function, args, kwargs)
    marks = Marks(model, shardings)
    with marks.installed():
        job = planner.first(call)
        shown = (planner.training(call, job) if backward else job).partition()
    traced, forward = job.traced, planner.later(call, job.traced, shown) if backward else None

    @functools.cache
    def simulation() -> Simulation:
        partition = forward.partition() if forward else shown
        return pipeline.simulation(partition, planner.options, TorchHost())

    @torch.no_grad()
    def signature(call: ModelCall) -> object:
        """Backward hooks are part of the plan, though the forward pass does not run them."""
        modules = model.modules() if model is not None else ()
        hooks = [key for m in modules for key in (*m._backward_hooks, *m._backward_pre_hooks)]
        return call.signature(devices=False), hooks

    @torch.no_grad()
    @marks.installed()
    def simulate(*args: Any, **kwargs: Any) -> Any:
        nonlocal traced
        now = ModelCall(model, function, args, kwargs)
        now.require_values(allow_dtensors=False)
        if signature(now) != planned or not traced.conditions.hold(now.numbers):
            raise _changed("a shape, a dtype, a hook, or an argument that is no tensor")
        if not traced.fits(now.tensors):
            # Much that the code reads, such as a registry of classes, may change to no effect.
            change = traced.guards.first_change(now.tensors) or "something that the code reads"
            if not (again := planner.trace(now, backward=False)).computes_as(traced):
                raise _changed(change)
            traced = again
        outline, given = traced.outline, now.inputs(traced.outline.updated)
        seeds = seed_source(traced.seeds)() if traced.seeds else ()
        dense = (tensor.detach().resolve_neg().contiguous() for tensor in given)
        inputs = map(as_pairs, (*dense, *seeds, *traced.constants))
        outputs = outline.as_given(simulation()(list(inputs)))
        now.store(given, dict(zip(outline.updated, outputs[outline.results :])))
        return outline.returned(now, outputs)

    planned = signature(call)
    return Plan(shown, simulate)


def _changed(what: str) -> ShardingError:
    advice = "Make a plan for this call."
    return ShardingError(f"the plan is for another call: {what} has changed.\n{advice}")
