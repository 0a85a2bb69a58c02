"""From Dynamo's graph to a function that PyTorch can call, by way of AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx import GraphModule

from axloom.frontend.torch.dynamo.assumptions import checked, checked_backward
from axloom.frontend.torch.dynamo.storage_windows import addresses_written_storage
from axloom.frontend.torch.dynamo.weights import weight_positions
from axloom.frontend.torch.operators.seeds import number_seeds
from axloom.frontend.torch.rewrites.corrections import correct_for_tracing
from axloom.frontend.torch.rewrites.distributions import DISTRIBUTIONS
from axloom.frontend.torch.rewrites.eager_strides import EAGER_STRIDES
from axloom.frontend.torch.rewrites.foreach import FOREACH
from axloom.frontend.torch.training.partition import partition
from axloom.frontend.torch.translation.calling import BoxedCall, Executable, Translation
from axloom.frontend.torch.translation.translate import translate
from axloom.ir.graph import External, Graph

MakeExecutable: TypeAlias = Callable[[Graph], Executable]
Compiled: TypeAlias = tuple[Translation, Executable]

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor, torch.SymInt, int)
_FRESH_OUTPUTS = (OutputType.non_alias, OutputType.unsafe_view_alias)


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
    correct_for_tracing(gm)
    plain = _has_plain_interface(gm, example_inputs)
    argument_count, weights = len(example_inputs), weight_positions(gm, example_inputs)
    self_sufficient: list[BoxedCall] = []
    traced: list[ViewAndMutationMeta | None] = []

    def compile_forward(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        traced.append(_traced_facts())
        if facts := _traced_facts():
            facts.bw_donated_idxs = []  # None is overwritten, so `retain_graph` always works.
        if (compiled := compile_aten(gm, False, ())) is None:
            return _boxed(_in_eager(gm))
        translation, executable = compiled
        return _boxed(translation.bind(executable))

    def compile_inference(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        number_seeds(gm)
        traced.append(_traced_facts())
        keeps_positions = plain and len(example_inputs) == argument_count
        if (compiled := compile_aten(gm, False, weights if keeps_positions else ())) is None:
            return _boxed(_in_eager(gm))
        translation, executable = compiled
        run = translation.bind(executable)
        if keeps_positions and _needs_no_wrappers(translation):
            self_sufficient.append(run)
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
    if traced and addresses_written_storage(gm, traced[0]):
        return gm.forward
    run = self_sufficient[0] if self_sufficient else lambda args: wrapped(*args)
    return checked(run, gm.forward, example_inputs, traced[0] if traced else None)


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


def _needs_no_wrappers(translation: Translation) -> bool:
    """Whether AOTAutograd's wrappers, several microseconds a call, would have nothing to do."""
    facts = _traced_facts()
    return (
        facts is not None
        # The wrappers switch off autograd and autocast, which only external calls would notice.
        and not any(isinstance(node, External) for node in translation.graph.nodes)
        and not any(info.mutates_data or info.mutates_metadata for info in facts.input_info)
        and all(o.output_type in _FRESH_OUTPUTS and not o.dynamic_dims for o in facts.output_info)
        and not facts.tokens
        and facts.grad_enabled_mutation is None
    )
