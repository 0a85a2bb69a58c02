"""Trace a call into one graph: its outputs, what it changes in place, and its gradients.

Sharding needs the whole call at once, with both passes joined, so a graph break is an error here.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.functional_tensor import (
    FunctionalTensor,
)
from torch.fx import GraphModule, Node
from torch.fx import traceback as fx_traceback

from axloom.errors import AxloomError, ShardingError
from axloom.frontend.torch.aten.layouts import IR_DTYPES, OPAQUE
from axloom.frontend.torch.aten.nodes import graphs_in
from axloom.frontend.torch.aten.randomness import number_seeds
from axloom.frontend.torch.capture import line_of_error, running_user_code, trace_function
from axloom.frontend.torch.sharding.calls import ModelCall, Structure, laid_out_like, take_apart
from axloom.frontend.torch.sharding.effects import (
    Effects,
    StateAliases,
    is_random,
    marking_draws,
    merge_repeated_draws,
)
from axloom.frontend.torch.sharding.processes import checksum
from axloom.frontend.torch.sharding.reads import Guarded, Ran, Reads
from axloom.frontend.torch.translation.translate import WHOLE_GRAPH, translate
from axloom.interruptions import reraise_interruption
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph
from axloom.ir.index import dense_strides
from axloom.ir.printer import format_graph

_TANGENT = "axloom_tangent"
_DEPENDS_ON_DATA = DataDependentOutputException, DynamicOutputShapeException


@dataclass
class Outline:
    """What the graph's outputs are: the call's results, then new values, then gradients."""

    structure: Structure = field(default_factory=lambda: Structure(b"", ()))
    results: int = 0
    updated: list[int] = field(default_factory=list)
    """Positions among the call's tensors, as are `differentiated`."""
    differentiated: list[int] = field(default_factory=list)
    differentiable: list[int] = field(default_factory=list)
    """The results that have a tangent."""


@dataclass(frozen=True)
class TracedCall:
    graph: Graph
    """Its inputs are the call's tensors, then the tangents, the seeds and the constants."""
    outline: Outline
    seeds: tuple[tuple[int, torch.device], ...]
    constants: tuple[torch.Tensor, ...]
    is_random: bool
    fixed: dict[int, int]
    """Integer scalars among the call's tensors that steer the code, with their values."""
    numbers_read: tuple[tuple[torch.Tensor, Any], ...]
    """Other tensors that steer it, such as a module's plain attributes, with their values."""
    code: str
    guarded: Guarded

    def fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        if not self.guarded.holds(tensors):
            return False
        steering = [*((tensors[k], value) for k, value in self.fixed.items()), *self.numbers_read]
        return all(repr(tensor.tolist()) == repr(value) for tensor, value in steering)

    def computes_as(self, other: TracedCall) -> bool:
        return self.code == other.code and _summary(self) == _summary(other)


def _summary(traced: TracedCall) -> object:
    constants = [(t.shape, t.stride(), t.dtype) for t in traced.constants]
    return format_graph(traced.graph), traced.outline, constants


def trace(call: ModelCall, backward: bool, unsettled: Ran) -> TracedCall:
    """`unsettled` gathers the code of traces whose own guards failed. Later traces guard it from
    their start, in case it only changes something for a while."""
    for tensor, names in zip(call.tensors, call.names()):
        if tensor.device.type not in ("cpu", "meta") or tensor.layout is not torch.strided:
            raise ShardingError(f"{names[0]} is no strided tensor on the CPU or the meta device")
    scalars = {
        position: int(tensor)
        for position, tensor in enumerate(call.arguments, len(call.state))
        if type(tensor) is torch.Tensor and tensor.is_cpu and _is_integer_scalar(tensor)
    }
    try:
        try:
            return _record(call, backward, {}, unsettled)
        except _DEPENDS_ON_DATA:
            if not scalars:
                raise
            return _record(call, backward, scalars, unsettled)
    except ShardingError as error:
        problem, *advice = str(error).split("\n")
        raise ShardingError("\n".join([problem + line_of_error(error), *advice])) from None
    except AxloomError:
        raise
    except _DEPENDS_ON_DATA as error:
        raise ShardingError(
            f"the call cannot be sharded: a size or a branch depends on the contents of a tensor "
            f"({error.func}).{line_of_error(error)}\nUse torch.where or a mask, or move that line "
            "out of the model."
        ) from error
    except Exception as error:
        reraise_interruption(error)
        raise ShardingError(f"the call cannot be traced: {error}{line_of_error(error)}") from error


def _is_integer_scalar(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 0 and tensor.dtype in (torch.int32, torch.int64)


def _record(call: ModelCall, backward: bool, fixed: dict[int, int], unsettled: Ran) -> TracedCall:
    reads = Reads(call, unsettled)
    outline, effects = Outline(), Effects()
    with FakeTensorMode(allow_non_fake_inputs=True), torch.inference_mode(False):
        fakes = [torch.empty(t.shape, dtype=t.dtype, device="cpu") for t in call.tensors]

    def flat(*given: torch.Tensor) -> list[torch.Tensor]:
        tensors = list(map(laid_out_like, given, call.tensors))
        for position, value in fixed.items():
            tensors[position] = torch.tensor(value, dtype=given[position].dtype)
        for traced, real in zip(tensors, call.tensors):
            vars(traced).update(vars(real))
        with (
            running_user_code(sys._getframe()),
            marking_draws(),
            effects.watching(tensors[len(call.state) :]),
            StateAliases(call.state, tensors, reads.snapshot),
        ):
            return _run(call, tensors, backward, outline, reads)

    module = trace_function(flat, fakes, backward, {torch.ops.aten.stack.default: _stack})
    guarded = reads.finish(call.tensors)
    if guarded.effect:
        unsettled.update(reads.ran)
    effects.require_nothing_kept()
    return _translated(module, outline, effects, guarded, backward, fixed)


def _translated(
    module: GraphModule,
    outline: Outline,
    effects: Effects,
    guarded: Guarded,
    backward: bool,
    fixed: dict[int, int],
) -> TracedCall:
    merge_repeated_draws(module)
    _make_tangents_inputs(module)
    number_seeds(module)
    translation = translate(module)
    graph, examples = translation.graph, module.graph.find_nodes(op="placeholder")
    for node in graph.externals[:1]:
        if WHOLE_GRAPH in node.origins:
            raise ShardingError(f"the call cannot be sharded: {node.reason}")
    constants = tuple(each for each in translation.constants if isinstance(each, torch.Tensor))
    if len(constants) < len(translation.constants):
        raise ShardingError(
            "the call cannot be sharded: as_strided reads the storage behind an argument, which "
            "no rank has.\nSlice the argument, or use unfold."
        )
    if backward and any(constant.requires_grad for constant in constants):
        raise ShardingError(
            "the model uses a tensor that needs a gradient but is none of its parameters or "
            "arguments.\nRegister it as a parameter."
        )
    used = dict(zip(translation.input_positions, graph.inputs))
    count = len(examples) + len(translation.seeds) + len(translation.constants)
    inputs = tuple(used.get(k) or _unused(examples[k].meta["val"]) for k in range(count))
    return TracedCall(
        replace(graph, inputs=inputs),
        outline,
        translation.seeds,
        constants,
        any(is_random(node.target) for node in module.graph.nodes),
        fixed,
        tuple(effects.numbers_read),
        _code(module),
        guarded,
    )


def _code(module: GraphModule) -> str:
    """With the bodies of its branches and loops, and their constants."""
    bodies = (f"{each.code}{checksum([*each.buffers()])}" for each in graphs_in(module)[1:])
    return "\n".join([module.code, *bodies])


def _stack(parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """PyTorch's own way joins the parts along an axis that they have, which gathers that axis."""
    return torch.cat([part.unsqueeze(dim) for part in parts], dim).contiguous()


def _run(
    call: ModelCall, tensors: Sequence[torch.Tensor], backward: bool, outline: Outline, reads: Reads
) -> list[torch.Tensor]:
    wanted = [k for k, real in enumerate(call.tensors) if backward and real.requires_grad]
    for position in wanted:
        tensors[position].requires_grad_()
    before = list(map(_contents, tensors))
    layouts = [(t.shape, t.stride(), t.requires_grad) for t in tensors]
    given = call.structure.filled(tensors[len(call.state) :])
    untouched = take_apart(given, "the arguments")
    with call.with_state(tensors[: len(call.state)]):
        with reads.watching(is_backward=False):
            returned = call.function(*given[0], **given[1])
        outline.structure, results = take_apart(returned, "the results")
        _require_untouched(given, *untouched)
        outline.results, outputs = len(results), list(map(_fresh, results))
        outline.updated = [k for k, t in enumerate(tensors) if _contents(t) is not before[k]]
        new_values = [_fresh(tensors[position].detach()) for position in outline.updated]
        outline.differentiable = [
            k for k, out in enumerate(outputs) if out.requires_grad and wanted
        ]
        # Checkpointed code runs again here, so the state is still swapped.
        with reads.watching(is_backward=True):
            found = _gradients(
                [outputs[k] for k in outline.differentiable], [tensors[k] for k in wanted]
            )
    for position, (tensor, (*layout, had_gradient)) in enumerate(zip(tensors, layouts)):
        problem = ""
        if [tensor.shape, tensor.stride()] != layout:
            problem = "changes the shape or strides of {} in place.\nMake a view of it."
        elif any(vars(tensor).get(k) is not v for k, v in vars(call.tensors[position]).items()):
            problem = "assigns to an attribute of {}.\nDo that outside the model."
        elif tensor.requires_grad > had_gradient and position >= len(call.state) and backward:
            problem = "writes what needs a gradient into {}.\nReturn it, detach it or use no_grad."
        elif _contents(tensor) is not before[position] and position not in outline.updated:
            # A checkpoint's repetition of a write is allowed, and counts once.
            problem = "writes to {} in its backward pass.\nDo that after `backward`."
        if problem:
            raise ShardingError(f"the call {problem.format(call.names()[position][0])}")
    for position, grad in zip(wanted, found):
        if grad is not None and grad.layout is not torch.strided:
            raise ShardingError(
                f"the gradient of {call.names()[position][0]} is sparse.\nPass sparse=False."
            )
    outline.differentiated = [k for k, grad in zip(wanted, found) if grad is not None]
    return [*outputs, *new_values, *(_fresh(grad) for grad in found if grad is not None)]


def _gradients(
    outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor | None]:
    if not outputs:
        return ()
    with fx_traceback.annotate({_TANGENT: True}):
        tangents = [torch.empty(out.shape, dtype=out.dtype, device="cpu") for out in outputs]
    with torch.autocast("cpu", enabled=False):
        return torch.autograd.grad(outputs, inputs, tangents, allow_unused=True)


def _require_untouched(given: Any, structure: Structure, tensors: Sequence[torch.Tensor]) -> None:
    after, now = take_apart(given, "the arguments")
    if after != structure or list(map(id, now)) != list(map(id, tensors)):
        raise ShardingError(
            "the call changes an object among its arguments, such as a cache that grows. A sharded "
            "call may only write into their tensors."
        )


def _contents(tensor: torch.Tensor) -> torch.Tensor:
    """The traced value, which is another once the tensor has been written to."""
    assert isinstance(tensor, FunctionalTensor)
    return tensor.from_functional()


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _make_tangents_inputs(module: GraphModule) -> None:
    graph = module.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    blanks = graph.find_nodes(op="call_function", target=torch.ops.aten.empty.memory_format)
    for blank in [node for node in blanks if _TANGENT in node.meta.get("custom", ())]:
        with graph.inserting_before(first):
            tangent = graph.placeholder(f"tangent_{blank.name}")
        tangent.meta["val"] = blank.meta["val"]
        blank.replace_all_uses_with(tangent)
    graph.eliminate_dead_code(_has_effect)
    module.recompile()


def _has_effect(node: Node) -> bool:
    """An operator that gives no value is there to check or to print."""
    gives_nothing = isinstance(node.target, OpOverload) and not node.target._schema.returns
    return gives_nothing or node.target is torch.ops.higher_order.with_effects or node.is_impure()


def _unused(example: torch.Tensor) -> Tensor:
    if example.dtype not in IR_DTYPES:
        return Tensor("unused", *OPAQUE)
    shape = tuple(example.shape)
    return Tensor("unused", shape, IR_DTYPES[example.dtype], dense_strides(shape))
