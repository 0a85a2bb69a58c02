"""What is generated for a GPU. None of it takes one."""

import re
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gpu_harness import Gpu
from gpu_suite import SIZES, kernel
from nest_interpreter import interpret_nest
from simulated_gpu import SMALL_GPU, KernelStopped
from torch import randn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch_harness import trace

import axloom
from axloom import pipeline
from axloom.diagnosis.recovery import graph_script
from axloom.errors import DeviceError, FallbackError, FallbackWarning
from axloom.frontend.torch import backend
from axloom.frontend.torch.cuda_host import can_be_captured
from axloom.frontend.torch.translation.translate import translate
from axloom.hardware import A100, H100
from axloom.ir.graph import External
from axloom.ir.index import Symbol, Var
from axloom.ir.interpret import interpret
from axloom.ir.magnitudes import Magnitudes
from axloom.options import Options
from axloom.runtime.cuda import nvrtc
from axloom.targets.cuda import passes as gpu

CUDA, aten = torch.device("cuda", 0), torch.ops.aten


def launches(function, *arguments):
    return [each.launch for each in axloom.explain(function, *arguments, target="cuda").kernels]


@pytest.mark.slow_when(dtype=[torch.bfloat16], name=list(SIZES)[1::2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SIZES)
def test_nvrtc_compiles_the_benchmark_kernels_with_no_spills(name, dtype):
    with FakeTensorMode():
        function, examples = kernel(name, dtype, SIZES[name])
    graph = trace(function, *(torch.empty(x.shape, dtype=x.dtype) for x in examples)).graph
    for target in (A100, H100):
        steps = pipeline.fuse(graph, Options(), target).steps
        for launch in gpu.generate(graph, steps, Options(), target).steps:
            _, log = nvrtc.compile_source(launch.code.source(), target.cpu, verbose=True)
            assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}, log


@pytest.mark.parametrize(
    ("function", "shape"), [(lambda x: x.T + x, (64, 64)), (lambda x: x.softmax(1), (3, 3000))]
)
def test_removing_a_barrier_gives_a_wrong_value(simulator, function, shape):
    def edit(source):
        assert "__syncthreads();" in source
        return source.replace("__syncthreads();", "")

    with simulator(edit=edit) as device, pytest.raises(AssertionError, match="values differ"):
        Gpu("cpu", device).check(function, randn(shape))


def test_a_barrier_that_some_threads_skip_is_noticed(simulator):
    def edit(source):
        return source.replace("__syncthreads();", "if (threadIdx.x < 32) __syncthreads();")

    with simulator(edit=edit) as device, pytest.raises(KernelStopped, match="diverged"):
        Gpu("cpu", device).check(lambda x: x.T + x, randn(64, 64))


def test_under_someone_elses_capture_a_bad_index_stops_the_gpu(simulator):
    with simulator() as device:
        function = Gpu("cpu", device).compile(lambda x, i: x[i])
        for device.capturing, kind in [(False, IndexError), (True, KernelStopped)] * 2:
            with pytest.raises(kind):
                function(randn(4), torch.tensor([4]))


@pytest.mark.parametrize(
    "function",
    [lambda x: x.softmax(1).flip(1) + x, lambda x: x.argmax(0), lambda x: x.T.contiguous()],
)
def test_the_loop_nest_means_the_same_to_the_interpreter(function):
    x, target = randn(20, 40), replace(SMALL_GPU, block_threads=32, most_threads=32)
    (step,) = pipeline.fuse(trace(function, x).graph, Options(), target).steps
    nest, _ = gpu.loop_nest(*step.clusters, Options(), target)
    for backwards in (False, True):
        (result,) = interpret_nest(nest, [x.numpy()], backwards=backwards)
        np.testing.assert_allclose(result, function(x), rtol=1e-5)


def test_a_normalisation_loads_its_row_once_and_in_vectors():
    (launch,) = launches(lambda x: F.layer_norm(x, [768]), torch.empty(8192, 768))
    assert re.findall(r"(\S+) &a0\[", launch.source)[0].startswith("load<4>")
    assert launch.source.count("a0[") == 1 and launch.shared_bytes < 1024


def test_a_transpose_goes_through_one_padded_tile():
    (launch,) = launches(lambda x: x.T.contiguous(), torch.empty(4096, 4096))
    assert (launch.blocks, launch.shared_bytes) == (64 * 64, 64 * 65 * 4)
    assert launch.source.count("__syncthreads") == 1


def test_a_long_sum_is_split_over_blocks():
    partial, total = launches(torch.sum, torch.empty(1 << 24))
    assert partial.blocks >= 4 * H100.cores and total.blocks == 1


def test_indices_are_narrow_only_where_that_is_proved():
    rows = Symbol("rows", 8)
    magnitudes = Magnitudes.of([Var("i", rows) * 4096 + Var("j", 4096)])
    assert [magnitudes.are_below(2**31, {rows: n}) for n in (1 << 18, 1 << 19)] == [True, False]


def on_a_fake_gpu(function, *arguments, on_cpu=()):
    """The ATen graph that tensors like these would give on a GPU, which is not the CPU's."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = [
            torch.empty(x.shape, dtype=x.dtype, device="cpu" if n in on_cpu else CUDA)
            for n, x in enumerate(arguments)
        ]
        return make_fx(lambda *args: tuple(function(*args)))(*fakes)


def test_batch_norm_in_inference_gives_a_gpus_statistics():
    def function(x, weight, mean, variance):
        return aten._native_batch_norm_legit_no_training(x, weight, None, mean, variance, 0.1, 0.5)

    x, weight, mean, variance = arguments = randn(2, 3, 4), randn(3), randn(3), torch.rand(3)
    graph = translate(on_a_fake_gpu(function, *arguments), CUDA, True).graph
    expected = F.batch_norm(x, mean, variance, weight, eps=0.5), mean, (variance + 0.5).rsqrt()
    results = interpret(graph, [each.numpy() for each in arguments])
    torch.testing.assert_close(tuple(map(torch.from_numpy, results)), expected)


def test_constants_on_the_cpu_go_into_the_kernel():
    def function(x, mask):
        scale = torch.tensor(3.0) * torch.full([], 4.0).sqrt()
        return [aten.index_put(aten.div(x, scale), [mask], torch.tensor(-1.5))]

    x, mask = randn(9), randn(9) > 0
    graph = translate(on_a_fake_gpu(function, x, mask), CUDA, True).graph
    assert not any(isinstance(node, External) for node in graph.nodes)
    (result,) = interpret(graph, [x.numpy(), mask.numpy()])
    np.testing.assert_allclose(result, *function(x, mask), rtol=1e-6)


def test_a_number_on_the_cpu_is_uploaded_once():
    def function(x, rate):
        return aten.mul(x, (1 - rate).float()), aten.add(x, rate), aten.fill(x, rate)

    module = on_a_fake_gpu(function, randn(9), torch.tensor(0.25).double(), on_cpu=[1])
    (call,) = (n for n in translate(module, CUDA, True).graph.nodes if isinstance(n, External))
    assert call.is_library and [result.dtype.label for result in call.results] == ["float64"]


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_efficient_attention_is_not_captured_with_dropout(dropout):
    def function(x):
        return aten._scaled_dot_product_efficient_attention(x, x, x, None, True, dropout)

    assert can_be_captured(on_a_fake_gpu(function, randn(1, 2, 8, 16))) == (not dropout)


def test_channels_last_statistics_fill_the_gpu():
    images = torch.empty(64, 56, 56, 256).permute(0, 3, 1, 2)
    first, *_, last = launches(lambda x: F.batch_norm(x, None, None, training=True), images)
    assert min(first.blocks, last.blocks) >= 4 * H100.cores


def test_a_kernel_that_the_driver_refuses_is_no_bug(simulator):
    def edit(source):
        raise DeviceError("the CUDA driver answered CUDA_ERROR_NO_BINARY_FOR_GPU")

    x = randn(4)
    with simulator(edit=edit), pytest.warns(FallbackWarning, match="eager.*NO_BINARY"):
        assert torch.equal(torch.compile(lambda x: x.sin(), backend="axloom")(x), x.sin())


def test_explain_lists_library_calls_apart_from_fallbacks():
    def block(x, weight):
        heads = F.scaled_dot_product_attention(*[(x @ weight).relu()] * 3)
        return heads.logcumsumexp(-1).cumsum(-1)

    report = axloom.explain(block, randn(1, 2, 8, 8), randn(8, 8), target="cuda")
    reasons = [call.reason.split()[0] for call in report.library_calls]
    assert reasons == ["cuBLAS", "PyTorch's", "CUB"]
    assert [fallback.operation for fallback in report.fallbacks] == ["logcumsumexp"]
    assert "3 library calls, 1 fallback" in str(report) and "1 x 256 threads" in str(report)


def test_explain_runs_on_past_a_graph_break():
    def function(x):
        y = (x @ x).sin()
        return y.cos() if y.sum() > 1e9 else y.exp()

    report = axloom.explain(function, randn(4, 4), target="cuda")
    assert report.kernels[-1].operations == ("exp",) and report.kernels[-1].launch


def test_explain_refuses_what_it_cannot_do_for_a_gpu():
    with pytest.raises(ValueError, match='takes "cuda"'):
        axloom.explain(torch.sin, randn(4), target="tpu")
    with pytest.raises(ValueError, match="only on the CPU"):
        axloom.explain(np.sin, np.ones(4), target="cuda")
    with pytest.raises(DeviceError, match="tensors that are on a GPU"):
        axloom.explain(torch.sin, randn(4), target="cuda", profile=True)


def test_a_missing_extra_warns_once_and_runs_in_eager():
    def host_for(module, replays):
        with mock.patch.dict(sys.modules, {"cuda.bindings.driver": None}):
            nvrtc.bindings("driver")

    x = randn(4, requires_grad=True)
    with mock.patch.object(backend, "host_for", host_for):
        with pytest.warns(FallbackWarning, match=r"axloom\[cuda\]") as caught:
            torch.compile(lambda x: x.sin(), backend="axloom")(x).sum().backward()
        with pytest.raises(Exception, match="cuda-bindings") as refusal:
            torch.compile(lambda x: x.cos(), backend="axloom", options={"strict": True})(x)
    assert len(caught) == 1 and torch.equal(x.grad, x.cos())
    assert isinstance(refusal.value.inner_exception, FallbackError)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_a_missing_driver_says_so():
    from axloom.runtime.cuda.driver import CudaDevice

    with pytest.raises(DeviceError, match="driver cannot be used"):
        CudaDevice(0)


def test_a_gpu_that_nvrtc_does_not_know_says_so():
    with pytest.raises(DeviceError, match="cannot compile for this GPU"):
        nvrtc.require_support("sm_35")


def test_a_failure_can_be_reproduced_with_no_gpu():
    script = graph_script(trace(lambda x: x.softmax(1), randn(4, 9)).graph, Options(), H100)
    assert "sm_90" in script
    subprocess.run([sys.executable, "-c", script], check=True)
