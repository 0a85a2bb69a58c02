"""From Dynamo's graph to a function that PyTorch can call, by way of AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx import GraphModule

from axloom.frontend.torch.dynamo.assumptions import checked, checked_backward
from axloom.frontend.torch.dynamo.failures import (
    as_written,
    can_be_repeated,
    draws_numbers,
    repeating_failures,
)
from axloom.frontend.torch.dynamo.repeating_views import writes_through_repeating_view
from axloom.frontend.torch.dynamo.storage_windows import addresses_written_storage
from axloom.frontend.torch.dynamo.weights import weight_positions
from axloom.frontend.torch.operators.seeds import number_seeds
from axloom.frontend.torch.rewrites.corrections import correct_for_tracing
from axloom.frontend.torch.rewrites.distributions import DISTRIBUTIONS
from axloom.frontend.torch.rewrites.eager_strides import EAGER_STRIDES
from axloom.frontend.torch.rewrites.foreach import FOREACH
from axloom.frontend.torch.training.partition import partition
from axloom.frontend.torch.translation.calling import BoxedCall, Executable, Translation
from axloom.frontend.torch.translation.translate import WHOLE_GRAPH, translate
from axloom.frontend.torch.written_arguments import write_in_place
from axloom.ir.graph import External, Graph
from axloom.runtime.runner import picker

MakeExecutable: TypeAlias = Callable[[Graph], Executable]
Compiled: TypeAlias = tuple[Translation, Executable]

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
    make_executable: MakeExecutable,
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
    correct_for_tracing(gm)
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

    wrapped = aot_module_simplified(
        gm,
        example_inputs,
        fw_compiler=compile_forward,
        bw_compiler=torch.compiler.disable(compile_backward),
        inference_compiler=compile_inference,
        partition_fn=divide,
        decompositions=DISTRIBUTIONS | FOREACH | EAGER_STRIDES,
        keep_inference_input_mutations=True,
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
        not any(isinstance(node, External) for node in graph.nodes)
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
