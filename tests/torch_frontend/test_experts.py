"""The grouped matmuls of a mixture of experts."""

import pytest
import torch
from torch_harness import trace

import axloom
from axloom import pipeline
from axloom.compiler.loops.ir import For, statements_in
from axloom.ir.contraction import tiled_contraction
from axloom.ir.expr import lookups_in
from axloom.ir.kernel import clusters_in
from axloom.options import Options
from axloom.runtime.cpu.machines import host_target
from axloom.targets.cpu.passes import loop_nest


def small_integers(*shape):
    """Their products and sums are exact."""
    return torch.randint(-2, 3, shape).bfloat16()


def ends(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("offsets", [(0, 17, 17, 40), (1, 2, 2, 3)])
def test_forward_and_backward(compiler, offsets):
    x, w = small_integers(offsets[-1], 32), small_integers(4, 24, 32)
    ours = compiler.compile(lambda x, w, offs: torch._grouped_mm(x, w.mT, offs))
    grad, results = small_integers(len(x), 24), []
    for function in (ours, lambda x, w, offs: torch._grouped_mm(x, w.mT, offs)):
        given = x.clone().requires_grad_(), w.clone().requires_grad_()
        y = function(*given, ends(*offsets))
        results.append((y, *torch.autograd.grad(y, given, grad)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_groups_of_columns_and_plain_batches(compiler):
    def products(w, x, offs):
        return torch._grouped_mm(w, x, offs), torch._grouped_mm(w, w.mT)

    compiler.check(products, small_integers(3, 8, 16), small_integers(16, 24), ends(8, 8, 24))


def both(x, w, offs):
    return torch._grouped_mm(x, w, offs), torch._grouped_mm(x.T, x, offs)


def test_one_plan_serves_any_groups_and_keeps_them_apart():
    ours = torch.compile(both, backend="axloom", options={"strict": True})
    w = small_integers(3, 16, 16)
    w[1, 0, 0] = torch.nan
    for offs in ends(5, 9, 70), ends(0, 0, 3), ends(33, 34, 35), ends(50, 50, 50):
        x = small_integers(offs[-1], 16)
        x[-1, 1] = torch.inf
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(ours(x, w, offs), both(x, w, offs), equal_nan=True)
    with pytest.raises(IndexError):
        ours(x, w, ends(9, 5, 50))


def test_sums_stop_where_the_data_says():
    graph = trace(both, small_integers(99, 32), small_integers(3, 32, 32), ends(5, 9, 99)).graph
    target = host_target(2)
    clusters = clusters_in(pipeline.fuse(graph, Options(), target).steps)
    nests = [
        loop_nest(c, Options(), target) for c in clusters if any(map(tiled_contraction, c.nodes))
    ]
    loops = [[s for s in statements_in(nest.body) if isinstance(s, For)] for nest in nests]
    assert [any(lookups_in(loop.conditions) for loop in own) for own in loops] == [True, True]


def test_a_histogram_has_eagers_bins(compiler):
    x = torch.cat([torch.arange(-2, 72) / 10, torch.tensor([torch.nan, torch.inf])])
    compiler.check(lambda x: (x.histc(8, 0, 7), x.double().histc(10, 0.1, 1.1)), x)


@pytest.fixture
def mixtral():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, use_cache=False, initializer_range=0.2)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.slow
def test_mixtral_trains_natively(mixtral):
    ids, results = torch.randint(50, (2, 20)), []
    ours = torch.compile(mixtral, backend="axloom", fullgraph=True, options={"strict": True})
    for model in (ours, mixtral):
        loss = model(ids, labels=ids).loss
        results.append((loss, *torch.autograd.grad(loss, list(mixtral.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_mixtral_exports_with_a_free_length(mixtral, tmp_path):
    path, free = tmp_path / "mixtral.axloom", {"input_ids": {1: "length"}}
    axloom.export(mixtral.eval(), torch.randint(50, (1, 9)), path=path, dynamic=free)
    loaded = axloom.load(path)
    for length in (1, 2, 9, 70):
        ids = torch.randint(50, (1, length))
        logits = torch.from_numpy(loaded(ids.numpy())["logits"])
        torch.testing.assert_close(logits, mixtral(ids).logits, rtol=1e-4, atol=1e-4)
