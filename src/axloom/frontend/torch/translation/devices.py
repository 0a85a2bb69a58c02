"""The device that a graph is compiled for: the first GPU that it uses, or else the CPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from axloom.errors import DeviceError, FallbackError, FallbackWarning
from axloom.frontend.torch.aten.layouts import is_compiled_for
from axloom.frontend.torch.aten.nodes import origin_of
from axloom.frontend.torch.cuda_host import host_on
from axloom.frontend.torch.cuda_library import can_be_captured
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.translation.calling import Translation
from axloom.frontend.torch.translation.translate import translate
from axloom.options import Options
from axloom.runtime.cuda.host import GpuHost

Result = TypeVar("Result")


def host_for(module: GraphModule, replays: bool = False) -> TorchHost:
    """Raises DeviceError if there is a GPU that cannot be compiled for."""
    gpus = (t.device for _, t in _tensors(module) if t.is_cuda and is_compiled_for(t.device))
    return host_on(next(gpus, TorchHost.torch_device), replays and can_be_captured(module))


def translate_for(module: GraphModule, host: TorchHost) -> Translation:
    return translate(module, host.torch_device, isinstance(host, GpuHost))


class Hosts:
    """For the graphs of one piece of code, which share one warning."""

    def __init__(self, options: Options, replays: bool) -> None:
        self._strict, self._replays = options.strict, replays
        self._has_warned = False

    def attempt(self, module: GraphModule, work: Callable[[TorchHost], Result]) -> Result | None:
        """What `work` gives for the graph's host, or None if the device cannot be used."""
        try:
            host = host_for(module, self._replays)
            if host.torch_device.type == "cuda" and not self._strict:
                self._warn_of_other_devices(module, host.torch_device)
            return work(host)
        except DeviceError as error:
            if self._strict:
                raise FallbackError(f"this code cannot be compiled: {error}") from error
            self._warn(f"this code runs in eager PyTorch: {error}")
            return None

    def _warn_of_other_devices(self, module: GraphModule, device: torch.device) -> None:
        """A tensor with no axes is only a number."""
        for node, tensor in _tensors(module):
            if tensor.device != device and tensor.dim() and node.users:
                origin = origin_of(node if node.op == "call_function" else next(iter(node.users)))
                self._warn(
                    f"this code is compiled for {device}, and what touches a tensor on "
                    f"{tensor.device} runs in eager PyTorch\n{origin.quoted}\n"
                    f"Put its tensors on {device}, or compile each device's part by itself."
                )
                return

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            warnings.warn(message, FallbackWarning, stacklevel=2)
        self._has_warned = True


def _tensors(module: GraphModule) -> Iterator[tuple[Node, torch.Tensor]]:
    for node in module.graph.nodes:
        example = node.meta.get("val")
        for leaf in tree_leaves(example) if isinstance(example, list | tuple) else [example]:
            if isinstance(leaf, torch.Tensor):
                yield node, leaf
