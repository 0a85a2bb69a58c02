"""NVIDIA's compiler, as a library. It needs neither a GPU nor a driver."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from axloom.errors import DeviceError, InvalidIRError

# Left free to fuse `x * s - m`, it would round the product in one pass of a softmax and not in
# the next, and the largest term could then overflow. The emitter fuses where that is safe.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space", "-w")


def bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise DeviceError(
            f'CUDA code needs the package cuda-bindings ({error}): pip install "axloom[cuda]"'
        ) from None


@functools.cache
def version() -> tuple[int, int]:
    nvrtc = bindings("nvrtc")
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(f'NVRTC cannot be loaded ({cause}): pip install "axloom[cuda]"') from None
    return major, minor


def require_support(architecture: str) -> None:
    release = "{}.{}".format(*version())
    _, known = bindings("nvrtc").nvrtcGetSupportedArchs()
    if int(architecture.removeprefix("sm_")) not in known:
        raise DeviceError(
            f"NVRTC {release} cannot compile for this GPU, which is {architecture}: "
            "install a build of PyTorch that supports it"
        )


def compile_source(source: str, architecture: str, verbose: bool = False) -> tuple[bytes, str]:
    """Machine code, and the log. If `verbose`, that gives registers and spills."""
    nvrtc = bindings("nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        options = [f"--gpu-architecture={architecture}", *_OPTIONS]
        options += ["--ptxas-options=-v"] if verbose else []
        encoded = [option.encode() for option in options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        buffer = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, buffer)
        log = buffer.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise InvalidIRError(f"NVRTC refused a kernel: {status.name}\n{log}")
        code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return bytes(code), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
