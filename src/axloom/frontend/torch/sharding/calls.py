"""One call of a model, taken apart: its state and its arguments as a flat list of tensors."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import pickle
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from axloom.errors import ShardingError
from axloom.frontend.torch.aten.layouts import IR_DTYPES
from axloom.frontend.torch.sharding.dtensors import local_part
from axloom.frontend.torch.sharding.processes import as_bytes
from axloom.frontend.torch.sharding.state import current

_KEPT_AS_THEY_ARE = (type, FunctionType, ModuleType, torch.nn.Module)
_HOOKS = re.compile(r"_(forward|backward)_(pre_)?hooks")


@dataclass(frozen=True)
class Structure:
    """A Python value without its tensors. Values that differ only in those have equal structures.

    Models take and return objects that pytrees cannot look into, such as a key-value cache, so the
    pickler walks the value. Its bytes never leave this process.
    """

    recipe: bytes
    kept: tuple[Any, ...]

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        kept = self.kept

        class Filler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return tensors[place] if place >= 0 else kept[~place]

        return Filler(io.BytesIO(self.recipe)).load()


class _Collector(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self.kept: list[Any] = []
        self._places: dict[int | str, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        # The pickler's own bytes depend on whether two equal strings are one object.
        key = value if type(value) is str else id(value)
        if key not in self._places:
            if isinstance(value, torch.Tensor):
                self._places[key] = len(self.tensors)
                self.tensors.append(value)
            elif type(value) is str or isinstance(value, _KEPT_AS_THEY_ARE):
                self._places[key] = ~len(self.kept)
                self.kept.append(value)
        return self._places.get(key)


def take_apart(value: Any, subject: str) -> tuple[Structure, list[torch.Tensor]]:
    """A tensor that occurs twice is listed once."""
    collector = _Collector(file := io.BytesIO())
    try:
        collector.dump(value)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise ShardingError(f"{subject} hold an object that cannot be copied: {error}") from error
    return Structure(file.getvalue(), tuple(collector.kept)), collector.tensors


class ModelCall:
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
            (prefix, table, name, current(tensor))
            for prefix, module in self._modules
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None
        ]
        self.state = list({id(slot[-1]): slot[-1] for slot in self._slots}.values())
        self.structure, arguments = take_apart(self._given, "the arguments")
        self.arguments = list(map(current, arguments))
        self.tensors: list[torch.Tensor] = [*self.state, *self.arguments]

    def signature(self, devices: bool = True) -> Hashable:
        """Calls with equal signatures trace alike, unless the code reads something that changed."""
        positions = {id(tensor): position for position, tensor in enumerate(self.state)}
        return (
            self.structure,
            tuple(map(_tensor_signature, self.tensors)),
            tuple(tensor.device for tensor in self.tensors) if devices else None,
            tuple((prefix, name, positions[id(tensor)]) for prefix, _, name, tensor in self._slots),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            torch.get_default_dtype(),
        )

    def roots(self) -> Iterator[tuple[str, object]]:
        """The objects from which the code can read, besides its globals, each with a label."""
        if self._model is not None:
            yield "model", self._model
        yield "function", self.function
        for prefix, module in self._modules:  # No guard looks into a stand-in for `forward`.
            if own := getattr(vars(module).get("forward"), "own", None):
                yield f"{prefix}.forward", own
        yield from (("argument", kept) for kept in self.structure.kept)

    def unguarded(self) -> Iterator[object]:
        """The tables of state, which the signature covers, and hooks that run outside `forward`."""
        for _, module in self._modules:
            yield from (module._parameters, module._buffers)
        if self._model is not None and self.function is not self._model:
            yield from (table for name, table in vars(self._model).items() if _HOOKS.match(name))

    @functools.cached_property
    def names(self) -> list[list[str]]:
        """The names of each of `tensors`. A tensor that is tied, or passed twice, has several."""
        of_state: dict[int, list[str]] = {id(tensor): [] for tensor in self.state}
        modules = () if self._model is None else self._model.named_modules(remove_duplicate=False)
        for prefix, module in modules:
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    of_state[id(current(tensor))].append(f"{prefix}.{name}" if prefix else name)
        of_arguments: dict[int, list[str]] = {id(tensor): [] for tensor in self.arguments}
        for name, value in self._named_arguments():
            paths = {id(leaf): keystr(path) for path, leaf in tree_flatten_with_path(value)[0]}
            for number, tensor in enumerate(take_apart(value, "the arguments")[1]):
                path = paths.get(id(tensor), f".{number}")
                of_arguments[id(current(tensor))].append(name + path)
        return [*of_state.values(), *of_arguments.values()]

    def require_values(self, allow_dtensors: bool) -> None:
        for position, tensor in enumerate(self.tensors):
            if tensor.is_meta:
                raise ShardingError(
                    f"{self.names[position][0]} is on the meta device, so it has no values.\n"
                    "Assign it a real tensor. No checkpoint holds a buffer that is not persistent."
                )
            if isinstance(tensor, DTensor) and not allow_dtensors:
                raise ShardingError(
                    f"simulate needs whole tensors; {self.names[position][0]} is not"
                )

    def inputs(self, written: Sequence[int]) -> list[torch.Tensor]:
        """`tensors`, with a copy of each one that the call writes to. `store` needs the copies."""
        parts = (t._local_tensor if isinstance(t, DTensor) else t for t in self.tensors)
        addresses = [part.untyped_storage().data_ptr() for part in parts] if written else []
        for position in written:  # The trace assumed that no two tensors share memory.
            if addresses[position] and addresses.count(addresses[position]) > 1:
                raise ShardingError(
                    f"the call writes to {self.names[position][0]}, which shares memory with "
                    "another of its tensors.\nPass a clone."
                )
        return [t.detach().clone() if k in written else t for k, t in enumerate(self.tensors)]

    def store(self, inputs: Sequence[torch.Tensor], values: Mapping[int, torch.Tensor]) -> None:
        """Write the new `values` into `tensors`, by position. Elements that equal those of `inputs`
        are left alone, since another thread may have written to them."""
        for position, value in values.items():
            pair = local_part(inputs[position]), value
            old, new = (as_bytes(t.contiguous()).view(*t.shape, t.itemsize) for t in pair)
            changed = (old != new).any(-1)
            local_part(self.tensors[position])[changed] = value[changed]

    def set_state(self, tensors: Sequence[torch.Tensor]) -> None:
        replacements = dict(zip(map(id, self.state), tensors))
        for _, table, name, original in self._slots:
            table[name] = replacements[id(original)]

    @contextlib.contextmanager
    def with_state(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """Code that assigns to its module would do so only while it is traced, so it is refused."""
        self.set_state(tensors)
        restore = restorer(self._model)
        tables = [
            (prefix, table, dict(table))
            for prefix, module in self._modules
            for table in (vars(module), module._parameters, module._buffers)
        ]
        try:
            yield
        except Exception:
            restore()  # The code may run again, eagerly.
            raise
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


def restorer(model: torch.nn.Module | None) -> Callable[[], None]:
    """Makes a function that puts back the modules' attributes, and what their containers hold."""
    tables = [vars(module) for module in (model.modules() if model is not None else ())]
    held = (value for table in tables for value in (table, *table.values()))
    saved: list[Any] = [(each, each.copy()) for each in held if type(each) in (dict, list, set)]

    def restore() -> None:
        for container, contents in saved:
            container.clear()
            (container.extend if type(container) is list else container.update)(contents)

    return restore


def _tensor_signature(tensor: torch.Tensor) -> Hashable:
    placed = (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
    wants_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return tensor.shape, _essential_strides(tensor), tensor.dtype, wants_gradient, placed


def _undo(table: dict[str, Any], before: dict[str, Any]) -> Iterator[str]:
    """Restore the tensors, numbers and strings that changed, and name them. New flags may stay."""
    for name, new in list(table.items()):
        old = before.get(name)
        are_scalars = isinstance(new, int | float | str) and isinstance(old, int | float | str)
        if new is not old and (new != old if are_scalars else isinstance(new, torch.Tensor)):
            table[name] = old
            if name not in before:
                del table[name]
            yield name


def _essential_strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Strides with the same order of axes and the same gaps, but gaps of a standard width.

    Those decide whether `reshape` copies and whether `view` works. Ignoring the width lets slices
    of batches of different lengths share a trace. None stands for row-major.
    """
    if tensor.is_contiguous():
        return None
    strides, step, dense = [0] * tensor.ndim, 1, 1
    for axis in sorted(range(tensor.ndim), key=tensor.stride):
        size, stride = tensor.shape[axis], tensor.stride(axis)
        if size == 1:
            strides[axis] = step
        elif stride:
            strides[axis] = step = step if stride == dense else step * 2
            step, dense = step * size, stride * size
    return tuple(strides)


def laid_out_like(traced: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    strides = _essential_strides(real)
    if strides is None or real.dtype not in IR_DTYPES:
        return traced
    distinct = traced[tuple(slice(None if stride else 1) for stride in strides)]
    stored = traced.new_empty_strided(distinct.shape, strides).copy_(distinct)
    return stored if stored.shape == traced.shape else stored.expand(traced.shape)
