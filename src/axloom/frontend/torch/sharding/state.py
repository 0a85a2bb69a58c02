"""Move a model's parameters and buffers onto the mesh, and keep older references to them working.

A parameter cannot become a DTensor in place, as the two classes differ in their slots. So each
optimiser is given the new parameters, and for any other holder the old one forwards to the new.
"""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from axloom.errors import ShardingError
from axloom.frontend.torch.sharding import processes
from axloom.frontend.torch.sharding.dtensors import as_dtensor, local_part, placed_like
from axloom.frontend.torch.sharding.links import as_bytes
from axloom.sharding.placement import Placement

_COUNTERS = "step", "eta", "mu", "mu_product"
"""PyTorch's optimisers keep these as plain scalars, even for a parameter that is a scalar."""


def placed(
    tensor: torch.Tensor, placement: Placement, mesh: DeviceMesh, is_in_state_dict: bool
) -> torch.Tensor:
    """The tensor's successor, with the first rank's values. A whole buffer stays a plain tensor."""
    if isinstance(tensor, DTensor):
        return tensor
    if isinstance(tensor, torch.nn.Parameter):
        new = torch.nn.Parameter(_distributed(tensor, placement, mesh), tensor.requires_grad)
        vars(new).update(vars(tensor))
        for hook in (tensor._backward_hooks or {}).values():
            new.register_hook(hook)
        for hook in (tensor._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(hook)
        if tensor.grad is not None:
            new.grad = _distributed(tensor.grad, placement, mesh)
        return new
    if tensor.is_meta and not is_in_state_dict:
        return tensor
    if not placement.is_whole:
        return _distributed(tensor, placement, mesh)
    part = _own_part(tensor, placement, mesh)
    if tensor.is_meta or tensor.is_inference() or part.is_inference():
        return part
    # A buffer that has the right values already goes on sharing memory with its views and arrays.
    if not (tensor.is_contiguous() and torch.equal(*map(as_bytes, (tensor, part)))):
        tensor.data = part
    return tensor


def _distributed(tensor: torch.Tensor, placement: Placement, mesh: DeviceMesh) -> DTensor:
    return as_dtensor(_own_part(tensor, placement, mesh), tensor.shape, placement, mesh)


def _own_part(tensor: torch.Tensor, placement: Placement, mesh: DeviceMesh) -> torch.Tensor:
    device = processes.coordinates_in(mesh)
    if tensor.is_meta:
        shape = placement.local_shape(tensor.shape, device)
        blank = math.nan if tensor.is_floating_point() else 0
        return torch.full(shape, blank, dtype=tensor.dtype, device="cpu")
    whole = processes.broadcast_from_first(tensor)
    part = whole[placement.local_slices(tensor.shape, device)]
    return whole if placement.is_whole else part.clone(memory_format=torch.contiguous_format)


class Blanks:
    """Tensors that came from the meta device. They hold NaN, or zero, until they are loaded."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._blanks = [(tensor, _version(tensor)) for tensor in tensors if not tensor.is_meta]

    @torch.no_grad()
    def require_loaded(self, state: Sequence[torch.Tensor], names: Sequence[list[str]]) -> None:
        # Zero may be a loaded value, so it counts as blank only if no write has been seen.
        unwritten = {id(t) for t, old in self._blanks if old is not None and old == _version(t)}
        for tensor, (name, *_) in zip(state, names) if self._blanks else ():
            part = local_part(tensor)
            is_zero = id(tensor) in unwritten and not part.is_floating_point() and not part.any()
            if part.numel() and (is_zero or part.isnan().all()):
                raise ShardingError(
                    f"{name} came from the meta device and has not been loaded.\n"
                    "Fill the model first: "
                    "torch.distributed.checkpoint.load(model.state_dict(), checkpoint_id=...)"
                )
        checked = set(map(id, state))  # A submodule's call checks only its own.
        self._blanks = [blank for blank in self._blanks if id(blank[0]) not in checked]


class Moved(torch.Tensor):
    """A tensor from before `parallelize`. Every operation on it acts on its successor."""

    successor: torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Moved, current, (args, kwargs or {}))
        try:
            if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
                return setattr(args[0], "data", args[1])  # A DTensor has its own setter.
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise ShardingError(
                "a parameter that is now sharded meets a plain tensor, such as an optimiser's "
                "state or an average from before `parallelize`.\nMake that tensor afterwards, or "
                "use the parameter's full_tensor()."
            ) from error

    def __getattr__(self, name: str) -> Any:
        """Forward the attributes that only a DTensor has, such as `full_tensor`."""
        if name.startswith("_") or name == "successor":
            raise AttributeError(name)
        return getattr(self.successor, name)


class MovedParameter(Moved, torch.nn.Parameter):
    pass


def current(tensor: torch.Tensor) -> torch.Tensor:
    kind = type(tensor)
    return vars(tensor)["successor"] if kind is Moved or kind is MovedParameter else tensor


def forward_to(old: torch.Tensor, new: torch.Tensor) -> None:
    with torch.inference_mode(old.is_inference()):
        old.grad, old.data = None, old.new_empty(0)
    if old.requires_grad:
        old.register_hook(_refuse_gradient)
    old.__class__ = MovedParameter if isinstance(old, torch.nn.Parameter) else Moved
    vars(old)["successor"] = new


def _refuse_gradient(_: torch.Tensor) -> None:
    raise ShardingError(
        "a gradient has reached a parameter from before `parallelize`.\nTake the parameter from "
        "the model again."
    )


class CutBuffer:
    """A buffer that was cut. The caller may still use the whole tensor for its own ends, so that
    starts to forward to the shards only when the model first writes to them."""

    def __init__(self, name: str, whole: torch.Tensor, cut: torch.Tensor) -> None:
        self._name, self._whole, self._cut = name, weakref.ref(whole), weakref.ref(cut)
        self._version = _version(whole)

    def follow(self, written: Iterable[torch.Tensor]) -> None:
        """Call this before each call of the model, with the tensors that it will write to."""
        whole, cut = self._whole(), self._cut()
        if whole is None or cut is None or isinstance(whole, Moved):
            return
        before, self._version = self._version, _version(whole)
        if self._version != before:
            raise ShardingError(
                f"the tensor that was {self._name} before `parallelize` has been written to, but "
                "the model has only its shards.\nWrite to the model's attribute."
            )
        if any(each is cut for each in written):
            forward_to(whole, cut)


def _version(tensor: torch.Tensor) -> int | None:
    """None for a tensor whose version does not count every write."""
    return None if isinstance(tensor, DTensor) or tensor.is_inference() else tensor._version


@torch.no_grad()
def cut_optimiser_state(optimiser: Optimizer) -> None:
    """Cut state that was loaded as whole tensors as its parameters are cut."""
    for parameter, table in optimiser.state.items():
        for key, value in table.items():
            is_plain = type(value) is torch.Tensor and key not in _COUNTERS
            if is_plain and isinstance(parameter, DTensor) and value.shape == parameter.shape:
                table[key] = placed_like(value, parameter)


class Optimisers:
    """The optimisers that hold any of the parameters whose ids are the keys of `names`."""

    def __init__(self, names: Mapping[int, str]) -> None:
        # An optimiser whose constructor raised has no groups.
        self._found: list[Optimizer] = [
            each
            for each in gc.get_objects()
            if issubclass(type(each), Optimizer)
            and any(id(p) in names for g in getattr(each, "param_groups", ()) for p in g["params"])
        ]
        self._names = names
        self._entries = sorted(self._state_entries(), key=lambda entry: entry[0])
        self.state = [description for description, *_ in self._entries]
        """Equal on ranks whose optimisers have state for the same parameters."""

    def move(
        self, new: Mapping[int, torch.Tensor], placements: Mapping[int, Placement], mesh: DeviceMesh
    ) -> None:
        """Give them the `new` parameters, and cut their state alike. The keys are the old ids."""
        for _, table, key, parameter in self._entries:
            table[key] = _distributed(table[key], placements[id(parameter)], mesh)
        for optimiser in self._found:
            for group in optimiser.param_groups:
                group["params"][:] = [new.get(id(p), p) for p in group["params"]]
            for old in [p for p in optimiser.state if id(p) in self._names]:
                optimiser.state[new[id(old)]] = optimiser.state.pop(old)

    def _state_entries(self) -> Iterator[tuple[tuple[str, ...], dict[Any, Any], Any, torch.Tensor]]:
        """Each entry that must follow its parameter. Optimisers that share a table list it once."""
        tables = {
            id(table): (type(optimiser).__name__, self._names[id(parameter)], parameter, table)
            for optimiser in self._found
            for parameter, table in optimiser.state.items()
            if id(parameter) in self._names
        }
        for kind, name, parameter, table in tables.values():
            for key, value in table.items():
                tensors = [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]
                if key in _COUNTERS or not any(t.ndim or not parameter.ndim for t in tensors):
                    continue
                if not torch.is_tensor(value) or value.shape != parameter.shape or value.is_meta:
                    raise ShardingError(
                        f"the optimiser {kind} has state ({key}) for {name} that cannot be cut as "
                        "that parameter is.\nMake the optimiser after `parallelize`."
                    )
                yield (kind, name, str(key), str(value.dtype)), table, key, parameter
