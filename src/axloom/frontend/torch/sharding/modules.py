"""Stand-ins for the methods of a sharded model and of its submodules.

A `forward` is one sharded call if it can be traced whole. If a size or a branch in it depends on
data, its own Python runs eagerly, and so reaches the stand-ins of its submodules.
"""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from axloom.errors import FallbackWarning, ShardingError
from axloom.frontend.torch.sharding import eager
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.copies import require_alike
from axloom.frontend.torch.sharding.tracing import GraphBreak
from axloom.frontend.torch.sharding.turns import turn
from axloom.sharding.annotations import MeshDims

_KNOWS_DTENSORS = {"DTensor", "full_tensor", "redistribute", "to_local"}


@dataclass
class Family:
    """What the stand-ins of one model share."""

    sharded: Callable[[torch.nn.Module, Any, Mapping[str, MeshDims] | None], Callable[..., Any]]
    """Makes the compiled form of a module's `forward`, with these globs or with the model's. A call
    of that gives a `GraphBreak` if it cannot be traced."""
    annotated: Callable[[ModelCall], list[tuple[torch.Tensor, MeshDims]]]
    """The arguments of a call that the model's globs cut."""
    _warned: set[str] = field(default_factory=set)

    def warn(self, where: str) -> None:
        """The modules around the one that has the break meet it too."""
        if where not in self._warned:
            self._warned.add(where)
            warnings.warn(
                f"a sharded model has a graph break: {where}\nThe modules around that line "
                "run eagerly on every rank, and gather the tensors that they read. Their other "
                "submodules are sharded calls.",
                FallbackWarning,
                stacklevel=1,
            )


def install_stand_ins(model: torch.nn.Module, family: Family) -> None:
    for path, module in model.named_modules():
        state = *module.parameters(), *module.buffers()
        if module is not model and not any(isinstance(tensor, DTensor) for tensor in state):
            continue
        for name in list(_methods_that_use_state(module)):
            vars(module).setdefault(name, EagerMethod(module, name))
        is_container = getattr(module.forward, "__func__", None) is torch.nn.Module.forward
        if not is_container and not isinstance(module.forward, Forward):
            module.forward = Forward(module, path, family, vars(module).get("forward"))


class Forward:
    """Stands in for a module's `forward`. `path` is empty for the model itself."""

    is_on_a_mesh = True
    """Lets `explain` recognise a sharded model without importing `torch.distributed`."""

    def __init__(self, module: torch.nn.Module, path: str, family: Family, own: Any) -> None:
        self._module, self._path, self._family = module, path, family
        self.own = own
        """A `forward` that the module had apart from its class's."""
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._broken: set[Hashable] = set()
        functools.update_wrapper(self, own or _method(module, "forward"), updated=())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, name = self._module, self._path or "the model"
        forward = self.own or _method(module, "forward")
        with turn:  # The flag may be that of another thread's trace.
            is_traced = torch.compiler.is_compiling()
        if is_traced:  # Perhaps as part of another module.
            return forward(*args, **kwargs)
        # Whether the code reaches its break may depend on these, as on whether it is given labels.
        given = (*(value is None for value in args), *(k for k, v in kwargs.items() if v is None))
        kind = forward, module.training, torch.is_grad_enabled(), tuple(kwargs), given
        with turn, eager.suspended() as outer:
            if kind not in self._broken:
                if self._path:  # Two layers may have the same plan.
                    require_alike(name)
                result = self._sharded(forward, args, kwargs, outer)(*args, **kwargs)
                if not isinstance(result, GraphBreak):
                    return result
                self._broken.add(kind)
                self._family.warn(result.where)
                del result
            call = None if self._path else ModelCall(None, forward, args, kwargs)
            annotated = self._family.annotated(call) if call else []
        return eager.alike_on_every_rank(name, forward, args, kwargs, annotated)

    def _sharded(
        self, forward: Any, args: Sequence[Any], kwargs: dict[str, Any], outer: eager.Eager | None
    ) -> Callable[..., Any]:
        """The globs name the model's arguments, so a submodule gets them with those tensors."""
        shardings: dict[str, MeshDims] | None = {} if self._path else None
        if self._path and outer and outer.annotated:
            call = ModelCall(None, forward, args, kwargs)
            found = zip(call.names, map(outer.annotated.get, call.tensors))
            shardings = {names[0]: dims for names, dims in found if dims}
        if (key := (forward, repr(shardings))) not in self._compiled:
            self._compiled[key] = self._family.sharded(self._module, forward, shardings)
        return self._compiled[key]

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        if not self._path:
            self.__reduce__()
        module, own = copy.deepcopy((self._module, self.own), memo)
        return Forward(module, self._path, self._family, own)

    def __reduce__(self) -> Any:
        raise ShardingError("a sharded model cannot be copied or pickled. Use its state_dict.")


class EagerMethod:
    """Stands in for another method. It need not compute anything, so it is not traced.

    If it `is_checked`, every rank must call it, and all draw the first rank's random numbers.
    """

    def __init__(self, module: torch.nn.Module, name: str, is_checked: bool = False) -> None:
        self._module, self._name, self._is_checked = module, name, is_checked
        functools.update_wrapper(self, _method(module, name), updated=())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = _method(self._module, self._name)
        if torch.compiler.is_compiling():
            return method(*args, **kwargs)
        if self._is_checked:
            return eager.alike_on_every_rank(self._name, method, args, kwargs)
        with eager.gathering():
            return method(*args, **kwargs)


def _method(module: torch.nn.Module, name: str) -> Any:
    """It is looked up at each call, as the class may be patched."""
    return inspect.getattr_static(type(module), name).__get__(module, type(module))


def _methods_that_use_state(module: torch.nn.Module) -> Iterator[str]:
    """The methods that name a parameter, a buffer or a submodule, apart from PyTorch's own."""
    state = {*module._parameters, *module._buffers, *module._modules}
    kind: type = type(module)
    return (name for name, read in _methods(kind).items() if not state.isdisjoint(read))


@functools.lru_cache(256)
def _methods(kind: type) -> dict[str, set[str]]:
    methods = {}
    for name, value in {k: v for base in kind.__mro__[::-1] for k, v in vars(base).items()}.items():
        if type(value) is not FunctionType or hasattr(torch.nn.Module, name) or name[:2] == "__":
            continue
        code = getattr(inspect.unwrap(value), "__code__", value.__code__)
        read = set(_names_in(code))
        if not str(value.__module__).startswith("torch.") and read.isdisjoint(_KNOWS_DTENSORS):
            methods[name] = read
    return methods


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
