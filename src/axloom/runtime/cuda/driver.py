"""A GPU through NVIDIA's driver, in the primary context that frameworks use too."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from axloom.errors import DeviceError, OutOfMemoryError
from axloom.hardware import gpu_target
from axloom.runtime.cache import cache_key, cached
from axloom.runtime.cuda import nvrtc
from axloom.runtime.cuda.host import LoadedFunction, Stream

_OLDEST = (7, 0)
"""Earlier GPUs cannot index a kernel's parameters in place."""


@functools.cache
def cuda_device(index: int) -> CudaDevice:
    return CudaDevice(index)


class CudaDevice:
    def __init__(self, index: int) -> None:
        self._driver = driver = nvrtc.bindings("driver")
        try:
            _checked(driver.cuInit(0))
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise DeviceError(f"NVIDIA's driver cannot be used ({cause}): install it") from None
        handle = _checked(driver.cuDeviceGet(index))

        def attribute(name: str) -> int:
            key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(driver.cuDeviceGetAttribute(key, handle)))

        capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.target = gpu_target(
            capability, attribute("MULTIPROCESSOR_COUNT"), attribute("L2_CACHE_SIZE")
        )
        if capability < _OLDEST:
            raise DeviceError(f"this GPU is {self.target.cpu}, and axloom needs sm_70 or later")
        nvrtc.require_support(self.target.cpu)
        self.current = _Context(driver, _checked(driver.cuDevicePrimaryCtxRetain(handle)))
        self._loaded: dict[str, LoadedFunction] = {}
        """Kept for good: a launch or a captured graph may outlive whoever made it."""

    def load(self, kernels: Sequence[tuple[str, str]]) -> list[LoadedFunction]:
        keys = [cache_key(source, self.target.cpu, nvrtc.version()) for _, source in kernels]
        missing = {key: kernel for key, kernel in zip(keys, kernels) if key not in self._loaded}

        def compiled(key: str) -> bytes:
            return cached(key, lambda: nvrtc.compile_source(missing[key][1], self.target.cpu)[0])

        # NVRTC lets go of the GIL.
        with ThreadPoolExecutor(os.cpu_count()) as pool, self.current:
            for key, code in zip(
                missing, (pool.map if len(missing) > 1 else map)(compiled, missing)
            ):
                module = _checked(self._driver.cuModuleLoadData(code))
                name = missing[key][0].encode()
                self._loaded[key] = _checked(self._driver.cuModuleGetFunction(module, name))
        return [self._loaded[key] for key in keys]

    def launcher(
        self,
        function: LoadedFunction,
        blocks: int,
        threads: int,
        shared_bytes: int,
        parameters: int,
    ) -> Callable[[Stream], None]:
        launch_kernel = self._driver.cuLaunchKernel

        def launch(stream: Stream) -> None:
            result = launch_kernel(
                function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, 0
            )
            if result[0]:
                _checked(result)

        return launch

    def marker(self) -> _Event:
        return _Event(self._driver)

    def is_capturing(self, stream: Stream) -> bool:
        return bool(_checked(self._driver.cuStreamIsCapturing(stream)))


@functools.lru_cache(maxsize=256)
def stream_of(handle: int) -> Stream:
    return nvrtc.bindings("driver").CUstream(handle)


class _Context:
    """Makes a CUDA context current. A new thread has none, or may have another GPU's."""

    def __init__(self, driver: Any, context: Any) -> None:
        self._driver, self._context = driver, context

    def __enter__(self) -> None:
        _checked(self._driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        self._driver.cuCtxPopCurrent()


class _Event:
    def __init__(self, driver: Any) -> None:
        self._driver, self._event = driver, _checked(driver.cuEventCreate(0))
        weakref.finalize(self, driver.cuEventDestroy, self._event).atexit = False

    def record(self, stream: Stream, in_graph: bool = False) -> None:
        flags = self._driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL if in_graph else 0
        _checked(self._driver.cuEventRecordWithFlags(self._event, stream, int(flags)))

    def wait(self) -> None:
        _checked(self._driver.cuEventSynchronize(self._event))

    def seconds_since(self, earlier: _Event) -> float:
        return float(_checked(self._driver.cuEventElapsedTime(earlier._event, self._event))) / 1e3


def _checked(result: Sequence[Any]) -> Any:
    """The bindings give a status, and then the value if there is one."""
    if result[0]:
        name = result[0].name
        kind = OutOfMemoryError if name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
        raise kind(f"the CUDA driver answered {name}")
    return result[-1]
