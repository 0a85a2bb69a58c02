"""PyTorch as the host on a GPU: its current stream, its allocator, and CUDA graphs."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch._ops import OpOverload
from torch.fx import GraphModule

from axloom.frontend.torch.aten.layouts import is_compiled_for
from axloom.frontend.torch.aten.nodes import argument_named, example_tensors, operation_name
from axloom.frontend.torch.host import TorchHost
from axloom.ir.dtype import DType
from axloom.runtime.compiling import without_collections
from axloom.runtime.cuda.driver import cuda_device, stream_of
from axloom.runtime.cuda.host import Capturable, GpuHost, Stream
from axloom.runtime.host import span
from axloom.runtime.workspace import BoundStep

_guards: Any = torch._C._dynamo.guards
_MOST_CAPTURES = 8
"""After this many captures the weights are taken to move too often, and replaying stops."""


def host_on(device: torch.device, replays: bool = False) -> TorchHost:
    return CudaHost(device, replays) if device.type == "cuda" else TorchHost()


def host_for(module: GraphModule, replays: bool = False) -> TorchHost:
    """The host for an ATen graph: the first GPU that it uses, or else the CPU.

    Raises `DeviceError` if that GPU cannot be compiled for.
    """
    tensors = (tensor for _, tensor in example_tensors(module) if tensor.is_cuda)
    gpus = (tensor.device for tensor in tensors if is_compiled_for(tensor.device))
    return host_on(next(gpus, TorchHost.torch_device), replays and can_be_captured(module))


def can_be_captured(module: GraphModule) -> bool:
    """Whether the graph may run as a CUDA graph. Efficient attention with dropout may not.

    It keeps its seed on the GPU if it is captured, and otherwise on the CPU. Its backward pass
    decides in the same way where to look, but one pass may be captured without the other.
    """
    nodes = (node for node in module.graph.nodes if isinstance(node.target, OpOverload))
    attentions = (node for node in nodes if "_efficient_attention" in operation_name(node))
    return not any(argument_named(node, "dropout_p") for node in attentions)


class CudaHost(TorchHost, GpuHost):
    def __init__(self, device: torch.device, replays: bool = False) -> None:
        self.torch_device, self.device, self.replays = device, cuda_device(device.index), replays
        self._current_stream = functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
        self._is_alone = torch.cuda.device_count() == 1

    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        """Allocates on the current device."""
        torch_dtype = getattr(torch, dtype.label)
        return functools.partial(_guards._empty_strided_cuda, shape, strides, torch_dtype)

    def for_constants(self) -> CudaHost:
        return CudaHost(self.torch_device)

    def selected(self) -> AbstractContextManager[None]:
        """Select the device in PyTorch too, whose choice can differ from the driver's."""
        return nullcontext() if self._is_alone else torch.cuda.device(self.torch_device.index)

    def stream(self) -> Stream:
        return stream_of(self._current_stream())

    def flags(self, count: int) -> NDArray[np.int32]:
        return torch.zeros(count, dtype=torch.int32, device="cpu", pin_memory=True).numpy()

    def on_cpu(self, tensor: torch.Tensor) -> torch.Tensor:
        memory = tensor.detach().as_strided([span(tuple(tensor.shape), tensor.stride())], [1])
        return memory.cpu().as_strided(tensor.shape, tensor.stride())

    def with_replay(self, call: Capturable) -> BoundStep:
        return Replay(call, self.torch_device) if self.replays else call


class Replay:
    """Captures a call's launches as a CUDA graph and replays it, for `mode="reduce-overhead"`.

    A graph has its addresses built in. Inputs that stay where they are, as weights do, are read in
    place, and the others are copied in. Results are copied out, so no later call changes them. An
    instance serves one set of sizes, and one call at a time.
    """

    def __init__(self, call: Capturable, device: torch.device) -> None:
        self._call, self._device = call, device
        self._staying: list[int] = []
        """The inputs that have never moved, and those that are never copied."""
        self._addresses: tuple[int, ...] | None = None
        self._captures: dict[tuple[int, ...], _Capture] = {}
        self._captures_left = _MOST_CAPTURES

    def __call__(self, values: list[Any]) -> None:
        if torch.cuda.is_current_stream_capturing():
            return self._call(values)
        if self._addresses is None:  # Libraries set themselves up in a first call.
            if all(_is_on_gpu(values[n]) for n in self._call.opaque):
                self._staying = list(self._call.inputs)
            else:
                self._captures_left = 0
            self._addresses = self._addresses_in(values)
            return self._call(values)
        capture = self._captures.get(self._addresses_in(values)) or self._capture(values)
        if capture is None:
            return self._call(values)
        capture.replay(values)
        return self._call.raise_faults()

    def _addresses_in(self, values: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(torch.Tensor.data_ptr, map(values.__getitem__, self._staying)))

    def _capture(self, values: Sequence[Any]) -> _Capture | None:
        if not self._captures_left:
            return None
        self._captures_left -= 1
        moves = zip(self._staying, self._addresses or (), self._addresses_in(values))
        staying = [n for n, old, new in moves if old == new or self._is_never_copied(n, values[n])]
        if staying != self._staying:
            self._staying, self._captures = staying, {}
        # Attention without dropout is handed a seed that it ignores, and that may be on the CPU.
        tensors = (n for n in self._call.inputs if _is_on_gpu(values[n]))
        copied = sorted(set(tensors).difference(staying))
        self._addresses = self._addresses_in(values)
        with contextlib.suppress(torch.OutOfMemoryError):  # A capture cannot use cached memory.
            self._captures[self._addresses] = _Capture(self._call, values, copied, self._device)
        return self._captures.get(self._addresses)

    def _is_never_copied(self, position: int, tensor: torch.Tensor) -> bool:
        return position in self._call.updated or isinstance(tensor, torch.nn.Parameter)


class _Pool:
    """The memory pool that all of a device's CUDA graphs share. They take turns to use it.

    Separate pools would be unsafe. cuBLAS's workspace lies in the pool of the first graph that
    needed it, serves the later graphs too, and is freed when any of them is.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._stream = torch.cuda.current_stream(device)
        self._first: torch.cuda.CUDAGraph | None = None
        """PyTorch keeps a pool only while one of its graphs lives."""

    @contextlib.contextmanager
    def turn(self) -> Iterator[torch.cuda.Stream]:
        with self._lock:
            stream = torch.cuda.current_stream(self._device)
            if stream != self._stream:
                stream.wait_stream(self._stream)
                self._stream = stream
            yield stream

    def captured(self, call: Capturable, values: list[Any]) -> torch.cuda.CUDAGraph:
        graph, aside = torch.cuda.CUDAGraph(), _capturing_stream(self._device)
        # Freeing another graph would spoil the capture.
        with self.turn() as stream, torch.cuda.stream(aside), without_collections():
            # To begin, PyTorch writes the generator's state on the GPU, which replays read.
            aside.wait_stream(stream)
            pool = self._first.pool() if self._first else None
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                call.capture(values)
            finally:
                graph.capture_end()
                stream.wait_stream(aside)
            self._first = self._first or graph
        return graph


_pools: weakref.WeakValueDictionary[torch.device, _Pool] = weakref.WeakValueDictionary()


class _Capture:
    def __init__(
        self, call: Capturable, values: Sequence[Any], copied: Sequence[int], device: torch.device
    ) -> None:
        self._copied, self._positions = copied, call.outputs
        self._pool = _pools.setdefault(device, _Pool(device))
        own = list(values)
        # Later calls may be outside inference mode, where inference tensors cannot be written.
        with torch.inference_mode(False), torch.no_grad():
            for position in copied:
                own[position] = _blank_like(values[position])
            self._inputs = [_memory_of(own[position]) for position in copied]
            self._graph = self._pool.captured(call, own)
        self._outputs = [own[position] for position in call.outputs]
        self._results = [_memory_of(output) for output in self._outputs if _is_on_gpu(output)]

    def replay(self, values: list[Any]) -> None:
        with self._pool.turn(), torch.no_grad():
            _copy_all(self._inputs, [_memory_of(values[position]) for position in self._copied])
            self._graph.replay()
            fresh = [_blank_like(each) if _is_on_gpu(each) else each for each in self._outputs]
            _copy_all([_memory_of(each) for each in fresh if _is_on_gpu(each)], self._results)
        for position, value in zip(self._positions, fresh):
            values[position] = value


@functools.cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """All captures share one stream, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _is_on_gpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda and value.layout is torch.strided


def _blank_like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view that can be copied to or from, even if the tensor's elements overlap."""
    if tensor.is_contiguous():
        return tensor
    return tensor.as_strided([span(tuple(tensor.shape), tensor.stride())], [1])


def _copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copies with one kernel for each dtype."""
    by_dtype: dict[torch.dtype, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for pair in zip(targets, sources):
        for side, tensor in zip(by_dtype.setdefault(pair[0].dtype, ([], [])), pair):
            side.append(tensor)
    for own_targets, own_sources in by_dtype.values():
        torch._foreach_copy_(own_targets, own_sources)
