"""Skipping the parts of PyTorch's wrappers that do nothing for a call, but take microseconds."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.symbolic_convert import tls
from torch._functorch._aot_autograd.schemas import OutputType
from torch.autograd import forward_ad

from axloom.frontend.torch.translation.calling import BoxedCall

FRESH_OUTPUTS = (OutputType.non_alias, OutputType.unsafe_view_alias)

_TRACERS = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
is_batched = torch._C._functorch.is_legacy_batchedtensor
_MODES = (
    torch.is_grad_enabled,
    torch._C._is_any_autocast_enabled,
    torch._C._get_deterministic_algorithms,
    torch._C._functorch.peek_interpreter_stack,
)
"""Under each of these, AOTAutograd's backward function has something to check or to set."""


def omit_profiler_marks() -> None:
    """Keep Dynamo from bracketing the loads of this graph's arguments with two calls.

    They only add the span "Pregraph bytecode" to a profile. Dynamo reads the setting after the back
    end returns, and it is restored when the frame has been compiled.
    """
    if tracer := getattr(tls, "current_tx", None):
        patch = torch._dynamo.config.patch(record_runtime_overhead=False)
        patch.__enter__()
        tracer.output.add_cleanup_hook(lambda: patch.__exit__(None, None, None))


def is_transformed() -> bool:
    """Whether forward-mode autograd or a tracer is active. Neither can see inside native code."""
    return forward_ad._current_level >= 0 or (
        torch._C._len_torch_dispatch_stack() > 0 and any(map(torch._C._get_dispatch_mode, _TRACERS))
    )


def call_backward_directly(wrapper: BoxedCall, compiled: BoxedCall) -> None:
    """Have autograd hand plain gradients straight to the `compiled` pass.

    Call this from within `wrapper`, the backward pass that AOTAutograd was given. AOTAutograd's own
    function would only coerce their strides, which `compiled` does too. Other calls still take it.
    """
    node = type(torch._C._current_autograd_node())
    function: Any = getattr(node, "_forward_cls", None)
    # Before PyTorch 2.13 the gradients come in no list, which would need a second form.
    is_boxed = getattr(function, "boxed_grads_call", False)
    if not (is_boxed and getattr(function, "compiled_bw", None) is wrapper and _is_plain(function)):
        return
    general = node.apply_boxed  # type: ignore[attr-defined]
    used = [k for k, o in enumerate(function.metadata.output_info) if o.requires_grad_for_backward]
    modes = (*_MODES, is_transformed)

    def backward(ctx: Any, gradients: list[Any]) -> Any:
        for is_on in modes:
            if is_on():
                return general(ctx, gradients)
        for k in used:
            if type(gradients[k]) is not torch.Tensor or is_batched(gradients[k]):
                return general(ctx, gradients)
        args = [*ctx.symints, *ctx.saved_tensors, *map(gradients.__getitem__, used)]
        # The pass frees each argument after its last use, if nothing else holds it.
        gradients.clear()
        ctx.maybe_clear_saved_tensors()
        return tuple(compiled(args))

    node.apply_boxed = torch.compiler.disable(backward)  # type: ignore[attr-defined]


def _is_plain(function: Any) -> bool:
    """Whether the pass takes only sizes, saved tensors and the gradients of fresh results."""
    facts = function.metadata
    others = (
        function.maybe_subclass_metadata,
        facts.num_mutated_inp_runtime_indices,
        facts.num_intermediate_bases,
        facts.num_backward_tokens,
        facts.is_rng_op_functionalized,
        facts.num_graphsafe_rng_states,
        facts.num_tensors_saved_with_no_vc_check,
        facts.num_opaque_objects_saved_for_bw,
    )
    used = (each for each in facts.output_info if each.requires_grad_for_backward)
    return not any(others) and all(each.output_type in FRESH_OUTPUTS for each in used)
