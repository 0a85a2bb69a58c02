"""Refusing the programs for which PyTorch itself promises no one answer."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}
_UNSETTLED_AT_NAN = {"hardswish_backward", "hardtanh_backward", "elu_backward"}
_SUMS_OF_SQUARES = {
    *("linalg_vector_norm", "native_layer_norm", "native_group_norm", "native_batch_norm"),
    *("var", "std", "var_mean", "mm", "addmm", "bmm", "baddbmm", "mv", "dot", "convolution"),
    _ATTENTION,
}


class Unsuitable(Exception):
    """The program has no defined result, or eager refuses it."""


def name_of(operator):
    return operator.overloadpacket.__name__.removesuffix("_")


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class Defined(TorchDispatchMode):
    """Runs operations as eager does, and raises `Unsuitable` before one that is undefined."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if reason := _why_undefined(operator, args, kwargs):
            raise Unsuitable(f"{operator}: {reason}")
        return self.run(operator, args, kwargs)

    def run(self, operator, args, kwargs):
        return operator(*args, **kwargs)


def _why_undefined(operator, args, kwargs):
    name, tensors = name_of(operator), tensors_in(args, kwargs)
    if not tensors or not tensors[0].numel():
        return None
    first, floats = tensors[0], [x for x in tensors if x.is_floating_point()]
    if operator._schema.is_mutable and _has_a_race(name, first, tensors[1:]):
        return "it reads or writes an element that it has already written"
    dtype = first.dtype if name == "copy" else kwargs.get("dtype")
    if dtype and floats and not _fits(tensors[-1], dtype):
        return "a float is out of an integer's range"
    if name in ("copysign", "signbit") and tensors[-1].isnan().any():
        return "a NaN has either sign"
    if name in _UNSETTLED_AT_NAN and tensors[1].isnan().any():
        return "eager's vector and scalar loops disagree at NaN"
    if name == _ATTENTION and args[1].shape[2] < 16 and _has_nan_scores(*args[:2], **kwargs):
        return "eager takes NaN scores for masked ones, in rows shorter than a vector"
    if name == "var_mean" and first.isinf().any():
        return "eager's running mean is infinite or NaN, depending on the order"
    if name in _DIVISIONS and not floats and _may_trap(*args[:2]):
        return "the quotient overflows"
    is_whole = name != "div" or kwargs.get("rounding_mode")
    if name in _DIVISIONS and floats and is_whole and _is_far_larger(*args[:2]):
        return "eager's vector remainder is NaN where the quotient overflows"
    if name in ("prod", "cumprod") and floats:
        exponents = _finite(first).abs().log2().nan_to_num(neginf=0)
        if exponents.abs().sum(*args[1:2]).max() > 100:
            return "whether it overflows depends on the order"
    if name in _SUMS_OF_SQUARES and any((_finite(x).abs() > 1e15).any() for x in floats):
        return "whether it overflows depends on the order"
    return None


def _has_a_race(name, written, read):
    covered = 1
    for step, extent in sorted(zip(written.stride(), written.shape)):
        if extent > 1 and step < covered:
            return True
        covered += step * (extent - 1)
    is_elementwise = "index" not in name and "scatter" not in name
    return any(
        x.untyped_storage().data_ptr() == written.untyped_storage().data_ptr()
        and not (is_elementwise and x.is_set_to(written))
        for x in read
    )


def _fits(x, dtype):
    if dtype.is_floating_point or dtype is torch.bool or not x.is_floating_point():
        return True
    limits, whole = torch.iinfo(dtype), x.double().trunc()
    return bool(((whole >= limits.min) & (whole < limits.max)).all())


def _may_trap(dividend, divisor):
    dividend, divisor = torch.as_tensor(dividend).long(), torch.as_tensor(divisor)
    return ((dividend == -(2**31)) | (dividend == -(2**63))).any() and (divisor == -1).any()


def _has_nan_scores(query, key, attn_mask=None, **_):
    scores = query.double() @ key.double().mT
    return (scores if attn_mask is None else scores + attn_mask).isnan().any()


def _is_far_larger(dividend, divisor):
    dividend, divisor = (torch.as_tensor(x, dtype=torch.float64) for x in (dividend, divisor))
    return (_finite(dividend / divisor).abs() > 1e38).any()


def _finite(x):
    return x.double().nan_to_num(0, 0, 0)
