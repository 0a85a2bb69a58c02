"""What it means to agree with eager PyTorch.

Two runs must agree on values, dtypes, shapes, strides, the inputs' final contents, and which
tensors share storage.
"""

import itertools

import torch
from torch.utils._pytree import tree_leaves

# (rtol, atol). Integers and booleans must match exactly.
TOLERANCES = {
    torch.float64: (1e-9, 1e-11),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 1e-2),
}
# The tensor behind an input view is compared too, up to this many elements.
MAX_BASE_ELEMENTS = 1 << 20


def significant_strides(tensor):
    if tensor.numel() == 0:
        return []
    return [step for size, step in zip(tensor.shape, tensor.stride()) if size > 1]


def tensor_differences(want, got):
    """Yield the ways in which tensor `got` differs from tensor `want`."""
    if got.dtype != want.dtype:
        yield f"dtype {got.dtype}, eager {want.dtype}"
        return
    if got.shape != want.shape:
        yield f"shape {tuple(got.shape)}, eager {tuple(want.shape)}"
        return
    if significant_strides(got) != significant_strides(want):
        yield f"strides {got.stride()}, eager {want.stride()}"
    if want.is_complex():
        want, got = (torch.view_as_real(each.resolve_conj()) for each in (want, got))
    if want.dtype in TOLERANCES:
        rtol, atol = TOLERANCES[want.dtype]
        wrong = ~torch.isclose(got.double(), want.double(), rtol, atol, equal_nan=True)
    else:
        wrong = got != want
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        yield (
            f"{int(wrong.sum())} of {wrong.numel()} values differ, "
            f"first at {list(at)}: {got[at].item()}, eager {want[at].item()}"
        )


def observe(fn, make_args):
    """Call `fn` on fresh inputs; return its outputs and inputs by label."""
    args = make_args()
    outputs = tree_leaves(fn(*args))
    seen = {f"output {i}": value for i, value in enumerate(outputs)}
    seen.update({f"input {i}": value for i, value in enumerate(tree_leaves(args))})
    return seen


def shared_storage(seen):
    """The pairs of labels whose tensors live in the same storage."""
    addresses = {
        label: value.untyped_storage().data_ptr()
        for label, value in seen.items()
        if isinstance(value, torch.Tensor) and value.numel() > 0
    }
    pairs = itertools.combinations(addresses, 2)
    return {(a, b) for a, b in pairs if addresses[a] == addresses[b]}


def differences(want, got):
    """Yield the ways in which two results of `observe` differ."""
    if got.keys() != want.keys():
        yield "the number of outputs differs"
        return
    for label, expected in want.items():
        actual = got[label]
        if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
            found = list(tensor_differences(expected, actual))
            base = expected._base if label.startswith("input") else None
            if not found and base is not None and base.numel() <= MAX_BASE_ELEMENTS:
                found = [f"outside the view, {d}" for d in tensor_differences(base, actual._base)]
            yield from (f"{label}: {d}" for d in found)
        elif type(actual) is not type(expected) or actual != expected:
            yield f"{label}: {actual!r}, eager {expected!r}"
    want_shared, got_shared = shared_storage(want), shared_storage(got)
    for a, b in sorted(got_shared - want_shared):
        yield f"{a} aliases {b}, but not in eager"
    for a, b in sorted(want_shared - got_shared):
        yield f"{a} aliases {b} in eager only"
