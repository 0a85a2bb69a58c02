"""Which ATen operators the back end lowered, which it left to PyTorch, and which it may leave."""

import contextlib
from unittest import mock

import torch
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.translation import translate

# No factorisation is a Core ATen operator.
_FAMILIES = {
    "aten._fft_r2c.default": "FFT",
    "aten._fft_c2r.default": "FFT",
    "aten.nonzero.default": "sizes that depend on data",
    "aten._local_scalar_dense.default": "numbers that depend on data",
}


def core_overloads():
    names = (n for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))
    parts = (name.removeprefix("aten::").partition(".") for name in names)
    overloads = (getattr(getattr(torch.ops.aten, a), b or "default") for a, _, b in parts)
    return {str(overload) for overload in overloads if torch.Tag.core in overload.tags}


class Coverage:
    def __init__(self):
        self.graphs = 0
        self.native = set()
        self.fallbacks = {}
        """For each operator that fell back, one reason."""
        self.forbidden = {}
        """The same, for Core ATen operators outside the families that may fall back."""

    @contextlib.contextmanager
    def recording(self):
        declined = {}

        def fall_back(build, values, node, reason, is_library, original=translate.fall_back):
            declined[node] = reason
            return original(build, values, node, reason, is_library)

        def as_one_call(module, reason, original=translate._as_one_call):
            declined.update(dict.fromkeys(module.graph.nodes, f"with the whole graph: {reason}"))
            return original(module, reason)

        def translated(module, *args, original=translate.translate, **kwargs):
            translation = original(module, *args, **kwargs)
            self.graphs += 1
            for node in module.graph.nodes:
                if isinstance(node.target, torch._ops.OperatorBase):
                    self._note(node, declined.get(node))
            declined.clear()
            return translation

        with (
            mock.patch.object(translate, "fall_back", fall_back),
            mock.patch.object(translate, "_as_one_call", as_one_call),
            mock.patch.object(translate, "translate", translated),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            yield

    def _note(self, node, reason):
        name = str(node.target)
        if reason is None:
            self.native.add(name)
            return
        self.fallbacks.setdefault(name, reason)
        is_core = isinstance(node.target, OpOverload) and torch.Tag.core in node.target.tags
        if is_core and name not in _FAMILIES and not _has_exempt_values(node):
            self.forbidden.setdefault(name, reason)


def _has_exempt_values(node):
    """Complex numbers, or sizes that depend on data."""
    values = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    values += tree_leaves((node.args, node.kwargs))
    symbolic = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    return any(
        isinstance(value, complex)
        or (isinstance(value, torch.Tensor) and value.is_complex())
        or (isinstance(value, symbolic) and free_unbacked_symbols(value))
        for value in values
    )
