"""These tests run on a real GPU where there is one, and else on a simulated one."""

import contextlib
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

TESTS = Path(__file__).parents[1]
sys.path += [str(TESTS / "torch_frontend"), str(TESTS / "random_torch")]
sys.path.append(str(TESTS.parent / "benchmarks"))

from gpu_harness import Gpu  # noqa: E402
from simulated_gpu import SMALL_GPU, simulating  # noqa: E402

from axloom.hardware import H100  # noqa: E402
from axloom.runtime.cuda.driver import cuda_device  # noqa: E402


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def simulator():
    if not shutil.which("g++"):
        pytest.skip("running CUDA source on the host takes g++")
    return simulating


@contextlib.contextmanager
def _like(target, request):
    if torch.cuda.is_available():
        device = cuda_device(0)
        with mock.patch.object(device, "target", replace(target, cpu=device.target.cpu)):
            yield Gpu("cuda")
    else:
        with request.getfixturevalue("simulator")(target) as device:
            yield Gpu("cpu", device)


@pytest.fixture
def gpu(request):
    with _like(H100, request) as chosen:
        yield chosen


@pytest.fixture
def small_gpu(request):
    with _like(SMALL_GPU, request) as chosen:
        yield chosen
