"""Models that torchao has quantised compile with no fallback, and export with small weights."""

import sys
from pathlib import Path

import pytest
import torch
from quantised_models import convolutions, perceptron, quantised
from safetensors.torch import load_file

import axloom
from axloom.ir.contraction import is_sum_of_products
from axloom.ir.dtype import DType
from axloom.ir.kernel import clusters_in
from axloom.targets.cpu import passes

pytestmark = pytest.mark.usefixtures("fresh_torch")

IN_INTEGERS = ["int8 dynamic", "int8 dynamic, shifted", "PT2E static", "PT2E dynamic"]
IN_INTEGERS += ["PT2E static, convolutions", "PT2E dynamic, convolutions"]
KINDS = [*IN_INTEGERS, "int8 weights", "int4 weights", "int4 packed", "int4 dynamic"]
KINDS += ["int4 convolutions"]
QUICK = ["int8 dynamic", "PT2E static, convolutions"]


@pytest.fixture(scope="module", autouse=True)
def torchao():
    sys.path.append(str(Path(sys.prefix, "torchao")))  # Where the Makefile installs it.
    pytest.importorskip("torchao")


def example(kind, rows, dtype=torch.float32):
    return torch.randn(rows, *((8, 9, 9) if "convolutions" in kind else (64,))).to(dtype)


def model_of(kind, dtype=torch.float32):
    model = convolutions() if "convolutions" in kind else perceptron()
    return quantised(kind, model.to(dtype), example(kind, 6, dtype))


def assert_like_eager(got, wanted):
    """Where a last bit decides how a hidden value is quantised, the outputs that read it move."""
    error = (got - wanted).abs().float() / wanted.abs().max()
    typical = 1e-6 if wanted.dtype is torch.float32 else 4e-3
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert error.median() <= typical and error.max() < 2e-2


@pytest.fixture
def plans(monkeypatch):
    """Each graph that is compiled, with its kernels."""
    made, fuse = [], passes.fuse

    def recording(graph, *rest):
        made.append((graph, fuse(graph, *rest)))
        return made[-1][1]

    monkeypatch.setattr(passes, "fuse", recording)
    return made


@pytest.mark.slow_when(kind=[kind for kind in KINDS if kind not in QUICK], freeze=[False])
@pytest.mark.parametrize("freeze", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_compiling(kind, freeze, plans):
    model = model_of(kind)
    compiled = torch.compile(model, backend="axloom", options={"strict": True, "freeze": freeze})
    for rows in (20, 7, 33, 1)[: 1 if freeze and kind in QUICK else 4]:
        x = example(kind, rows)
        assert_like_eager(compiled(x), model(x))
    graph, plan = plans[0]
    assert sum(weight.dtype.itemsize == 1 for weight in graph.weights) >= 2 or not freeze
    nodes = (node for cluster in clusters_in(plan.steps) for node in cluster.nodes)
    sums = {node.result.dtype for node in nodes if is_sum_of_products(node)}
    assert sums == {DType.INT32 if kind in IN_INTEGERS else DType.FLOAT32}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8 dynamic", "int8 weights", "int4 weights", "int4 packed"])
def test_bfloat16_models(kind):
    model, x = model_of(kind, torch.bfloat16), example(kind, 20, torch.bfloat16)
    compiled = torch.compile(model, backend="axloom", options={"strict": True, "freeze": True})
    assert_like_eager(compiled(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8 dynamic", "int4 weights", "PT2E static", "PT2E dynamic"])
def test_calls_with_gradients_on(kind):
    model, x = model_of(kind), example(kind, 20)
    with torch.enable_grad():
        compiled = torch.compile(model, backend="axloom", options={"strict": True})
        assert_like_eager(compiled(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8 weights", "int4 weights", "int4 packed"])
def test_frozen_weights_are_packed_narrow(kind, plans):
    x = torch.randn(20, 512)
    model = quantised(kind, perceptron(512, 256, 512), x)
    compiled = torch.compile(model, backend="axloom", options={"strict": True, "freeze": True})
    assert_like_eager(compiled(x), model(x))
    clusters = clusters_in(plans[0][1].steps)
    assert sum(bool(cluster.panels) for cluster in clusters) == 2
    read = (tensor for cluster in clusters for tensor in cluster.inputs)
    assert {tensor.dtype.itemsize for tensor in read if tensor.size >= 256 * 256} == {1}


@pytest.mark.slow
def test_frozen_weights_follow_a_new_state():
    model, x = model_of("int8 dynamic"), example("int8 dynamic", 20)
    compiled = torch.compile(model, backend="axloom", options={"strict": True, "freeze": True})
    before = compiled(x)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state["2.weight"].qdata[5, 40:60] = 127
    model.load_state_dict(state)
    assert not torch.equal(compiled(x), before)
    assert_like_eager(compiled(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_exporting(kind, tmp_path):
    model, path = model_of(kind), tmp_path / "model.axloom"
    axloom.export(model, example(kind, 6), path=path, dynamic={"input": {0: "rows"}})
    loaded = axloom.load(path)
    for rows in (1, 20):
        x = example(kind, rows)
        assert_like_eager(torch.from_numpy(loaded(x.numpy())), model(x))
    large = [weight for weight in load_file(path).values() if weight.numel() > 1024]
    assert [weight.element_size() for weight in large] == [1, 1]
