"""Globs that name a module's result, as `"*.mlp()"` does. A hook annotates it in the trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from axloom.errors import ShardingError
from axloom.frontend.torch.aten.nodes import shard
from axloom.sharding.annotations import RESULT, MeshDims, fault_in, glob_for, require_matches

_KEY = -1
"""Among a module's hooks. PyTorch counts up from 0, and a fixed key keeps a trace's guards true."""


@dataclass(frozen=True)
class _Mark:
    name: str
    glob: str
    mesh_dims: MeshDims

    def __call__(self, module: torch.nn.Module, args: Any, result: Any) -> Any:
        """Of a result with several tensors, the first is meant."""
        if not torch.compiler.is_compiling():
            return None
        leaves, structure = tree_flatten(result)
        first = next((k for k, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)), None)
        if first is None:
            raise ShardingError(
                f"shardings[{self.glob!r}] matches {self.name}, which is no tensor."
            )
        if problem := fault_in(self.mesh_dims, leaves[first].ndim, self.name):
            raise ShardingError(f"{problem[0]}\n  shardings[{self.glob!r}]\n{problem[1]}")
        leaves[first] = shard(leaves[first], self.mesh_dims, self.glob)
        return tree_unflatten(leaves, structure)


def _result_names(model: torch.nn.Module | None) -> dict[torch.nn.Module, list[str]]:
    """The names of each submodule's result. A module that is used twice has several."""
    names: dict[torch.nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False) if model is not None else ():
        if name and type(module).forward is not torch.nn.Module.forward:
            names.setdefault(module, []).append(name + RESULT)
    return names


class Marks:
    def __init__(self, model: torch.nn.Module | None, shardings: Mapping[str, MeshDims]) -> None:
        globs = {glob: dims for glob, dims in shardings.items() if glob.endswith(RESULT)}
        named = _result_names(model) if globs else {}
        require_matches(globs, [name for names in named.values() for name in names])
        found = ((module, glob_for(globs, names)) for module, names in named.items())
        self._hooks = {m: _Mark(each[1], each[0], globs[each[0]]) for m, each in found if each}

    def install(self) -> None:
        for module, hook in self._hooks.items():
            module._forward_hooks[_KEY] = hook

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        earlier = {module: module._forward_hooks.get(_KEY) for module in self._hooks}
        self.install()
        try:
            yield
        finally:
            for module, hook in earlier.items():
                if hook:
                    module._forward_hooks[_KEY] = hook
                else:
                    del module._forward_hooks[_KEY]
