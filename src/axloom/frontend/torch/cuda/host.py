"""PyTorch as the host on a GPU: its current stream, and its allocator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from axloom.frontend.torch.cuda.replay import Replay
from axloom.frontend.torch.host import TorchHost
from axloom.ir.dtype import DType
from axloom.runtime.cuda.driver import cuda_device, stream_of
from axloom.runtime.cuda.host import Capturable, GpuHost, Stream
from axloom.runtime.host import span
from axloom.runtime.workspace import Step

_guards: Any = torch._C._dynamo.guards


def host_on(device: torch.device, replays: bool = False) -> TorchHost:
    return CudaHost(device, replays) if device.type == "cuda" else TorchHost()


class CudaHost(TorchHost, GpuHost):
    def __init__(self, device: torch.device, replays: bool = False) -> None:
        """With `replays`, a call that can be captured as a CUDA graph is."""
        self.torch_device, self.device, self._replays = device, cuda_device(device.index), replays
        self._current_stream = functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
        self._is_alone = torch.cuda.device_count() == 1

    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        """On the current device."""
        torch_dtype = getattr(torch, dtype.label)
        return functools.partial(_guards._empty_strided_cuda, shape, strides, torch_dtype)

    def for_constants(self) -> CudaHost:
        return CudaHost(self.torch_device)

    def selected(self) -> AbstractContextManager[None]:
        """PyTorch's current device is not the driver's while the former has no context."""
        return nullcontext() if self._is_alone else torch.cuda.device(self.torch_device.index)

    def stream(self) -> Stream:
        return stream_of(self._current_stream())

    def flags(self, count: int) -> NDArray[np.int32]:
        return torch.zeros(count, dtype=torch.int32, device="cpu", pin_memory=True).numpy()

    def on_cpu(self, tensor: torch.Tensor) -> torch.Tensor:
        memory = tensor.detach().as_strided([span(tuple(tensor.shape), tensor.stride())], [1])
        return memory.cpu().as_strided(tensor.shape, tensor.stride())

    def quickened(self, call: Capturable) -> Step:
        return Replay(call, self.torch_device) if self._replays else call
