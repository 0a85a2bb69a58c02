"""The operators to check, and their samples."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from core_calls import CORE_CALLS
from torch.utils._pytree import tree_leaves, tree_map

MODES = {
    "float32": torch.float32,
    "int64": torch.int64,
    "bool": torch.bool,
    "bfloat16": torch.bfloat16,
    "gradients": torch.float32,
}
_UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
_UNSTABLE = {"sort": 0, "argsort": 0, "topk": 1}
"""Eager leaves their ties in no particular order. Each has the position of its `dim`."""


@dataclass(frozen=True)
class Sample:
    number: int
    function: Callable
    arguments: tuple
    """(args, kwargs). They are never passed on, only copies of them."""
    gradients: bool = False
    has_values: bool = True
    """False where the result is uninitialised memory."""

    def copied(self, wide=False):
        """The arguments with their strides, offsets and sharing. If `wide`, floats are float64."""
        storages, tensors = {}, {}

        def widened(dtype):
            if wide and dtype.is_floating_point:
                return torch.float64
            return torch.complex128 if wide and dtype.is_complex else dtype

        def duplicate(tensor):
            dtype = widened(tensor.dtype)
            if tensor.layout is not torch.strided:
                return tensor.to(dtype, copy=True)
            key = tensor.untyped_storage()._cdata, tensor.dtype
            if key not in storages:
                whole = tensor.new_empty(0).set_(tensor.untyped_storage())
                storages[key] = whole.to(dtype, copy=True).untyped_storage()
            geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
            return torch.empty(0, dtype=dtype).set_(storages[key], *geometry)

        def copy(leaf):
            if not isinstance(leaf, torch.Tensor):
                return widened(leaf) if isinstance(leaf, torch.dtype) else leaf
            if id(leaf) not in tensors:
                tensors[id(leaf)] = duplicate(leaf.detach()).requires_grad_(leaf.requires_grad)
            return tensors[id(leaf)]

        return tree_map(copy, self.arguments)

    def __str__(self):
        def brief(leaf):
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"

        return f"sample {self.number} {tree_map(brief, self.arguments)}".replace("'", "")


def tensors_in(tree):
    found = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return list({id(tensor): tensor for tensor in found}.values())


@functools.cache
def _infos():
    from torch.testing._internal.common_methods_invocations import op_db

    # op_db reseeds inside its random operators, which would hide them from the compiler.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.testing._internal") and "wrapper_set_seed" in vars(module):
            module.wrapper_set_seed = _call
    return {info.full_name: info for info in op_db}


def _call(function, *args, **kwargs):
    return function(*args, **kwargs)


def _whatever_the_ties(name, function):
    """Unless a sort is stable, its indices are judged by the elements that they pick."""

    def picked(x, *args, **kwargs):
        found = function(x, *args, **kwargs)
        if kwargs.get("stable"):
            return found
        *values, indices = (found,) if name == "argsort" else found
        dim = kwargs.get("dim", (*args, -1, -1)[_UNSTABLE[name]])
        return *values, x.gather(dim, indices)

    return picked


def operator_names():
    """Those of `op_db`, then the Core ATen overloads that are called directly."""
    return [*_infos(), *CORE_CALLS]


def supports(name, mode):
    if name in CORE_CALLS:
        return mode == "float32"
    info, dtype = _infos()[name], MODES[mode]
    if mode == "gradients":
        return info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    return info.supports_dtype(dtype, "cpu")


def samples_of(name, mode, most=None):
    """All of them, or the `most` that are spread evenly over them."""
    torch.manual_seed(0)
    if name in CORE_CALLS:
        function, make_args = CORE_CALLS[name]
        return [Sample(0, function, (make_args(), {}))]
    info, gradients = _infos()[name], mode == "gradients"
    function = _whatever_the_ties(name, info.op) if name in _UNSTABLE else info.op
    samples = [
        Sample(n, function, ((s.input, *s.args), s.kwargs), gradients, name not in _UNINITIALISED)
        for n, s in enumerate(info.sample_inputs("cpu", MODES[mode], requires_grad=gradients))
    ]
    if most is None or len(samples) <= most:
        return samples
    return [samples[(2 * k + 1) * len(samples) // (2 * most)] for k in range(most)]
