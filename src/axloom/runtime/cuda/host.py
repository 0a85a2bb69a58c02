"""What the runtime needs from a GPU, and from the framework whose tensors lie on it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from axloom.hardware import Gpu
from axloom.runtime.workspace import BoundStep

Stream: TypeAlias = Any
LoadedFunction: TypeAlias = Any


class Marker(Protocol):
    """A point in a stream."""

    def record(self, stream: Stream, in_graph: bool = False) -> None: ...

    def wait(self) -> None: ...

    def seconds_since(self, earlier: Any) -> float: ...


class Device(Protocol):
    @property
    def target(self) -> Gpu: ...

    @property
    def current(self) -> AbstractContextManager[None]:
        """A context in which this is the calling thread's device."""

    def load(self, kernels: Sequence[tuple[str, str]]) -> list[LoadedFunction]:
        """Compile and load each (name, source)."""

    def launcher(
        self,
        function: LoadedFunction,
        blocks: int,
        threads: int,
        shared_bytes: int,
        parameters: int,
    ) -> Callable[[Stream], None]:
        """`parameters` is the address of the parameters' addresses. A launch copies them."""

    def marker(self) -> Marker: ...

    def is_capturing(self, stream: Stream) -> bool: ...


class Capturable(Protocol):
    """The steps of a call, none of which waits for the device."""

    inputs: Sequence[int]
    """The inputs that it uses."""
    opaque: frozenset[int]
    """The inputs that only the framework can read, and that may lie anywhere."""
    updated: frozenset[int]
    outputs: Sequence[int]
    """All are positions among the call's values."""

    def __call__(self, values: list[Any]) -> None: ...

    def capture(self, values: list[Any]) -> None:
        """Issue the steps to a stream that is recording them."""

    def raise_faults(self) -> None:
        """Wait for a replay that has been launched, and raise its first fault."""


class GpuHost(ABC):
    """What a `Host` on a GPU provides in addition."""

    device: Device

    @abstractmethod
    def stream(self) -> Stream:
        """The stream that the framework is using now."""

    @abstractmethod
    def flags(self, count: int) -> NDArray[np.int32]:
        """Zeros, in the host's memory, that kernels can write at the same address."""

    @abstractmethod
    def on_cpu(self, tensor: Any) -> Any:
        """A copy with the same strides."""

    def selected(self) -> AbstractContextManager[None]:
        """A context in which the framework allocates on the device."""
        return nullcontext()

    def finish(self) -> None:
        """Wait for the work that is on the current stream."""
        with self.selected(), self.device.current:
            marker = self.device.marker()
            marker.record(self.stream())
            marker.wait()

    def with_replay(self, call: Capturable) -> BoundStep:
        """`call`, recorded and replayed as a CUDA graph if the framework can do that."""
        return call
