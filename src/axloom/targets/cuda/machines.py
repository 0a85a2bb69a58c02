"""The descriptions of GPUs."""

from __future__ import annotations

from axloom.hardware import Gpu


def gpu(capability: tuple[int, int], multiprocessors: int, l2_bytes: int) -> Gpu:
    architecture = "sm_{}{}".format(*capability)
    share = l2_bytes // multiprocessors
    return Gpu("nvptx64-nvidia-cuda", architecture, "", 16, 64, multiprocessors, 128 << 10, share)


A100 = gpu((8, 0), 108, 40 << 20)
H100 = gpu((9, 0), 132, 50 << 20)
