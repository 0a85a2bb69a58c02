"""Trace a call into one graph: its outputs, what it changes in place, and its gradients.

Sharding needs the whole call at once, with both passes joined, so a graph break ends the trace.
AOTAutograd's joint export is not used, because it runs the user's code twice and so would repeat
that code's side effects.
"""

from __future__ import annotations

import contextlib
import operator
import re
import struct
import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
from torch.fx import GraphModule, Node
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import free_symbols

from axloom.errors import AxloomError, ShardingError
from axloom.frontend.torch.aten.layouts import (
    IR_DTYPES,
    OPAQUE,
    ArgumentSize,
    SizeSource,
    as_pairs,
    is_paired,
)
from axloom.frontend.torch.aten.nodes import graphs_in, is_barrier, mesh_dims_of
from axloom.frontend.torch.aten.randomness import number_seeds, seed_nodes
from axloom.frontend.torch.capture import line_of_error, running_user_code, trace_function
from axloom.frontend.torch.sharding.calls import ModelCall, laid_out_like
from axloom.frontend.torch.sharding.effects import Effects, is_random, merge_repeated_draws
from axloom.frontend.torch.sharding.processes import checksum
from axloom.frontend.torch.sharding.reads import CodeSeen, Reads, TraceGuards
from axloom.frontend.torch.sharding.scalars import as_given
from axloom.frontend.torch.sharding.structures import ArgumentCopy, Structure
from axloom.frontend.torch.sharding.symbols import Conditions, Pattern, Symbols, function_of_numbers
from axloom.frontend.torch.sharding.transcripts import Transcript
from axloom.frontend.torch.translation.translate import HAS_FLOATS, WHOLE_GRAPH, translate
from axloom.interruptions import reraise_interruption
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph
from axloom.ir.index import Symbol, dense_strides
from axloom.nesting import leaves

_TANGENT, _NUMBER = "axloom_tangent", "axloom_number"
_DEPENDS_ON_DATA = DataDependentOutputException, DynamicOutputShapeException
_NEEDS_MEMORY = re.compile(
    r"is not supported for tensor subclasses|Cannot access (data pointer|storage)|no fake impl"
    r"|its data is not allocated|FunctionalTensor\.__format__"
)
"""PyTorch's errors when a traced tensor is given to NumPy or other native code, or is formatted."""


class GraphBreak(ShardingError):
    """The code cannot go on without a tensor's values."""

    def __init__(self, cause: str, error: Exception) -> None:
        self.where = f"{cause}.{line_of_error(error)}"
        advice = "Use torch.where or a mask, or move that line out of the model."
        super().__init__(f"the call cannot be sharded: {self.where}\n{advice}")


@dataclass
class Outline:
    """What the graph's outputs are: the call's results, then new values, then gradients."""

    structure: Structure = field(default=Structure(b"", ()), repr=False)
    numbers: list[Any] = field(default_factory=list, repr=False)
    """Those that `structure` lacks. A string is an expression of the call's numbers."""
    in_python: list[tuple[int, ...]] = field(default_factory=list)
    """See `Symbols.in_python`."""
    results: int = 0
    updated: list[int] = field(default_factory=list)
    """The positions of the call's tensors that it writes to."""
    differentiated: list[int] = field(default_factory=list)
    """The positions of the call's tensors that get a gradient."""
    differentiable: list[int] = field(default_factory=list)
    """The positions of the results that have a tangent."""
    paired: list[int] = field(default_factory=list)
    """The positions of the outputs that hold complex numbers as pairs of reals."""

    def returned(self, call: ModelCall, results: Sequence[torch.Tensor]) -> Any:
        """What the code returns. This also makes its changes to the caller's objects."""
        numbers = [
            function_of_numbers(n)(call.numbers) if type(n) is str else n for n in self.numbers
        ]
        return self.structure.filled(results, numbers, call.parts)

    def as_given(self, outputs: Sequence[Any], first: int = 0) -> list[Any]:
        """The graph's outputs from the `first` on, with the dtypes that the code gave them."""
        numbered = enumerate(outputs, first)
        return [torch.view_as_complex(t).detach() if k in self.paired else t for k, t in numbered]


@dataclass(frozen=True)
class TracedCall:
    module: GraphModule
    outline: Outline
    seeds: tuple[Any, ...]
    constants: tuple[torch.Tensor, ...]
    is_random: bool
    code: str
    """The graph as Python, without file names."""
    details: str
    """What `code` leaves out: the layouts of tensors, the bits of floats, and annotations."""
    numbers_read: tuple[tuple[torch.Tensor | int, Any], ...]
    """Tensors whose values steered the Python code, with those values. An int is the position of
    one of the call's own tensors."""
    guards: TraceGuards
    symbols: Symbols
    conditions: Conditions
    """On the call's numbers. A plan has further ones, from translation."""
    transcript: list[Hashable]

    def fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self.guards.hold(tensors) and all(
            repr((tensors[t] if isinstance(t, int) else t).tolist()) == repr(value)
            for t, value in self.numbers_read
        )

    def computes_as(self, other: TracedCall) -> bool:
        ours, theirs = (
            replace(each.outline, numbers=[n for n in each.outline.numbers if isinstance(n, str)])
            for each in (self, other)
        )
        return (self.code, self.details, ours) == (other.code, other.details, theirs)

    def translated(self) -> tuple[Graph, dict[Symbol, SizeSource]]:
        """The graph, and how each of its symbols follows from the call's numbers.

        The graph's inputs are the call's tensors, the tangents, the seeds and the constants.
        """
        with _explaining_errors():
            translation = translate(self.module, is_sharded=True)
        graph = translation.graph
        if graph.externals and WHOLE_GRAPH in graph.externals[0].origins:
            raise ShardingError(f"the call cannot be sharded: {graph.externals[0].reason}")
        if len(translation.constants) > len(self.constants):
            raise ShardingError(
                "the call cannot be sharded: as_strided reads the storage behind an argument, "
                "which no rank has.\nSlice the argument, or use unfold."
            )
        used = dict(zip(translation.input_positions, graph.inputs))
        given = self.module.graph.find_nodes(op="placeholder")
        count = len(given) + len(self.seeds) + len(self.constants)
        positions = [node.meta[_NUMBER] for node in given if _NUMBER in node.meta]
        inputs = (
            used.get(k) or _unused(given[k].meta["val"]) for k in range(len(positions), count)
        )
        sources = (_reading(positions, source) for source in translation.size_sources)
        return replace(graph, inputs=tuple(inputs)), dict(zip(graph.symbols, sources))


def trace(
    call: ModelCall, backward: bool, unsettled: CodeSeen, pattern: Pattern = ()
) -> TracedCall:
    """`unsettled` collects the code of traces that broke their own guards. Later traces guard what
    that code reads from their start, in case it changes a value and then restores it."""
    for tensor, names in zip(call.tensors, call.names):
        if tensor.device.type not in ("cpu", "cuda", "meta") or tensor.layout is not torch.strided:
            raise ShardingError(
                f"{names[0]} is no strided tensor on the CPU, CUDA or the meta device"
            )
    values = {position: call.numbers[k] for position, k in call.scalars.items()}
    scalars = {position: value for position, value in values.items() if type(value) is int}
    with _explaining_errors():
        # If the code needs a computed value, try again with the integer scalars as constants.
        with contextlib.suppress(*_DEPENDS_ON_DATA if scalars else ()):
            return _record(call, backward, {}, unsettled, pattern)
        return _record(call, backward, scalars, unsettled, pattern)


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except ShardingError as error:
        problem, *advice = str(error).split("\n")
        raise ShardingError("\n".join([problem + line_of_error(error), *advice])) from None
    except AxloomError:
        raise
    except _DEPENDS_ON_DATA as error:
        cause = f"a size or a branch depends on the contents of a tensor ({error.func})"
        raise GraphBreak(cause, error) from error
    except Exception as error:
        reraise_interruption(error)
        if isinstance(error, UnsupportedOperatorException) or _NEEDS_MEMORY.search(str(error)):
            raise GraphBreak(
                "a tensor's values are read outside PyTorch's operators", error
            ) from error
        raise ShardingError(f"the call cannot be traced: {error}{line_of_error(error)}") from error


def _record(
    call: ModelCall, backward: bool, fixed: dict[int, int], unsettled: CodeSeen, pattern: Pattern
) -> TracedCall:
    symbols = Symbols(call, pattern)
    reads, outline, effects = Reads(call, unsettled), Outline(), Effects(symbols)
    shapes = [t.shape for t in call.state] + [[symbols.values[k] for k in e] for e in call.extents]
    mode = FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=symbols.shape_env, static_shapes=True
    )
    with mode, torch.inference_mode(False):
        fakes = [torch.empty(s, dtype=t.dtype, device="cpu") for s, t in zip(shapes, call.tensors)]

    def flat(*given: Any) -> list[torch.Tensor]:
        tensors = list(map(laid_out_like, given, call.tensors))
        for position, value in fixed.items():
            tensors[position] = torch.tensor(value, dtype=given[position].dtype)
        for traced, real in zip(tensors, call.tensors):
            vars(traced).update(vars(real))
        for position, k in call.scalars.items():
            effects.answers[id(tensors[position])] = tensors[position]._version, k
        with (
            running_user_code(sys._getframe()),
            effects.watching(call.state, tensors, reads, sys._getframe()),
        ):
            return _run(call, tensors, symbols, backward, outline, reads, effects.transcript)

    decompositions = {torch.ops.aten.stack.default: _stack}
    module = trace_function(flat, [*fakes, *symbols.own], backward, decompositions)
    reads.require_faithful(call, bool(pattern))
    guards = reads.finish(call.tensors)
    if guards.effect:
        unsettled.update(reads.seen)
    effects.require_nothing_kept()
    merge_repeated_draws(module)
    _make_tangents_inputs(module)
    _lead_with_symbols(module, len(fakes), pattern)
    number_seeds(module)
    nodes, get_attrs = module.graph.nodes, module.graph.find_nodes(op="get_attr")
    attributes = (operator.attrgetter(str(node.target))(module) for node in get_attrs)
    constants = tuple(each for each in attributes if isinstance(each, torch.Tensor))
    if backward and any(constant.requires_grad for constant in constants):
        raise ShardingError(
            "the model uses a tensor that needs a gradient but is none of its parameters or "
            "arguments.\nRegister it as a parameter."
        )
    bodies = (f"{each.code}{checksum([*each.buffers()])}" for each in graphs_in(module)[1:])
    values = leaves([constants, [(node.meta.get("val"), node.args, node.kwargs) for node in nodes]])
    # Other offsets follow from these, but a fake tensor's depends on whether PyTorch has cached it.
    given = [*constants, *(node.meta.get("val") for node in nodes if node.op == "placeholder")]
    offsets = [t.storage_offset() for t in given if getattr(t, "layout", 0) is torch.strided]
    marks = [(is_barrier(node), mesh_dims_of(node)) for node in nodes]
    return TracedCall(
        module,
        outline,
        tuple(node.args for node in seed_nodes(module) if node.users),
        constants,
        any(is_random(node.target) for node in nodes),
        "\n".join([module.code, *bodies]),
        repr([*map(_details, values), offsets, marks]),
        (*fixed.items(), *effects.numbers_read),
        guards,
        symbols,
        Conditions(symbols.assumed().tests + symbols.guarded().tests),
        effects.transcript.entries,
    )


def _details(value: object) -> object:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return value
    if not isinstance(value, torch.Tensor):
        # The code prints every NaN alike, whatever its sign.
        return struct.pack("d", value) if isinstance(value, float) else None
    strides = value.stride() if value.layout is torch.strided else ()
    return *value.shape, strides, value.dtype, value.device.type, value.is_conj(), value.is_neg()


def _stack(parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """PyTorch's decomposition concatenates along an existing axis, which would gather that axis."""
    return torch.cat([part.unsqueeze(dim) for part in parts], dim).contiguous()


def _run(
    call: ModelCall,
    tensors: Sequence[Any],
    symbols: Symbols,
    backward: bool,
    outline: Outline,
    reads: Reads,
    transcript: Transcript,
) -> list[torch.Tensor]:
    """Run both passes on functional tensors, fill in `outline`, and give the graph's outputs."""
    wanted = [k for k, real in enumerate(call.tensors) if backward and real.requires_grad]
    for position in wanted:
        tensors[position].requires_grad_()
    before = [tensor.from_functional() for tensor in tensors]  # A write replaces these.
    layouts = [(t.shape, t.stride(), t.requires_grad) for t in tensors]
    own = symbols.values[call.extent_count :][: len(call.parts.numbers)]
    numbers = [as_given(number, symbols) for number in own]
    given = ArgumentCopy(call.parts, tensors[len(call.state) :], numbers)
    with call.with_state(tensors[: len(call.state)]):
        with reads.watching(is_backward=False):
            value = call.function(*given.value[0], **given.value[1])
        returned = given.returned(value)
        transcript.note([returned.tensors, returned.numbers])
        outline.structure = returned.structure
        outline.numbers = [
            n if isinstance(n, int | float) else symbols.text(n) for n in returned.numbers
        ]
        for number in returned.numbers:
            symbols.note_in_python(number)
        outline.results, outputs = len(returned.tensors), list(map(_fresh, returned.tensors))
        outline.updated = [k for k, t in enumerate(tensors) if t.from_functional() is not before[k]]
        new_values = [_fresh(tensors[position].detach()) for position in outline.updated]
        outline.differentiable = [k for k, t in enumerate(outputs) if t.requires_grad and wanted]
        roots, inputs = [outputs[k] for k in outline.differentiable], [tensors[k] for k in wanted]
        with fx_traceback.annotate({_TANGENT: True}):
            tangents = [torch.empty(root.shape, dtype=root.dtype, device="cpu") for root in roots]
        # Checkpointed code runs again here, so the module must still hold the traced state.
        with torch.autocast("cpu", enabled=False), reads.watching(is_backward=True):
            found = torch.autograd.grad(roots, inputs, tangents, allow_unused=True) if roots else ()
    gradients = {k: gradient for k, gradient in zip(wanted, found) if gradient is not None}
    for k, (tensor, (*layout, had_gradient)) in enumerate(zip(tensors, layouts)):
        if [tensor.shape, tensor.stride()] != layout:
            problem = "the call changes the shape or strides of {} in place.\nMake a view of it."
        elif any(vars(tensor).get(name) is not v for name, v in vars(call.tensors[k]).items()):
            problem = "the call assigns to an attribute of {}.\nDo that outside the model."
        elif tensor.requires_grad > had_gradient and k >= len(call.state) and backward:
            problem = "the call writes what needs a gradient into {}.\n"
            problem += "Return it, detach it or use no_grad."
        elif tensor.from_functional() is not before[k] and k not in outline.updated:
            # A checkpoint may repeat a write of the forward pass. Only the first one counts.
            problem = "the call writes to {} in its backward pass.\nDo that after `backward`."
        elif k in gradients and gradients[k].layout is not torch.strided:
            problem = "the gradient of {} is sparse.\nPass sparse=False."
        else:
            continue
        raise ShardingError(problem.format(call.names[k][0]))
    outline.differentiated, outline.in_python = list(gradients), sorted(symbols.in_python)
    outputs += [*new_values, *map(_fresh, gradients.values())]
    outline.paired = [k for k, tensor in enumerate(outputs) if is_paired(tensor)]
    return [_fresh(as_pairs(tensor)) if is_paired(tensor) else tensor for tensor in outputs]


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


def _lead_with_symbols(module: GraphModule, tensors: int, pattern: Pattern) -> None:
    """Make the symbols the first arguments, so that translation reads each from its own.

    Those that nothing uses are dropped, since the ranks need not agree on them.
    """
    graph, module.meta[HAS_FLOATS] = module.graph, True
    given = graph.find_nodes(op="placeholder")
    own = given[tensors : tensors + len(pattern)]
    sized = [node for node in given if node not in own and free_symbols(node.meta["val"])]
    in_shapes = {symbol for node in sized for symbol in free_symbols(node.meta["val"])}
    for node, (position, *_) in reversed(list(zip(own, pattern))):
        if node.users or node.meta["val"].node.expr in in_shapes:
            node.meta[_NUMBER], node.name = position, f"number{position}"
            node.target = node.name
            if node is not (first := next(iter(graph.nodes))):
                first.prepend(node)
        else:
            graph.erase_node(node)
    with graph.inserting_before(graph.output_node()):
        for node in sized:  # Translation gives sizes only to the inputs that have a reader.
            if not node.users:
                size = graph.call_function(torch.ops.aten.sym_size.int, (node, 0))
                size.meta["val"] = node.meta["val"].shape[0]
    module.recompile()


def _reading(positions: Sequence[int], source: SizeSource) -> SizeSource:
    """`source`, for the call's numbers in place of the graph's arguments."""
    if isinstance(source, ArgumentSize):
        return replace(source, position=positions[source.position])
    operands = ((name, replace(s, position=positions[s.position])) for name, s in source.operands)
    return replace(source, operands=tuple(operands))


def _has_effect(node: Node) -> bool:
    """An operator that returns nothing is there to check or to print."""
    gives_nothing = isinstance(node.target, OpOverload) and not node.target._schema.returns
    return gives_nothing or node.target is torch.ops.higher_order.with_effects or node.is_impure()


def _unused(example: torch.Tensor) -> Tensor:
    example = as_pairs(example)
    if example.dtype not in IR_DTYPES:
        return Tensor("unused", *OPAQUE)
    shape = tuple(example.shape)
    return Tensor("unused", shape, IR_DTYPES[example.dtype], dense_strides(shape))
