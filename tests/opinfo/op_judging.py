"""Whether a compiled run agrees with eager's.

Dtypes, shapes, strides, sharing of storage and integers must be the same. Floats must be as close
to the float64 answer as eager's are, within a small factor.
"""

import functools
import itertools
import math

import torch
from op_runs import in_eager, observe
from op_samples import tensors_in

_FACTOR = 4
_FLOAT32_EPS = torch.finfo(torch.float32).eps
_DISTURBED_RUNS = 8


class Reference:
    """Eager's run of a sample, and its float64 runs once they are needed."""

    def __init__(self, sample):
        self.sample = sample
        (self.eager,) = observe(in_eager(sample.function), [sample])
        drawn = torch.get_rng_state()
        self.is_random = not drawn.equal(torch.default_generator.manual_seed(0).get_state())
        self.output_count = sum(label.startswith("output") for label in self.eager)

    def exact(self, label):
        """Eager's own result stands in where float64 gives none to compare with."""
        own, wide = self.eager[label], self._exact.get(label)
        return wide if isinstance(wide, torch.Tensor) and wide.shape == own.shape else own

    def scatter(self, label):
        """How far the answer moves when the inputs move by float32's rounding error.

        Where terms cancel, eager's error on a few elements is luck, and this is what it may be.
        """
        exact = real(self.exact(label))
        runs = (run[label] for run in self._disturbed if label in run)
        moves = [(real(run) - exact).abs() for run in runs if run.shape == self.eager[label].shape]
        most = torch.stack([torch.zeros_like(exact), *moves]).amax(0)
        # A jump, as of `floor` at an integer, is no rounding error.
        return torch.where(most < 1e-3 * (1 + exact.abs()), most, 0)

    @functools.cached_property
    def _exact(self):
        return self._in_float64(self.sample.copied(wide=True))

    @functools.cached_property
    def _disturbed(self):
        generator, runs = torch.Generator().manual_seed(0), []
        for _ in range(_DISTURBED_RUNS):
            call = self.sample.copied(wide=True)
            for tensor in tensors_in(call):
                if tensor.is_floating_point() and tensor.layout is torch.strided:
                    whole = tensor.new_empty(0).set_(tensor.untyped_storage())
                    noise = torch.empty_like(whole).uniform_(-1, 1, generator=generator)
                    whole *= 1 + noise * _FLOAT32_EPS
            runs.append(self._in_float64(call))
        return runs

    def _in_float64(self, call):
        if self.is_random:
            return {}
        torch.set_default_dtype(torch.float64)
        try:
            return observe(in_eager(self.sample.function), [self.sample], [call])[0]
        except Exception:
            return {}
        finally:
            torch.set_default_dtype(torch.float32)


def complaints(reference, run):
    """What is wrong with `run`, as {(label, aspect): explanation}."""
    if run.keys() != reference.eager.keys():
        return {("outputs", "number"): f"{list(run)}, eager {list(reference.eager)}"}
    found = {}
    for label, want in reference.eager.items():
        got = run[label]
        if isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor):
            found |= {(label, k): why for k, why in _tensor_complaints(reference, label, got)}
        elif type(got) is not type(want) or (got != want and want == want):
            found[label, "value"] = f"{got!r}, eager {want!r}"
    for pair in _sharing(run) ^ _sharing(reference.eager):
        found[" and ".join(pair), "storage"] = "shared in only one of the runs"
    return found


def _tensor_complaints(reference, label, got):
    want = reference.eager[label]
    for aspect in ("dtype", "shape", "layout", "device"):
        if getattr(got, aspect) != getattr(want, aspect):
            yield aspect, f"{getattr(got, aspect)}, eager {getattr(want, aspect)}"
            return
    # Autograd makes no promise about the strides of a gradient.
    if not label.startswith("gradient") and _strides(got) != _strides(want):
        yield "strides", f"{got.stride()}, eager {want.stride()} for {tuple(want.shape)}"
    if label.startswith("output") and not reference.sample.has_values:
        return
    if want.is_floating_point() or want.is_complex():
        wrong = _inaccurate(reference, label, got)
    else:
        wrong = _dense(got) != _dense(want)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        ours, eager, exact = (real(t)[at].item() for t in (got, want, reference.exact(label)))
        count = f"{int(wrong.sum())} of {wrong.numel()} differ"
        yield "values", f"{count}; at {list(at)} {ours:.9g}, eager {eager:.9g}, exact {exact:.9g}"


def _inaccurate(reference, label, tensor):
    got, eager = real(tensor), real(reference.eager[label])
    wrong = ~_same(got, eager)
    if not wrong.any():
        return wrong
    exact = real(reference.exact(label))
    wrong &= ~_same(got, real(reference.exact(label).to(tensor.dtype)))
    finite = exact.isfinite() & eager.isfinite()
    if not finite.any():
        return wrong
    # An error counts against the element's own size plus that of a typical one.
    limits = torch.finfo(tensor.dtype)
    sizes = exact[finite & (exact != 0)].abs()
    typical = max(sizes.median(), min(sizes.mean(), 1)) if sizes.numel() else 0
    scale = exact.abs() + typical + limits.tiny
    eagers_worst = ((eager - exact).abs() / scale)[finite].max().item()
    # Eager's library functions are within half an ULP, and vector maths may be within four.
    factor = _FACTOR if limits.bits == 16 else 2 * _FACTOR
    least = limits.eps if limits.bits == 16 else _FACTOR * limits.eps
    allowed, error = max(factor * eagers_worst, least) * scale, (got - exact).abs()
    wrong &= ~(finite & (error <= allowed))
    if wrong.any() and limits.bits < 64:
        wrong &= ~(finite & (error <= allowed + _FACTOR * reference.scatter(label)))
    return wrong


def real(tensor):
    """In float64, with an axis for the parts of a complex number."""
    tensor = _dense(tensor)
    if tensor.is_complex():
        return torch.view_as_real(tensor.to(torch.complex128).resolve_conj())
    return tensor.double()


def _dense(tensor):
    return tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()


def _same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def _strides(tensor):
    if tensor.layout is not torch.strided or math.prod(tensor.shape) == 0:
        return []
    return [stride for extent, stride in zip(tensor.shape, tensor.stride()) if extent > 1]


def _sharing(run):
    storages = {
        label: value.untyped_storage()._cdata
        for label, value in run.items()
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and value.numel()
        if not label.startswith("gradient")
    }
    return {(a, b) for a, b in itertools.combinations(storages, 2) if storages[a] == storages[b]}
