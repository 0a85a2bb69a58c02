"""One call of a model, taken apart: its state and its arguments as a flat list of tensors."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from axloom.errors import ShardingError
from axloom.frontend.torch.sharding.strides import essential_strides
from axloom.frontend.torch.sharding.structure import take_apart

_PLAIN = frozenset((bool, int, str, NoneType, torch.dtype, FunctionType, BuiltinFunctionType))
_SETTINGS = _PLAIN | {float, tuple, list, torch.Tensor}


class Call:
    def __init__(
        self,
        model: torch.nn.Module | None,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self.function, self._model, self._given = function, model, (args, kwargs)
        self._modules = list(model.named_modules()) if model is not None else []
        self._slots = [
            (prefix, table, name, tensor)
            for prefix, module in self._modules
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None
        ]
        self.state = list({id(slot[-1]): slot[-1] for slot in self._slots}.values())
        self.structure, self.arguments = take_apart(self._given, "the arguments")
        self.tensors: list[torch.Tensor] = [*self.state, *self.arguments]

    def signature(self, devices: bool = True) -> Hashable:
        """Calls with equal signatures trace alike, on whichever device their tensors are."""
        return (
            self.structure,
            tuple(map(_outline, self.tensors)),
            tuple(tensor.device for tensor in self.tensors) if devices else None,
            len(self._slots),
            tuple(
                value if type(value) in _PLAIN else _setting(value)
                for _, module in self._modules
                for value in vars(module).values()
                if type(value) in _SETTINGS
            ),
            # The model's own hooks run outside its `forward`.
            tuple(_hooks(m) for _, m in self._modules[self.function is not self._model :]),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            torch.get_default_dtype(),
        )

    def names(self) -> list[list[str]]:
        """For each of `tensors`. One that is tied or passed twice has several."""
        of_state: dict[int, list[str]] = {id(tensor): [] for tensor in self.state}
        modules = () if self._model is None else self._model.named_modules(remove_duplicate=False)
        for prefix, module in modules:
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    of_state[id(tensor)].append(f"{prefix}.{name}" if prefix else name)
        of_arguments: dict[int, list[str]] = {id(tensor): [] for tensor in self.arguments}
        for name, value in self._named_arguments():
            paths = {id(leaf): keystr(path) for path, leaf in tree_flatten_with_path(value)[0]}
            for number, tensor in enumerate(take_apart(value, "the arguments")[1]):
                of_arguments[id(tensor)].append(name + paths.get(id(tensor), f".{number}"))
        return [*of_state.values(), *of_arguments.values()]

    def require_unshared(self, written: Sequence[int]) -> None:
        """The trace took each tensor for one with memory of its own."""
        parts = (t._local_tensor if isinstance(t, DTensor) else t for t in self.tensors)
        addresses = [part.untyped_storage().data_ptr() for part in parts]
        for position in written:
            if addresses[position] and addresses.count(addresses[position]) > 1:
                raise ShardingError(
                    f"the call writes to {self.names()[position][0]}, which shares memory with "
                    "another of its tensors.\nPass a clone."
                )

    def set_state(self, tensors: Sequence[torch.Tensor]) -> None:
        replacements = dict(zip(map(id, self.state), tensors))
        for _, table, name, original in self._slots:
            table[name] = replacements[id(original)]

    @contextlib.contextmanager
    def with_state(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """Code that assigns to its module would do so only while it is traced, so it is refused."""
        self.set_state(tensors)
        tables = [
            (prefix, table, dict(table))
            for prefix, module in self._modules
            for table in (vars(module), module._parameters, module._buffers)
        ]
        try:
            yield
        finally:
            assigned = [f"{p}.{name}".lstrip(".") for p, *pair in tables for name in _undo(*pair)]
            self.set_state(self.state)
        if assigned:
            raise ShardingError(
                f"the model assigns to its attribute {assigned[0]} while it runs, which a sharded "
                "model cannot repeat.\nKeep the value in a buffer, and change that in place."
            )

    def _named_arguments(self) -> Iterator[tuple[str, Any]]:
        args, kwargs = self._given
        names: list[str] = []
        function = self._model.forward if self.function is self._model else self.function
        with contextlib.suppress(TypeError, ValueError):
            parameters = inspect.signature(function).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        yield from zip([*names, *(f"args[{k}]" for k in range(len(names), len(args)))], args)
        yield from kwargs.items()


def _outline(tensor: torch.Tensor) -> Hashable:
    placed = (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
    wants_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return tensor.shape, essential_strides(tensor), tensor.dtype, wants_gradient, placed


def _setting(value: Any) -> Hashable:
    kind = type(value)
    if kind is tuple or kind is list:
        return tuple(map(_setting, value))
    if kind is torch.Tensor:
        return id(value), value.shape, value.dtype
    return repr(value) if kind is float else value if kind in _PLAIN else None


def _hooks(module: torch.nn.Module) -> Hashable:
    forward = *module._forward_hooks, *module._forward_pre_hooks
    return module, *forward, *module._backward_hooks, *module._backward_pre_hooks


def _undo(table: dict[str, Any], before: dict[str, Any]) -> list[str]:
    """Restore the tensors, numbers and strings that changed, and name them. New flags may stay."""
    changed = [
        name
        for name, value in table.items()
        if value is not before.get(name)
        and (isinstance(value, torch.Tensor) or _is_other_scalar(value, before.get(name)))
    ]
    for name in changed:
        del table[name]
    table.update({name: before[name] for name in changed if name in before})
    return changed


def _is_other_scalar(new: Any, old: Any) -> bool:
    return all(isinstance(each, int | float | str) for each in (new, old)) and new != old
