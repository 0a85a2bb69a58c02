"""What a newcomer tries first: it works, or the error says what to do instead."""

import numpy as np
import pytest
import torch
from torch import nn

import axloom
from axloom.errors import ExportError, FallbackWarning, LimitError, ShardingError

pytestmark = pytest.mark.usefixtures("fresh_torch")
MESH = axloom.Mesh(model=1)


def masked(x, *, mask=None):
    return x + 1 if mask is None else x * mask


def operations(report):
    return [name for kernel in report.kernels for name in kernel.operations]


@pytest.mark.parametrize("profile", [False, True])
@pytest.mark.parametrize(("x", "product"), [(torch.ones(8), "mul"), (np.ones(8), "multiply")])
def test_explain_takes_keyword_arguments(x, product, profile):
    report = axloom.explain(masked, kwargs={"x": x, "mask": x + 1}, profile=profile)
    assert operations(report) == [product]


def test_a_keyword_of_the_model_is_pointed_to_kwargs():
    model, x = nn.Linear(2, 2), torch.ones(2)
    with pytest.raises(ValueError, match=r"(?s)option 'input'.*kwargs="):
        axloom.explain(model, input=x)
    for spread in (axloom.plan, axloom.parallelize):
        with pytest.raises(ValueError, match=r"(?s)option 'input'.*kwargs="):
            spread(model, input=x, mesh=MESH)
    with pytest.raises(TypeError, match="kwargs takes a dict of arguments, not Tensor"):
        axloom.explain(model, kwargs=x)


def test_a_class_is_no_model():
    with pytest.raises(TypeError, match="not the class ReLU"):
        axloom.explain(nn.ReLU, torch.ones(2))


@pytest.mark.parametrize("function", [nn.ReLU(), lambda x: x.relu()])
def test_jit_points_pytorch_code_to_torch_compile(function):
    with pytest.warns(FallbackWarning, match=r"use torch\.compile"):
        assert axloom.jit(function)(-torch.ones(1)) == 0


def test_a_loaded_model_is_explained_at_the_sizes_given(tmp_path):
    path = tmp_path / "m.axloom"
    axloom.export(lambda x: np.exp(x) * 2, np.ones(4), path=path, dynamic={"x": ("n",)})
    model, x = axloom.load(path), np.ones(100)
    (kernel,) = axloom.explain(model, kwargs={"x": x}, profile=True).kernels
    assert kernel.bytes_read == x.nbytes and kernel.seconds is not None
    assert len(axloom.explain(model, x, disable=["fusion"]).kernels) > 1
    with pytest.raises(LimitError):
        axloom.explain(axloom.load(path, max_steps=10), x, profile=True)


def test_a_sharded_model_is_neither_explained_nor_exported(tmp_path):
    x = torch.ones(2)
    model = axloom.parallelize(nn.Linear(2, 2), x, mesh=MESH)
    try:
        with pytest.raises(ShardingError, match=r"before axloom\.parallelize"):
            axloom.explain(model, x)
        with pytest.raises(ExportError, match=r"(?s)weight is a DTensor.*full_tensor"):
            axloom.export(model, x, path=tmp_path / "m.axloom")
    finally:
        torch.distributed.destroy_process_group()
