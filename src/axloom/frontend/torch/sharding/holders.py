"""Whatever holds a parameter from before `parallelize` goes on with the sharded one.

A parameter cannot become a DTensor in place, as the two classes differ in their slots. So each
optimiser is given the new parameters, and for any other holder the old one forwards to the new.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from axloom.errors import ShardingError

_COUNTERS = "step", "eta", "mu", "mu_product"
"""PyTorch's optimisers keep these as plain scalars, even for a parameter that is a scalar."""


class Moved(torch.Tensor):
    """Every operation on it is one on its successor."""

    successor: torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Moved, current, (args, kwargs or {}))
        try:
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
        """What only a DTensor has, such as `full_tensor`."""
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
    """The whole tensor may be the caller's own, so it stays as it is until the model writes."""

    def __init__(self, name: str, whole: torch.Tensor, cut: torch.Tensor) -> None:
        self._name, self._whole, self._cut = name, weakref.ref(whole), weakref.ref(cut)
        self._version = _version(whole)

    def follow(self, written: Iterable[torch.Tensor]) -> None:
        """Before a call, which will write to `written`."""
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


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Optimisers:
    """Those that hold any of the tensors in `names`, which is by id."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._names = names
        self._found: list[Optimizer] = [
            each
            for each in gc.get_objects()
            if issubclass(type(each), Optimizer) and any(map(self._is_moved, _parameters(each)))
        ]
        self.state = sorted(self._describe_state())
        """Equal on ranks whose optimisers have state for the same parameters."""

    def move(
        self, successors: Mapping[int, torch.Tensor], place: Callable[[torch.Tensor, int], Any]
    ) -> None:
        """`place` puts a tensor where the parameter with that id has gone."""
        for *_, table, key, parameter in sorted(self._entries(), key=lambda entry: entry[:3]):
            table[key] = place(table[key], id(parameter))
        for optimiser in self._found:
            for group in optimiser.param_groups:
                group["params"][:] = [successors.get(id(p), p) for p in group["params"]]
            for old in filter(self._is_moved, list(optimiser.state)):
                optimiser.state[successors[id(old)]] = optimiser.state.pop(old)

    def _is_moved(self, parameter: object) -> bool:
        return id(parameter) in self._names

    def _describe_state(self) -> Iterator[tuple[str, str, str, str]]:
        for kind, name, key, table, _, parameter in self._entries():
            value = table[key]
            if not torch.is_tensor(value) or value.shape != parameter.shape or value.is_meta:
                raise ShardingError(
                    f"the optimiser {kind} has state ({key}) for {name} that cannot be cut as that "
                    "parameter is.\nMake the optimiser after `parallelize`."
                )
            yield kind, name, key, str(value.dtype)

    def _entries(self) -> Iterator[tuple[str, str, str, dict[Any, Any], Any, torch.Tensor]]:
        """Each entry of state that must follow its parameter, once though wrappers share it."""
        tables = {
            id(table): (type(optimiser).__name__, parameter, table)
            for optimiser in self._found
            for parameter, table in optimiser.state.items()
            if self._is_moved(parameter)
        }
        for kind, parameter, table in tables.values():
            for key, value in table.items():
                tensors = [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]
                if key not in _COUNTERS and any(t.ndim or not parameter.ndim for t in tensors):
                    yield kind, self._names[id(parameter)], str(key), table, key, parameter


def _parameters(optimiser: Optimizer) -> Sequence[object]:
    """An optimiser whose constructor raised has no groups."""
    return [p for group in getattr(optimiser, "param_groups", ()) for p in group["params"]]
