"""One call of a model, taken apart: its state and its arguments as lists of tensors and numbers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import keystr, tree_flatten_with_path

from axloom.errors import ShardingError
from axloom.frontend.torch.aten.layouts import IR_DTYPES
from axloom.frontend.torch.sharding.dtensors import local_part
from axloom.frontend.torch.sharding.links import as_bytes
from axloom.frontend.torch.sharding.state import current
from axloom.frontend.torch.sharding.structures import Parts
from axloom.frontend.torch.translation.calling import likeness_test

_HOOKS = re.compile(r"_(forward|backward)_(pre_)?hooks")
_TABLES = operator.attrgetter("_parameters", "_buffers", "_modules")
_SECOND, _SPEC = operator.itemgetter(1), operator.attrgetter("_spec")
_TRAINS = operator.attrgetter("requires_grad")
_version = torch._C._dynamo.guards.dict_version


class ModelState:
    """A model's parameters and buffers. Listing them is slow, so a list may serve many calls."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        self.modules = list(model.named_modules()) if model is not None else []
        self.slots = [
            (prefix, table, name, current(tensor))
            for prefix, module in self.modules
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None
        ]
        self.tensors = list({id(slot[-1]): slot[-1] for slot in self.slots}.values())
        self._dtensors = [tensor for tensor in self.tensors if isinstance(tensor, DTensor)]
        positions = {id(tensor): position for position, tensor in enumerate(self.tensors)}
        places = tuple((prefix, name, positions[id(t)]) for prefix, _, name, t in self.slots)
        forms = tuple((t.shape, t.requires_grad, _tensor_signature(t)) for t in self.tensors)
        self._forms, self.devices = (places, forms), tuple(t.device for t in self.tensors)
        try:
            self._mark, self._are_alike = self._marked(), likeness_test(self.tensors)
        except (TypeError, RuntimeError):  # TorchScript's tables, or a sparse tensor.
            self._mark = None

    def is_current(self) -> bool:
        return (
            self._mark is not None
            and self._marked() == self._mark
            and self._are_alike(*self.tensors)
        )

    def signature(self, devices: bool) -> Hashable:
        return self._signatures[devices, torch.is_grad_enabled()]

    @functools.cached_property
    def _signatures(self) -> dict[tuple[bool, bool], Hashable]:
        """Each is in a frozenset, since that remembers its hash."""
        places, forms = self._forms
        by_mode = {True: forms, False: tuple((shape, form) for shape, _, form in forms)}
        return {
            (devices, mode): frozenset([(places, each, self.devices if devices else None)])
            for devices in (False, True)
            for mode, each in by_mode.items()
        }

    def _marked(self) -> object:
        """The versions of the modules' tables, the placements, and which tensors train."""
        tables = itertools.chain.from_iterable(map(_TABLES, map(_SECOND, self.modules)))
        trained = list(map(_TRAINS, self.tensors))
        return list(map(_version, tables)), list(map(_SPEC, self._dtensors)), trained


class ModelCall:
    def __init__(
        self,
        model: torch.nn.Module | None,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        known: ModelState | None = None,
    ) -> None:
        """`known` is the model's state as an earlier call found it."""
        self.function, self._model, self._given = function, model, (args, kwargs)
        self.listing = known if known and known.is_current() else ModelState(model)
        self._modules, self._slots = self.listing.modules, self.listing.slots
        self.state = self.listing.tensors
        self.parts = parts = Parts.of(self._given, "the arguments")
        self.arguments = list(map(current, parts.tensors))
        self.tensors: list[torch.Tensor] = [*self.state, *self.arguments]
        self.numbers: list[Any] = [extent for t in self.arguments for extent in t.shape]
        """The arguments' extents, the numbers among them, and the values of their 0-d tensors."""
        self.extent_count = len(self.numbers)
        self.numbers += parts.numbers
        self.scalars: dict[int, int] = {}
        """For each 0-d argument's position in `tensors`, that of its value in `numbers`."""
        for position, tensor in enumerate(self.arguments, len(self.state)):
            if not tensor.ndim and _has_a_number(tensor):
                self.scalars[position] = len(self.numbers)
                self.numbers.append(tensor.item())

    def signature(self, devices: bool = True) -> Hashable:
        """Calls with equal signatures and `numbers` trace alike, unless the code reads something
        that changed."""
        has_gradients = torch.is_grad_enabled()
        return (
            self.listing.signature(devices),
            self.parts.structure,
            tuple(map(type, self.parts.numbers)),
            tuple(map(_tensor_signature, self.arguments)),
            tuple([tensor.requires_grad for tensor in self.arguments]) if has_gradients else None,
            (*self.scalars, *(tensor.device for tensor in self.arguments)) if devices else None,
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
        yield from (("argument", kept) for kept in self.parts.structure.kept)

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
            for number, tensor in enumerate(Parts.of(value, "the arguments").tensors):
                path = paths.get(id(tensor), f".{number}")
                of_arguments[id(current(tensor))].append(name + path)
        return [*of_state.values(), *of_arguments.values()]

    @functools.cached_property
    def extents(self) -> list[range]:
        """For each of `arguments`, the positions of its extents in `numbers`."""
        ends = itertools.accumulate((tensor.ndim for tensor in self.arguments), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    @functools.cached_property
    def cut_extents(self) -> set[int]:
        """The positions in `numbers` of the axes along which DTensors are cut."""
        return {
            positions[each.dim]
            for tensor, positions in zip(self.arguments, self.extents)
            if isinstance(tensor, DTensor)
            for each, devices in zip(tensor.placements, tensor.device_mesh.shape)
            if isinstance(each, Shard) and devices > 1
        }

    @functools.cached_property
    def number_names(self) -> list[str]:
        """Names for `numbers`, which another call has too, whatever its other arguments."""
        names = [
            f"axis {axis} of {its[0]}"
            for tensor, its in zip(self.arguments, self.names[len(self.state) :])
            for axis in range(tensor.ndim)
        ]
        counts = [0]
        for end, (name, _) in enumerate(given := list(self._named_arguments()), 1):
            counts.append(len(Parts.of([v for _, v in given[:end]], "the arguments").numbers))
            names += [f"number {k} in {name}" for k in range(counts[-1] - counts[-2])]
        return [*names, *(self.names[position][0] for position in self.scalars)]

    def with_arguments(self, tensors: Sequence[torch.Tensor]) -> ModelCall:
        args, kwargs = self.parts.structure.filled(tensors, self.parts.numbers)
        return ModelCall(self._model, self.function, args, kwargs)

    def require_values(self, allow_dtensors: bool) -> None:
        for position, tensor in enumerate(self.tensors):
            if tensor.is_meta:
                raise ShardingError(
                    f"{self.names[position][0]} is on the meta device, so it has no values.\n"
                    "Assign it a real tensor. No checkpoint holds a buffer that is not persistent."
                )
            if (isinstance(tensor, DTensor) or tensor.is_cuda) and not allow_dtensors:
                raise ShardingError(
                    f"simulate needs whole tensors on the CPU; {self.names[position][0]} is not"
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
    return tensor.ndim, _spacing(tensor), tensor.dtype, placed


def _has_a_number(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    return is_plain and (tensor.is_floating_point() or tensor.dtype in (torch.int, torch.long))


def _undo(table: dict[str, Any], before: dict[str, Any]) -> Iterator[str]:
    """Restore the tensors, numbers and strings that changed, and name them. New flags may stay."""
    for name, new in list(table.items()):
        old = before.get(name)
        are_scalars = isinstance(new, int | float | str) and isinstance(old, int | float | str)
        is_traced = isinstance(new, torch.Tensor | torch.SymInt | torch.SymFloat)
        if new is not old and (new != old if are_scalars else is_traced):
            table[name] = old
            if name not in before:
                del table[name]
            yield name


def _spacing(tensor: torch.Tensor) -> tuple[tuple[int, int], ...] | None:
    """The axes from the innermost, each with 0 if it is broadcast, 2 after a gap, and otherwise 1.

    Those decide whether `reshape` copies and whether `view` works. Ignoring a gap's width lets
    slices of batches of different lengths share a trace. None stands for row-major.
    """
    if tensor.is_contiguous():
        return None
    spacing, dense = [], 1
    for axis in sorted(range(tensor.ndim), key=tensor.stride):
        size, stride = tensor.shape[axis], tensor.stride(axis)
        spacing.append((axis, 1 if size == 1 or stride == dense else 2 if stride else 0))
        dense = stride * size if stride and size != 1 else dense
    return tuple(spacing)


def laid_out_like(traced: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    spacing = _spacing(real)
    if spacing is None or real.dtype not in IR_DTYPES:
        return traced
    strides, step = [0] * traced.ndim, 1
    for axis, factor in spacing:
        if factor:
            strides[axis], step = step * factor, step * factor * traced.shape[axis]
    kept = (slice(None if factor else 1) for _, factor in sorted(spacing))
    distinct = traced[tuple(kept)]
    stored = traced.new_empty_strided(distinct.shape, strides).copy_(distinct)
    return stored if all(factor for _, factor in spacing) else stored.expand(traced.shape)
