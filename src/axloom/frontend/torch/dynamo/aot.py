"""From Dynamo's graph to a function that PyTorch can call, by way of AOTAutograd."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._functorch._aot_autograd.schemas import InputAliasInfo, OutputType, ViewAndMutationMeta
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor.output_code import OutputCode
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.aten.decompositions import is_row_major
from axloom.frontend.torch.aten.nodes import (
    calls_of,
    example_of,
    is_view,
    nodes_in,
    operation_name,
    storage_of,
    weight_positions,
)
from axloom.frontend.torch.aten.randomness import number_seeds
from axloom.frontend.torch.capture import trace_dynamo_graph
from axloom.frontend.torch.dynamo.eager import CallChecks, as_written, checked, checked_backward
from axloom.frontend.torch.dynamo.shortcuts import FRESH_OUTPUTS
from axloom.frontend.torch.dynamo.subclasses import unpacked_positions
from axloom.frontend.torch.training import partition
from axloom.frontend.torch.translation.calling import BoxedCall, GraphCall, Translation
from axloom.frontend.torch.translation.translate import WHOLE_GRAPH, translate
from axloom.ir.graph import Graph

aten = torch.ops.aten

TranslatedPass: TypeAlias = tuple[Translation, Callable[[], GraphCall | None]]
"""A forward or backward graph, and a function that compiles it or gives None if that fails."""

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor, torch.SymInt, int)
_OF_AN_INPUT = (OutputType.alias_of_input, OutputType.is_input)
_WITHOUT_EFFECTS = ("aten", "prims", "higher_order", "axloom")
_REPEATING = {"expand", "expand_as", "broadcast_to", "unfold"}
_AUGMENTED = "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift"
_ASSIGNING = {"setitem", *_AUGMENTED.split()}


class AotResult(NamedTuple):
    call: Callable[..., Any]
    checks: CallChecks | None = None
    entry: Any = None
    """AOTAutograd's cache entry, which describes its wrappers. With `checks` and the compiled
    passes, it is enough to build `call` again. None if it was not asked for, or is not enough."""


def aot_backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    make_executable: Callable[[Graph], GraphCall],
    freeze: bool = False,
    translate: Callable[[GraphModule], Translation] = translate,
) -> Callable[..., Any]:
    """A back end that runs graphs by `make_executable`, with no cache and no recovery from bugs."""

    def prepare(module: GraphModule, is_backward: bool, weights: Container[int]) -> TranslatedPass:
        translation = translate(module)
        frozen = translation.inputs_at(weights if freeze else ())
        return translation, lambda: make_executable(replace(translation.graph, weights=frozen))

    return through_aot(gm, example_inputs, prepare, partition).call


def through_aot(
    gm: GraphModule,
    examples: Sequence[Any],
    prepare: Callable[[GraphModule, bool, Container[int]], TranslatedPass | None],
    divide: Callable[..., tuple[GraphModule, GraphModule]],
    wants_entry: bool = False,
) -> AotResult:
    """Trace Dynamo's graph down to ATen, and compile its passes. A pass that fails runs in eager.

    `prepare` takes an ATen graph, whether it is the backward one, and which arguments are weights.
    `divide` splits a training graph into its two passes.
    """
    if any(isinstance(example, list | tuple | dict) for example in examples):

        def compile_flat(wrapper: Any, flat: Sequence[Any]) -> BoxedCall:
            call = through_aot(wrapper, flat, prepare, divide).call
            return lambda args: call(*args)

        return AotResult(flatten_graph_inputs(gm, examples, compile_flat))
    eager = as_written(gm)
    if _writes_through_repeating_view(gm) or any(map(_has_own_gradient_dtype, examples)):
        return AotResult(eager)
    held, count = [*gm.parameters(), *gm.buffers()], len(examples)
    has_plain_types = isinstance(gm, GraphModule) and _has_plain_types(gm, [*held, *examples])
    plain, wants_entry = has_plain_types and not held, has_plain_types and wants_entry
    forward, facts = gm, cast(ViewAndMutationMeta | None, None)
    graph: Graph | None = None  # It stays None if the forward pass is not compiled.
    unwrapped: BoxedCall | None = None

    def compile_forward(module: GraphModule, inputs: Any, weights: Container[int] = ()) -> Any:
        nonlocal forward, facts, graph
        context = TracingContext.try_get()
        forward, facts = module, context.fw_metadata if context else None
        if facts:
            facts.bw_donated_idxs = []  # No saved tensor is overwritten, so `retain_graph` works.
            if plain:
                _write_in_place(module, facts)
        if (prepared := prepare(module, False, weights)) and (executable := prepared[1]()):
            graph = prepared[0].graph
            return _boxed(prepared[0].bind(executable))
        return _boxed(lambda args: module(*args))

    def compile_inference(module: GraphModule, inputs: Sequence[Any]) -> Any:
        nonlocal unwrapped
        number_seeds(module)
        keeps_positions = plain and len(inputs) == count
        weights = weight_positions(gm, examples) if isinstance(gm, GraphModule) and not held else ()
        run = compile_forward(
            module, inputs, weights if keeps_positions else unpacked_positions(module, weights)
        )
        if keeps_positions and facts and graph and _needs_no_wrappers(graph, facts):
            unwrapped = run
        return run

    def compile_backward(module: GraphModule, inputs: Sequence[Any]) -> Any:
        if prepared := prepare(module, True, ()):
            return _boxed(checked_backward(*prepared, lambda args: module(*args)))
        return _boxed(torch.compiler.disable(lambda args: module(*args)))

    # Under DistributedDataParallel, the examples are fake though the arguments are real.
    may_be_fake = FakeTensor in map(type, examples)
    with _making_entry() if wants_entry else contextlib.nullcontext():
        wrapped: Any = trace_dynamo_graph(
            gm,
            examples,
            fw_compiler=compile_forward,
            bw_compiler=torch.compiler.disable(compile_backward),
            inference_compiler=compile_inference,
            partition_fn=divide,
        )
    inputs = facts.input_info if facts else []
    written = tuple(n for n, info in enumerate(inputs) if info.mutates_data)
    is_native = graph and not any(WHOLE_GRAPH in node.origins for node in graph.nodes[:1])
    if written and len(inputs) < count:  # Views were merged into their base, at unguarded offsets.
        return AotResult(eager)
    # If it is not native, the ATen graph writes all of an argument where Dynamo's writes a part.
    if written and (not is_native or _addresses_written_storage(gm, inputs)):
        return AotResult(eager)
    repeats = bool(written) and _can_be_repeated(forward)
    checks = CallChecks(
        tuple(range(count)) if facts is None or (written and len(inputs) > count) else written,
        tuple(facts.mutated_graph_handled_indices_seen_by_autograd)
        if facts and unwrapped
        else None,
        repeats,
        repeats and _draws_numbers(forward),
    )
    is_boxed = not isinstance(gm, GraphModule)  # Flattened arguments are passed as one list.
    run = (lambda args: wrapped(list(args))) if is_boxed else (lambda args: wrapped(*args))
    call = checked(unwrapped or run, eager, checks, may_be_fake)
    # An entry omits the wrapper that passes the tokens which order effects.
    is_complete = wants_entry and graph and facts and not facts.tokens
    serialize = getattr(wrapped, "serialize", None) if is_complete else None
    return AotResult(call, checks, serialize and serialize())


@contextlib.contextmanager
def _making_entry() -> Iterator[None]:
    """Have AOTAutograd make a cache entry, without reading or writing Inductor's cache.

    With Inductor's cache off, AOTAutograd takes a random key, and so does not spend seconds hashing
    PyTorch's source. `_NeverSaved` then stops it from writing the entry.
    """
    settings = {
        "enable_autograd_cache": True,
        "force_autograd_cache": True,
        "bundled_autograd_cache": True,
        "bypass_autograd_cache_key": True,
        "force_non_lazy_backward_lowering": True,
        "enable_remote_autograd_cache": False,
        "strict_autograd_cache": False,
        "autograd_cache_normalize_inputs": False,
    }
    config = torch._functorch.config
    is_supported = all(hasattr(config, name) for name in settings)
    with (
        config.patch(settings if is_supported else {}),
        torch._inductor.config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
    ):
        yield


class _NeverSaved(OutputCode):
    """Stands for a compiled pass in AOTAutograd's cache entry."""

    def prepare_for_serialization(self) -> None:
        raise BypassAOTAutogradCache("axloom keeps this entry in its own cache")


def _boxed(run: Any) -> Any:
    """Mark `run` as taking a list of arguments. AOTAutograd unwraps it to fill its cache entry."""
    run._boxed_call, run.__wrapped__ = True, _NeverSaved()
    return run


def _has_plain_types(gm: GraphModule, examples: Sequence[Any]) -> bool:
    """Whether AOTAutograd has no tensor subclass to unpack or rebuild."""
    outputs = [node.meta.get("example_value") for node in gm.graph.output_node().all_input_nodes]
    return all(type(example) in _PLAIN_TYPES for example in (*examples, *outputs))


def _needs_no_wrappers(graph: Graph, facts: ViewAndMutationMeta) -> bool:
    """Whether AOTAutograd's wrappers, which cost microseconds a call, would only count writes."""
    return (
        # The wrappers switch off autograd and autocast, which only external calls would notice.
        not graph.externals
        and not facts.mutated_inp_runtime_indices
        and not any(info.mutates_metadata for info in facts.input_info)
        and all(o.output_type in FRESH_OUTPUTS and not o.dynamic_dims for o in facts.output_info)
        and not facts.tokens
        and facts.grad_enabled_mutation is None
    )


def _can_be_repeated(module: GraphModule) -> bool:
    """A custom operator may have effects of its own, and a GPU's writes are not undone."""
    for node in nodes_in(module):
        for op in (node.target, *node.args):
            if isinstance(op, OpOverload | HigherOrderOperator) and (
                op.namespace not in _WITHOUT_EFFECTS or "print" in str(op)
            ):
                return False
        if isinstance(example := node.meta.get("val"), torch.Tensor) and not example.is_cpu:
            return False
    return True


def _draws_numbers(module: GraphModule) -> bool:
    random = torch.Tag.nondeterministic_seeded
    return any(random in getattr(node.target, "tags", ()) for node in nodes_in(module))


def _write_in_place(module: GraphModule, facts: ViewAndMutationMeta) -> None:
    """Make a forward graph on plain tensors write to its arguments itself.

        return new_x, y     =>     x.copy_(new_x); return x.detach(), y

    For an argument that needs a gradient, AOTAutograd has the graph return the whole new value, and
    then copies it over the old. That copy now finds the same memory on both sides, and does
    nothing. A result that is a view of the new value becomes the same view of the argument, since
    AOTAutograd reads only its layout.
    """
    if not any(info.mutates_data for info in facts.input_info):
        return
    graph = module.graph
    # Tokens, which order effects, come first among both the arguments and the results.
    tokens, output = len(facts.tokens), graph.output_node()
    arguments = graph.find_nodes(op="placeholder")[tokens:]
    returned = tuple(cast(Any, output.args[0]))
    results = list(returned[tokens:])
    for number, position in enumerate(facts.mutated_inp_runtime_indices):
        info, argument = facts.input_info[position], arguments[position]
        if info.mutates_data and not (info.mutates_metadata or info.mutates_storage_metadata):
            with graph.inserting_before(output):
                graph.call_function(aten.copy_.default, (argument, results[number]))
            results[number] = _view(aten.detach.default, (argument,), argument)
    new_values = {write.args[0]: write.args[1] for write in calls_of(graph, aten.copy_.default)}
    for number, about in enumerate(facts.output_info, len(facts.mutated_inp_runtime_indices)):
        if about.output_type in _OF_AN_INPUT and about.base_idx is not None:
            argument = arguments[about.base_idx]
            if isinstance(new := new_values.get(argument), Node):
                results[number] = _same_view(results[number], new, argument) or results[number]
    output.args = ((*returned[:tokens], *results),)
    module.recompile()


def _same_view(view: Node, new: Node, argument: Node) -> Node | None:
    """The view of `argument` that `view` is of its `new` value, if it is one."""
    if view is new:
        return argument
    base = _same_view(cast(Node, view.args[0]), new, argument) if is_view(view) else None
    return base and _view(view.target, (base, *view.args[1:]), view)


def _view(target: Any, args: tuple[Any, ...], like: Node) -> Node:
    """Add a node that takes a view, ahead of the graph's writes."""
    graph = like.graph
    first_write = calls_of(graph, aten.copy_.default)[0]
    with graph.inserting_before(first_write):
        node = graph.call_function(target, args, like.kwargs)
    examples = map_arg((args, like.kwargs), lambda operand: operand.meta["val"])
    with (
        detect_fake_mode(examples) or contextlib.nullcontext(),
        enable_python_dispatcher(),
        torch.no_grad(),
    ):
        node.meta = {**like.meta, "val": target(*examples[0], **examples[1])}
    return node


def _has_own_gradient_dtype(example: Any) -> bool:
    """AOTAutograd rounds a gradient to its tensor's dtype, whatever `grad_dtype` asks for."""
    is_trained = isinstance(example, Tensor) and example.requires_grad and example.is_leaf
    wanted = getattr(example, "grad_dtype", example.dtype) if is_trained else None
    return is_trained and torch.is_grad_enabled() and wanted != example.dtype


def _writes_through_repeating_view(module: GraphModule) -> bool:
    """Whether it writes through `expand` or `unfold`, whose views may repeat or skip elements.

    AOTAutograd carries such a write back to the base by the view's gradient formula. That rounds,
    turns an infinity into NaN, and zeroes what no window covers.
    """
    views: dict[Node, object] = {}  # Each such view, and the storage that it lies in.
    for node in nodes_in(module):
        bases = views.keys() & node.all_input_nodes
        if bases and not bases.isdisjoint(_written_by(node)):
            return True
        if operation_name(node) in _REPEATING:
            views[node] = storage_of(node)
        for base in bases:
            # A tuple, as from `split`, has no storage to tell by.
            if (own := storage_of(node)) is None or own in {views[base]}:
                views[node] = views[base]
    return False


def _written_by(node: Node) -> list[Node]:
    name = operation_name(node).removeprefix("__").removesuffix("__")
    is_in_place = (
        name in _ASSIGNING
        or node.kwargs.get("inplace")
        or (name.endswith("_") and name not in ("and_", "or_", "not_", "is_", "requires_grad_"))
    )
    written = node.args[:1] if is_in_place else node.kwargs.get("out")
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]


def _addresses_written_storage(module: GraphModule, inputs: Sequence[InputAliasInfo]) -> bool:
    """Whether it takes `as_strided` of an argument's storage, and also writes to that storage.

    AOTAutograd replaces an updated argument by a new tensor, which has neither its place in the
    storage nor its neighbours, and would address that instead.
    """
    if not isinstance(module, GraphModule):  # Its arguments were flattened, and cannot be matched.
        return any(operation_name(node).startswith("as_strided") for node in nodes_in(module))
    arguments = module.graph.find_nodes(op="placeholder")
    is_aligned = len(arguments) == len(inputs)
    for node in nodes_in(module):
        if not operation_name(node).startswith("as_strided"):
            continue
        storage = storage_of(node.all_input_nodes[0])
        for position, argument in enumerate(arguments):
            if storage is not None and storage_of(argument) == storage:
                may_be_written = not is_aligned or inputs[position].mutates_data
                # What lies beyond one argument may be another.
                if may_be_written or not _stays_within(node, example_of(argument)):
                    return True
    return False


def _stays_within(node: Node, argument: Tensor | None) -> bool:
    window = example_of(node)
    has_offset = len(node.args) > 3 or "storage_offset" in node.kwargs
    if window is None or argument is None or has_offset or not is_row_major(argument):
        return False
    first = window.storage_offset() - argument.storage_offset()
    last = first + sum((extent - 1) * step for extent, step in zip(window.shape, window.stride()))
    return statically_known_true(last < argument.numel())
