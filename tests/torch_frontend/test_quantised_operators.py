"""PyTorch's own operators for quantised models, which need no torchao."""

import os
import subprocess
import sys

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # Defines the operators.
from torch.testing._internal.two_tensor import TwoTensor

import axloom
from axloom.errors import AxloomError
from axloom.frontend.torch.lowerings import quantised

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed


def bytes_of(dtype, *shape):
    return torch.randint(256, shape).to(dtype)


def int4_operands(rows, dtype, depth=64):
    affine = (torch.randn(depth // 32, rows, 2) / 16).to(dtype)
    return torch.randn(5, depth).to(dtype), bytes_of(torch.uint8, rows, depth // 2), affine


def int4_linear(x, packed, affine):
    return aten._weight_int4pack_mm_for_cpu(x, packed, 32, affine)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_integer_matmul(compiler, dtype):
    # With seven bits, eager's own sums cannot saturate on a CPU that lacks VNNI.
    compiler.check(torch._int_mm, bytes_of(dtype, 19, 37), bytes_of(torch.int8, 21, 37).T // 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_weights(compiler, dtype):
    x, scales = torch.randn(5, 64).to(dtype), (torch.rand(24) / 128).to(dtype)
    compiler.check(aten._weight_int8pack_mm, x, bytes_of(torch.int8, 24, 64), scales)


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [(16, torch.float32), (128, torch.bfloat16), (96, torch.float16), (176, torch.float32)],
)
def test_packed_int4_weights(compiler, rows, dtype):
    compiler.check(int4_linear, *int4_operands(rows, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_packed_int4_weights_in_the_layouts_of_other_cpus(capability):
    if capability == "avx2" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("this CPU lacks AVX2")
    script = """
import torch
from test_quantised_operators import int4_linear, int4_operands
args = int4_operands(176, torch.float32)
got = torch.compile(int4_linear, backend="axloom", options={"strict": True})(*args)
torch.testing.assert_close(got, int4_linear(*args), rtol=1e-4, atol=1e-4)
"""
    settings = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    command, folder = [sys.executable, "-c", script], os.path.dirname(__file__)
    subprocess.run(command, env=settings, cwd=folder, check=True)


def test_an_unknown_int4_layout_is_left_to_pytorch(compiler, monkeypatch):
    monkeypatch.setattr(quantised, "_NIBBLE_LAYOUTS", [quantised.NibbleLayout(8, True)])
    monkeypatch.setattr(quantised, "_nibble_layout", quantised._nibble_layout.__wrapped__)
    args = int4_operands(64, torch.float32)
    compiler.check(int4_linear, *args, fallbacks=["_weight_int4pack_mm_for_cpu"])


def test_code_for_one_cpus_int4_layout_is_not_saved(tmp_path):
    compiled = torch.compile(int4_linear, backend="axloom", fullgraph=True)
    compiled = compiled.aot_compile((int4_operands(16, torch.float32), {}))
    with pytest.raises(AxloomError, match="layout of this CPU"):
        compiled.save_compiled_function(str(tmp_path / "saved"))


def per_tensor(x):
    small = decomposed.quantize_per_tensor(x, 0.013, 120, 0, 255, torch.uint8)
    return small, decomposed.dequantize_per_tensor(small, 0.013, 120, 0, 255, torch.uint8)


def per_channel(x):
    settings = x[0].abs().double() / 50, (x[1] * 9).long(), 1, -128, 127, torch.int8
    small = decomposed.quantize_per_channel(x, *settings)
    return small, decomposed.dequantize_per_channel(small, *settings, out_dtype=x.dtype)


def per_token(x):
    settings = *decomposed.choose_qparams_per_token_asymmetric(x, torch.int8), -128, 127, torch.int8
    small = decomposed.quantize_per_token(x, *settings)
    return small, decomposed.dequantize_per_token(small, *settings, x.dtype)


def per_group(x):
    small, scales = (x * 2).to(torch.int8), x[:, :2].abs().contiguous()
    return decomposed.dequantize_per_channel_group(
        small, scales, None, -8, 7, torch.int8, 8, x.dtype
    )


def chosen(x, choose=decomposed.choose_qparams.tensor):
    settings = *choose(x, 0, 255, 2**-12, torch.uint8), 0, 255, torch.uint8
    small = decomposed.quantize_per_tensor.tensor(x, *settings)
    return *settings[:2], small, decomposed.dequantize_per_tensor.tensor(small, *settings)


def chosen_symmetric(x):
    return chosen(x, decomposed.choose_qparams_symmetric.tensor)


@pytest.mark.slow_when(dtype=[torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fn", [per_tensor, per_channel, per_token, per_group, chosen, chosen_symmetric]
)
def test_quantising_gives_eagers_bits(compiler, fn, dtype):
    compiled, x = compiler.compile(fn, fullgraph=True), torch.randn(40, 16).to(dtype)
    for each in (x, x.abs(), -x.abs(), *([] if fn is per_channel else [x * 0])):
        torch.testing.assert_close(compiled(each), fn(each), rtol=0, atol=0)
    assert not compiler.recorder.fallbacks


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_visible_in_dynamic_quantisation(compiler, bad):
    x = torch.randn(4, 16)
    x[1, 2] = bad
    assert not compiler.compile(chosen)(x)[-1].isfinite().any()


def test_a_bad_range_gives_eagers_error():
    def beyond_int8(x):
        return decomposed.quantize_per_tensor(x, 0.1, 0, 0, 255, torch.int8)

    with pytest.raises(AssertionError, match="quant_max out of bound"):
        torch.compile(beyond_int8, backend="axloom")(torch.randn(4))


def test_tensors_inside_a_subclass_are_frozen_and_see_its_writes(fresh_torch, monkeypatch):
    graphs, fuse = [], axloom.pipeline.fuse
    monkeypatch.setattr(axloom.pipeline, "fuse", lambda g, *a: graphs.append(g) or fuse(g, *a))
    layer = torch.nn.Linear(200, 200, bias=False)
    values = torch.randn(200, 200) / 16
    layer.weight = torch.nn.Parameter(TwoTensor(values, values.clone()))
    compiled = torch.compile(layer, backend="axloom", options={"freeze": True, "strict": True})
    x = torch.randn(8, 200)
    for _ in range(2):
        torch.testing.assert_close(compiled(x).a, layer(x).a, rtol=1e-4, atol=1e-4)
        changed = layer.weight.clone()
        changed.a[77, 3] = changed.b[77, 3] = 50  # Too small a part for sampling to notice.
        layer.load_state_dict({"weight": changed})
    assert len(graphs[0].weights) == 2
