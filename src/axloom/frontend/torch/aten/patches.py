"""Finding changes that a program has made to PyTorch itself, which no graph shows.

A graph names `functional.relu`, but its trace depends on the `torch.relu` that this calls, and on
the kernels registered for `aten::relu`. A key cannot hold a replacement's code, so a process with
one neither reads nor writes the entries that depend on tracing. An operator whose kernel has been
replaced from Python is also left to PyTorch, since axloom's lowering describes the original.
"""

from __future__ import annotations

import functools
import importlib.machinery
import re
import sys
import types
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from axloom.frontend.torch.aten.nodes import FRAMEWORK_FOLDERS
from axloom.ir.codec import Unstorable

_NAMESPACES = (
    *(torch, torch.Tensor, torch.functional, torch.nn.functional),
    *(torch.fft, torch.linalg, torch.special, torch._C._nn, torch._VF),
)
_NATIVE = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
_NOT_FUNCTIONS = type, types.GenericAlias, types.ModuleType
_TYPING = "typing", "typing_extensions"
_REGISTRATION = re.compile(r"registered at (.+?):\d+")
_OWN_SOURCES = re.compile(r"(^|[/\\])(aten[/\\]src|torch[/\\]csrc)[/\\].*\.(cpp|cu|h|mm)$")
# `torch.library`'s decorators register a user's kernel under the name of their own file.
_FOR_OTHERS = tuple(FRAMEWORK_FOLDERS[0] + name for name in ("library.py", "_library"))
_REACHED_KEYS = "CPU", "CUDA", "Autograd", "AutogradCPU", "AutogradCUDA"


def function_aliases() -> tuple[tuple[str, str], ...]:
    """For a key: each of PyTorch's functions that is bound to a name other than its own.

    Raises `Unstorable` if a function, or a kernel of an ATen operator, is not PyTorch's own.
    """
    kernels = frozenset(each for each in torch.library._impls if each.startswith("aten/"))
    if name := _operator_with_foreign_kernel(kernels, _count_of_libraries()):
        raise Unstorable(f"a kernel has been registered for {name}")
    aliases = []
    for space in _NAMESPACES:
        for name, value in list(vars(space).items()):
            function: Any = value.fget if isinstance(value, property) else value
            if not callable(function) or isinstance(function, _NOT_FUNCTIONS):
                continue
            if not _is_own(function):
                raise Unstorable(f"{space.__name__}.{name} is not one of PyTorch's own functions")
            if (own_name := getattr(function, "__name__", name)) != name:
                aliases.append((f"{space.__name__}.{name}", own_name))
    return tuple(sorted(aliases))


def has_users_kernel(op: OpOverload) -> bool:
    """Whether eager would run a Python kernel that is not PyTorch's for this built-in operator."""
    name = op.name()
    if not any(f"{name.replace('::', '/')}/{key}" in torch.library._impls for key in _REACHED_KEYS):
        return False
    files = _REGISTRATION.findall(torch._C._dispatch_dump(name))
    return op.namespace in ("aten", "quantized_decomposed") and not all(map(_is_own_file, files))


def _is_own_file(file: str) -> bool:
    is_own = file.startswith(FRAMEWORK_FOLDERS) or bool(_OWN_SOURCES.search(file))
    return is_own and not file.startswith(_FOR_OTHERS)


def _is_own(function: Any) -> bool:
    """Goes by the file of the code, since a replacement may have copied the original's names."""
    if isinstance(function, (*_NATIVE, OpOverloadPacket)) or type(function).__module__ in _TYPING:
        return True
    wrapped = getattr(function, "__wrapped__", None)
    if isinstance(function, types.FunctionType):
        is_own = function.__code__.co_filename.startswith(FRAMEWORK_FOLDERS)
        is_own = is_own or function.__globals__.get("__name__") in _TYPING
    else:
        is_own = isinstance(function, staticmethod | functools._lru_cache_wrapper)
    return is_own and (wrapped is None or _is_own(wrapped))


def _count_of_libraries() -> int:
    """How many native libraries are loaded. Each may have registered kernels as it loaded."""
    modules = (each for each in list(sys.modules.values()) if type(each) is types.ModuleType)
    loaders = (type(vars(module).get("__loader__")) for module in modules)
    extensions = sum(each is importlib.machinery.ExtensionFileLoader for each in loaders)
    return extensions + len(torch.ops.loaded_libraries)


@functools.lru_cache(maxsize=1)
def _operator_with_foreign_kernel(python_kernels: frozenset[str], libraries: int) -> str | None:
    """The search takes tens of milliseconds, so it is repeated only when the arguments change."""
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    dumps = {name: torch._C._dispatch_dump(name) for name in names}
    for file in set(_REGISTRATION.findall("".join(dumps.values()))):
        if not _is_own_file(file):
            return next(name for name, dump in dumps.items() if file in dump)
    return None
