"""From Dynamo's graph to a function that PyTorch can call, by way of AOTAutograd."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import UnspecializedParamBufferSource
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from axloom.frontend.torch.aten.nodes import is_view
from axloom.frontend.torch.aten.randomness import number_seeds
from axloom.frontend.torch.capture import trace_dynamo_graph
from axloom.frontend.torch.dynamo.eager import (
    addresses_written_storage,
    as_written,
    can_be_repeated,
    checked,
    checked_backward,
    draws_numbers,
    repeating_failures,
    writes_through_repeating_view,
)
from axloom.frontend.torch.training import partition
from axloom.frontend.torch.translation.calling import BoxedCall, GraphCall, Translation
from axloom.frontend.torch.translation.translate import WHOLE_GRAPH, translate
from axloom.ir.graph import Graph
from axloom.runtime.runner import picker

MakeGraphCall: TypeAlias = Callable[[Graph], GraphCall]
Compiled: TypeAlias = tuple[Translation, GraphCall]

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor, torch.SymInt, int)
_FRESH_OUTPUTS = (OutputType.non_alias, OutputType.unsafe_view_alias)


class _Forward(NamedTuple):
    aten: GraphModule
    facts: ViewAndMutationMeta | None
    graph: Graph | None
    """None if it was not compiled."""


def aot_backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    make_executable: MakeGraphCall,
    freeze: bool = False,
    translate: Callable[[GraphModule], Translation] = translate,
) -> Callable[..., Any]:
    """A back end that runs graphs as it is told to, and recovers from no failure."""

    def compile_aten(aten: GraphModule, is_backward: bool, weights: Container[int]) -> Compiled:
        translation = translate(aten)
        frozen = translation.inputs_at(weights if freeze else ())
        return translation, make_executable(replace(translation.graph, weights=frozen))

    return through_aot(gm, example_inputs, compile_aten, partition)


def through_aot(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    compile_aten: Callable[[GraphModule, bool, Container[int]], Compiled | None],
    divide: Callable[..., tuple[GraphModule, GraphModule]],
) -> Callable[..., Any]:
    """Trace Dynamo's graph down to ATen, forward and backward. One not compiled runs in eager."""
    if any(isinstance(example, list | tuple | dict) for example in example_inputs):
        flattened: Callable[..., Any] = flatten_graph_inputs(
            gm, example_inputs, lambda *flat: through_aot(flat[0], flat[1], compile_aten, divide)
        )
        return flattened
    eager = as_written(gm)
    if writes_through_repeating_view(gm):
        return eager
    plain = _has_plain_interface(gm, example_inputs)
    argument_count, weights = len(example_inputs), weight_positions(gm, example_inputs)
    self_sufficient: list[BoxedCall] = []
    forwards: list[_Forward] = []

    def forward(gm: GraphModule, frozen: Container[int]) -> BoxedCall:
        if (facts := _traced_facts()) and plain:
            write_in_place(gm, facts)
        compiled = compile_aten(gm, False, frozen)
        forwards.append(_Forward(gm, facts, compiled[0].graph if compiled else None))
        return compiled[0].bind(compiled[1]) if compiled else _in_eager(gm)

    def compile_forward(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        if facts := _traced_facts():
            facts.bw_donated_idxs = []  # None is overwritten, so `retain_graph` always works.
        return _boxed(forward(gm, ()))

    def compile_inference(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        number_seeds(gm)
        keeps_positions = plain and len(example_inputs) == argument_count
        run = forward(gm, weights if keeps_positions else ())
        _, facts, graph = forwards[-1]
        if keeps_positions and facts and graph and _needs_no_wrappers(graph, facts):
            self_sufficient.append(_counting_writes(run, facts))
        return _boxed(run)

    def compile_backward(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        if (compiled := compile_aten(gm, True, ())) is None:
            return _boxed(torch.compiler.disable(_in_eager(gm)))
        translation, executable = compiled
        # No guard covers these inputs, and a saved-tensor hook may hand back any strides.
        run = translation.bind(translation.conforming(executable), consuming=True)
        return _boxed(torch.compiler.disable(checked_backward(run, _in_eager(gm))))

    wrapped = trace_dynamo_graph(
        gm,
        example_inputs,
        fw_compiler=compile_forward,
        bw_compiler=torch.compiler.disable(compile_backward),
        inference_compiler=compile_inference,
        partition_fn=divide,
    )
    aten, facts, graph = forwards[0] if forwards else _Forward(gm, None, None)
    writes = facts is not None and any(info.mutates_data for info in facts.input_info)
    is_native = graph and not any(WHOLE_GRAPH in node.origins for node in graph.nodes[:1])
    # Run in eager, the ATen graph would rewrite all of an argument where Dynamo's writes a part.
    if (writes and not is_native) or addresses_written_storage(gm, facts):
        return eager
    run = self_sufficient[0] if self_sufficient else lambda args: wrapped(*args)
    if writes and can_be_repeated(aten):
        run = repeating_failures(run, eager, draws_numbers(aten))
    return checked(run, eager, example_inputs, facts)


def _traced_facts() -> ViewAndMutationMeta | None:
    """What AOTAutograd found out about the inputs and outputs of the graph being compiled."""
    context = TracingContext.try_get()
    return context.fw_metadata if context else None


def _in_eager(aten: GraphModule) -> BoxedCall:
    return lambda args: aten(*args)


def _boxed(run: Any) -> Any:
    run._boxed_call = True
    return run


def _has_plain_interface(gm: GraphModule, example_inputs: Sequence[Any]) -> bool:
    """Whether AOTAutograd has no parameters to add, and no tensor subclass to unpack or rebuild."""
    if not isinstance(gm, GraphModule) or [*gm.parameters(), *gm.buffers()]:
        return False
    outputs = [node.meta.get("example_value") for node in gm.graph.output_node().all_input_nodes]
    return all(type(example) in _PLAIN_TYPES for example in (*example_inputs, *outputs))


def _needs_no_wrappers(graph: Graph, facts: ViewAndMutationMeta) -> bool:
    """Whether AOTAutograd's wrappers, several microseconds a call, would only count writes."""
    return (
        # The wrappers switch off autograd and autocast, which only external calls would notice.
        not graph.externals
        and not facts.mutated_inp_runtime_indices
        and not any(info.mutates_metadata for info in facts.input_info)
        and all(o.output_type in _FRESH_OUTPUTS and not o.dynamic_dims for o in facts.output_info)
        and not facts.tokens
        and facts.grad_enabled_mutation is None
    )


def _counting_writes(run: BoxedCall, facts: ViewAndMutationMeta) -> BoxedCall:
    """Autograd notices a write to a saved tensor by its version."""
    if not (written := tuple(facts.mutated_graph_handled_indices_seen_by_autograd)):
        return run
    pick = picker(written)

    def counting(args: Sequence[Any]) -> Sequence[Any]:
        torch._C._increment_version(pick(args))
        return run(args)

    return counting


aten = torch.ops.aten

_OF_AN_INPUT = (OutputType.alias_of_input, OutputType.is_input)


def write_in_place(module: GraphModule, facts: ViewAndMutationMeta) -> None:
    """`module` is a forward graph on plain tensors.

    It returns the new value of an argument that needs a gradient, for AOTAutograd to copy over the
    old. Now it makes that write itself and returns the same memory, which `copy_` leaves alone.
    It returns views of new values too, of which AOTAutograd only needs the layout.
    """
    if not any(info.mutates_data for info in facts.input_info):
        return
    graph = module.graph
    # Tokens, which order effects, come first among both.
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
    new_values = {
        write.args[0]: write.args[1]
        for write in graph.find_nodes(op="call_function", target=aten.copy_.default)
    }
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
    """A new node, which goes ahead of the writes."""
    graph = like.graph
    first_write = graph.find_nodes(op="call_function", target=aten.copy_.default)[0]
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


def weight_positions(gm: GraphModule, example_inputs: Sequence[Any]) -> frozenset[int]:
    """Those of parameters and buffers. A cache that is merely marked as static is neither."""
    if not isinstance(gm, GraphModule):
        return frozenset()
    arguments = zip(gm.graph.find_nodes(op="placeholder"), example_inputs)
    return frozenset(
        position
        for position, (node, example) in enumerate(arguments)
        if type(example) is torch.nn.Parameter or _is_buffer(node, example)
    )


def _is_buffer(node: torch.fx.Node, example: Any) -> bool:
    """A buffer may be a model's state, so it counts only if a write to it would be noticed."""
    holder = getattr(getattr(node, "_dynamo_source", None), "base", None)
    is_registered = isinstance(holder, UnspecializedParamBufferSource)
    is_plain = is_registered and type(example) is torch.Tensor
    # Batch norm writes its statistics uncounted, and only the CPU's memory is compared.
    return is_plain and example.is_cpu and not example.is_inference()
