"""Whole copies of cut tensors, for eager code. A write to either side is repeated in the other."""

from __future__ import annotations

import copy
import re
import zlib
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from axloom.frontend.torch.sharding import processes
from axloom.frontend.torch.sharding.dtensors import whole_of

_SHARES_MEMORY = {"numpy", "__array__", "__dlpack__"}
_IN_PLACE = re.compile(r"[a-z]\w*_|__setitem__|__i(add|sub|mul|\w*div|mod|pow|and|x?or)__")


def require_alike(subject: str, values: Any = ()) -> None:
    """Raise RankError unless every rank is at `subject`, with equal plain tensors in `values`."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    processes.agree(zlib.crc32(subject.encode()), processes.checksum(tensors))


def with_checked_gradient(whole: torch.Tensor) -> torch.Tensor:
    """Each rank keeps its part of this tensor's gradient, so all must have the same."""
    if whole.grad_fn:
        whole.register_hook(lambda gradient: require_alike("a gradient", gradient))
    return whole


@torch.no_grad()
def assign_from_first(parameter: DTensor, whole: torch.Tensor) -> None:
    """The ranks may have written different values, such as random ones. The first rank's count."""
    require_alike(f"a write to a parameter of {parameter.shape}")
    first = processes.broadcast_from_first(whole)
    parameter.copy_(DTensor.from_local(first, parameter.device_mesh))
    whole.copy_(first)


class WholeCopy:
    """It is given its source at each call, so that it does not keep that alive."""

    def __init__(self, source: DTensor) -> None:
        # The copy outlives this operator's gradient mode, and needs a version.
        with torch.inference_mode(False), torch.enable_grad():
            self.whole = with_checked_gradient(whole_of(source).clone())
        self.memory = memory_of(self.whole)
        self._views = WeakIdKeyDictionary()
        self._checksum: int | None = None
        """Set once the memory can be written to without PyTorch's knowledge."""
        self._note(source)

    def follow(self, func: Any, results: Any) -> None:
        """Note the ways to write to the copy that `func` has made, given a view of it."""
        if getattr(func, "__name__", "") in _SHARES_MEMORY and self._checksum is None:
            self._checksum = processes.checksum([self.whole])
        views = (leaf for leaf in tree_leaves(results) if memory_of(leaf) == self.memory)
        self._views.update(dict.fromkeys(views))

    def reconcile(self, source: DTensor) -> None:
        whole = self.whole
        now = None if self._checksum is None else processes.checksum([whole])
        if (whole._version, now) != (self._version, self._checksum):
            if isinstance(source, torch.nn.Parameter):
                assign_from_first(source, whole)
            else:
                with torch.set_grad_enabled(whole.grad_fn is not self._history):
                    source.copy_(DTensor.from_local(whole, source.device_mesh))
            self._note(source)
        elif self._source_versions is None:  # Any write to the source would have gone unseen.
            self.may_be_stale = True
        elif _versions(source) != self._source_versions:
            self.refresh(source)

    @torch.no_grad()
    def refresh(self, source: DTensor) -> None:
        # An equal value must not count as a write, as autograd may have saved the copy.
        if not torch.equal(now := whole_of(source), self.whole):
            self.whole.copy_(now)
        self._note(source)

    def release(self, source: DTensor) -> None:
        """No eager code follows the copy any more, so each view that is left must do so itself."""
        for view in list(self._views):
            if view is not self.whole and type(view) is torch.Tensor:
                view.__class__, vars(view)["origin"] = LastingView, (source, self)

    def _note(self, source: DTensor) -> None:
        self._version, self._history = self.whole._version, self.whole.grad_fn
        self._source_versions, self.may_be_stale = _versions(source), False
        if self._checksum is not None:
            self._checksum = processes.checksum([self.whole])


class LastingView(torch.Tensor):
    """A view of a whole copy that has outlived its eager code, as when a method returns it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        targets = _origins((args[:1] if _IN_PLACE.fullmatch(name) else (), kwargs.get("out")))
        origins = _origins((args, kwargs))
        with torch._C.DisableTorchFunction():
            for each, source in origins.items() if name != "__get__" else ():
                each.reconcile(source)
                if each in targets:  # Versions miss some writes, such as a fused optimiser's.
                    each.refresh(source)
        with torch._C.DisableTorchFunctionSubclass():
            result = counting_writes(func)(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            for each, source in origins.items():
                if name != "__get__":
                    each.reconcile(source)
                each.follow(func, result)
                each.release(source)
        return result

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def _plain(self) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


def _origins(values: Any) -> dict[WholeCopy, DTensor]:
    views = (leaf for leaf in tree_leaves(values) if type(leaf) is LastingView)
    return {each: source for source, each in (vars(view)["origin"] for view in views)}


def attribute_of(func: Any) -> str:
    """The name of the attribute, if `func` gets or sets one."""
    is_descriptor = getattr(func, "__name__", "") in ("__get__", "__set__")
    return getattr(func.__self__, "__name__", "") if is_descriptor else ""


def counting_writes(func: Any) -> Any:
    """A tensor's version would not count a write to its `data`."""
    is_data = attribute_of(func) == "data" and func.__name__ == "__get__"
    return torch.Tensor.detach if is_data else func


def memory_of(value: Any) -> int | None:
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided
    return value.untyped_storage()._cdata if is_dense and torch._C._has_storage(value) else None


def _versions(tensor: DTensor) -> object:
    """None if it was made in inference mode."""
    both = tensor, tensor._local_tensor
    if any(t.is_inference() for t in both):
        return None
    return [t._version for t in both], tensor._local_tensor.data_ptr()
