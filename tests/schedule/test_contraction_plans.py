"""The plans that contractions get, and the results of the code made from them."""

import math
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_harness import trace

import axloom
from axloom import pipeline
from axloom.compiler.contraction.plan import Strategy
from axloom.compiler.contraction.planner import plan_contractions
from axloom.compiler.contraction.words import in_words
from axloom.compiler.loops.ir import For, If, Mark, Store, loops_marked, parallel_loops
from axloom.hardware import MultiplyAdd
from axloom.ir.contraction import tiled_contraction
from axloom.ir.dtype import DType
from axloom.ir.kernel import clusters_in
from axloom.options import Options
from axloom.runtime.cpu.machines import FAMILIES, host_target
from axloom.targets.cpu.passes import loop_nest

pytestmark = pytest.mark.usefixtures("fresh_torch")

AVX512 = replace(FAMILIES["avx512"], cores=2)
HALVES = {torch.bfloat16: DType.BFLOAT16, torch.float16: DType.FLOAT16}


def clusters(graph, target):
    return clusters_in(pipeline.fuse(graph, Options(), target).steps)


def plan_of(graph, target=AVX512):
    (cluster,) = (c for c in clusters(graph, target) if any(map(tiled_contraction, c.nodes)))
    return plan_contractions(in_words(cluster, target)[0], target)


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact in float32, so results can be compared exactly."""
    return torch.randint(-4, 5, shape).to(dtype)


def transposed_product(g, x):
    return g.T @ x


STRATEGIES = {
    Strategy.BLOCK: (F.linear, (128, 200), (200, 200)),
    Strategy.BOTH_PACKED: (transposed_product, (301, 290), (301, 530)),
    Strategy.STREAMED: (F.linear, (9, 1100), (333, 1100)),
    Strategy.BAND: (torch.matmul, (41, 200), (200, 613)),
    Strategy.BAND_IN_PLACE: (torch.matmul, (3, 301), (301, 1100)),
    Strategy.CHAIN: (F.scaled_dot_product_attention, *[(1, 4, 128, 16)] * 3),
}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_is_chosen_where_it_suits(strategy):
    fn, *shapes = STRATEGIES[strategy]
    assert plan_of(trace(fn, *map(torch.empty, shapes)).graph).strategy is strategy


def test_planning_changes_nothing_and_repeats():
    (cluster,) = clusters(
        trace(F.linear, torch.empty(2, 64, 96), torch.empty(80, 96)).graph, AVX512
    )
    nodes = cluster.nodes
    assert plan_contractions(cluster, AVX512) == plan_contractions(cluster, AVX512)
    assert cluster.nodes is nodes


def test_a_target_with_a_faster_instruction_plans_for_it():
    dot = MultiplyAdd("vdpbf16ps", ("bfloat16", "bfloat16"), "float32", terms=2)
    target = replace(AVX512, multiply_adds=(*AVX512.multiply_adds, dot))
    for dtype, name in (torch.bfloat16, "vdpbf16ps"), (torch.float16, "fma"):
        graph = trace(F.linear, *(torch.empty(64, 64, dtype=dtype) for _ in range(2))).graph
        assert plan_of(graph, target).instruction.name == name


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("strategy", [s for s in STRATEGIES if s.streams or "BOTH" in s.name])
def test_16_bit_factors_get_the_strategy_of_float32(strategy, dtype):
    fn, *shapes = STRATEGIES[strategy]
    args = [whole_numbers(*shape, dtype=dtype) for shape in shapes]
    traced = trace(fn, *args)
    plan = plan_of(traced.graph)
    assert (plan.strategy, plan.products[0].packed.storage) == (strategy, HALVES[dtype])
    for family in "avx2", "avx512":
        (actual,) = traced.run(like=replace(FAMILIES[family], cores=2))
        assert torch.equal(actual, fn(*(each.float() for each in args)).to(dtype))


def frozen(traced, *weights):
    shapes = {tuple(weight.shape) for weight in weights}
    inputs = frozenset(tensor for tensor in traced.graph.inputs if tensor.shape in shapes)
    return replace(traced, graph=replace(traced.graph, weights=inputs))


@pytest.mark.parametrize("dtype", [*HALVES, torch.int8, torch.uint8, torch.bool])
def test_a_frozen_weight_is_packed_as_it_is_stored(dtype):
    x, w = whole_numbers(37, 1100), whole_numbers(131, 1100, dtype=dtype)
    traced = frozen(trace(lambda x, w: F.linear(x, w.float()), x, w), w)
    plan = plan_of(traced.graph)
    assert plan.strategy is Strategy.FROZEN
    assert plan.products[0].packed.storage.itemsize == w.itemsize
    for family in FAMILIES.values():
        assert torch.equal(traced.run(like=family)[0], F.linear(x, w.float()))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (partial(nn.Linear, 300, 70), (19, 300)),
        (partial(nn.Conv2d, 8, 96, 3), (2, 8, 9, 9)),
        (partial(nn.Conv2d, 8, 96, 3, padding=1), (2, 8, 7, 7)),
    ],
)
def test_a_frozen_16_bit_layer_is_packed(layer, shape, dtype):
    model, x = layer(dtype=dtype).requires_grad_(False), whole_numbers(*shape, dtype=dtype)
    for parameter in model.parameters():
        parameter.copy_(whole_numbers(*parameter.shape))
    traced = frozen(trace(model, x), *model.parameters())
    packed = [tensor.dtype for each in clusters(traced.graph, AVX512) for tensor in each.panels]
    assert packed == [HALVES[dtype]]
    (actual,) = traced.run()
    assert torch.equal(actual.flatten(), model.float()(x.float()).to(dtype).flatten())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_three_rows_keep_their_tile_when_the_weight_is_frozen(dtype):
    x, w = torch.empty(3, 301, dtype=dtype), torch.empty(301, 1100, dtype=dtype)
    assert plan_of(frozen(trace(torch.matmul, x, w), w).graph).strategy is Strategy.BAND_IN_PLACE


def test_a_decoding_is_seen_through_and_other_arithmetic_is_not():
    def storage(decode):
        x, w = torch.empty(9, 1100), torch.empty(333, 1100, dtype=torch.uint8)
        plan = plan_of(trace(lambda x, w: F.linear(x, decode(w)), x, w).graph)
        return {factor.storage for factor in plan.products[0].contraction.factors}

    assert storage(lambda w: (w >> 4).float() - 8) == {DType.FLOAT32, DType.UINT8}
    assert storage(lambda w: w.float().tanh()) == {DType.FLOAT32}


INTEGERS = [(d, d) for d in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)]


@pytest.mark.parametrize(("stored", "summed"), [*INTEGERS, (torch.int8, torch.int32)])
@pytest.mark.parametrize("strategy", [Strategy.BLOCK, Strategy.BOTH_PACKED, Strategy.BAND])
def test_an_integer_matmul_gets_a_tile_and_wraps_around(strategy, stored, summed):
    product, *shapes = STRATEGIES[strategy]
    limits = torch.iinfo(stored)
    args = [torch.randint(limits.min, limits.max, shape, dtype=stored) for shape in shapes]

    def fn(a, b):
        return product(a.to(summed), b.to(summed))

    traced = trace(fn, *args)
    plan = plan_of(traced.graph)
    assert plan.instruction.accumulator == str(summed).removeprefix("torch.")
    assert plan.instruction.terms == (1 if stored is summed else 2)
    family = FAMILIES["avx2" if strategy is Strategy.BAND else "avx512"]
    assert torch.equal(traced.run(like=replace(family, cores=2))[0], fn(*args))


def bytes_copied(block, cores, tasks, done=1, runs=None):
    """Into panels and copies of rows, by all threads, if each takes an equal run of the `tasks`.

    `done` is the iterations of the parallel loops around `block`, and `runs` how often it runs.
    """
    if runs is None:  # A thread runs it whenever it comes to another iteration of those loops.
        ends = [tasks * thread // cores for thread in range(cores + 1)]
        runs = sum(len({t * done // tasks for t in range(a, b)}) for a, b in pairwise(ends))
    total = 0
    for each in block:
        if isinstance(each, Store):
            tensor = each.targets[0].tensor
            is_copy = tensor.name.rstrip("0123456789") in ("packed", "rows", "panels")
            total += runs * tensor.dtype.itemsize * is_copy
        elif isinstance(each, If):
            sides = each.then, each.otherwise
            total += max(bytes_copied(side, cores, tasks, done, runs) for side in sides)
        elif isinstance(each, For) and each.mark is Mark.PARALLEL:
            total += bytes_copied(each.body, cores, tasks, done * each.var.extent)
        elif isinstance(each, For):
            total += bytes_copied(each.body, cores, tasks, done, runs * each.var.extent)
    return total


def bytes_packed(graph, target):
    total = 0
    for nest in (loop_nest(cluster, Options(), target) for cluster in clusters(graph, target)):
        tasks = math.prod(loop.var.extent for loop in parallel_loops(nest.body))
        total += bytes_copied(nest.body, target.cores, tasks)
    return total


def padded_convolution(x, w):
    return F.conv2d(x, w, padding=2, dilation=2)


def gated(x, gate, up):
    return F.linear(x, gate).relu() * F.linear(x, up)


PACKED = {
    "attention output": (F.linear, (128, 768), (768, 768)),
    "expansion": (F.linear, (128, 768), (3072, 768)),
    "square": (torch.matmul, (1024, 1024), (1024, 1024)),
    "weight gradient": (transposed_product, (1024, 768), (1024, 768)),
    "siblings": (gated, (256, 576), (1536, 576), (1536, 576)),
    "convolution": (padded_convolution, (1, 128, 28, 28), (256, 128, 3, 3)),
}


@pytest.mark.parametrize("family", ["avx2", "avx512"])
@pytest.mark.parametrize("name", PACKED)
def test_the_bytes_packed_do_not_grow_with_the_cores(name, family):
    fn, *shapes = PACKED[name]
    graph = trace(fn, *map(torch.empty, shapes)).graph
    two, *more = (bytes_packed(graph, replace(FAMILIES[family], cores=n)) for n in (2, 8, 16, 64))
    assert two > 0
    assert max(more) <= 2 * two, "no panel is packed by more than two threads"
    assert more[-1] <= 1.1 * two


SHARED = {
    "ragged": (F.linear, (131, 700), (613, 700)),
    "untransposed": (torch.matmul, (613, 300), (300, 131)),
    "batched": (torch.matmul, (2, 400, 500), (2, 500, 100)),
    "both transposed": (transposed_product, (501, 290), (501, 330)),
    "siblings": (gated, (128, 576), (500, 576), (500, 576)),
    "computed": (lambda x, w: F.linear(x.abs() - 1, w), (128, 700), (613, 700)),
    "convolution": (padded_convolution, (1, 64, 13, 15), (400, 64, 3, 3)),
    "in place": (lambda y, x, w: y.add_(F.linear(x, w)), (128, 613), (128, 700), (613, 700)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SHARED)
def test_shared_panels_give_eagers_results(name, dtype):
    fn, *shapes = SHARED[name]
    args = [whole_numbers(*shape, dtype=dtype).sign() for shape in shapes]
    target = replace(FAMILIES["avx512" if dtype is torch.float32 else "avx2"], cores=64)
    expected, traced = fn(*map(torch.clone, args)), trace(fn, *args)
    assert any(cluster.panels for cluster in clusters(traced.graph, target))
    results = traced.run(like=target)
    assert torch.equal(args[0] if name == "in place" else results[0], expected)


def test_shared_panels_serve_other_sizes_and_can_be_verified_and_explained(monkeypatch):
    monkeypatch.setattr(pipeline, "host_target", lambda cores: host_target(64))
    w = whole_numbers(613, 700)
    for options in {"strict": True}, {"verify": True}:
        compiled = torch.compile(lambda x: F.linear(x, w), backend="axloom", options=options)
        for rows in 131, 97, 200, 2:
            x = whole_numbers(rows, 700)
            assert torch.equal(compiled(x), F.linear(x, w))
    report = axloom.explain(F.linear, whole_numbers(131, 700), w)
    assert len(report.kernels) == 2
    assert str(report)


@pytest.mark.parametrize("columns", [112, 105])
def test_a_last_panel_of_three_registers_leaves_none_idle(columns):
    x, w, target = torch.randn(300, 40), torch.randn(40, columns), FAMILIES["avx512"]
    traced = trace(torch.matmul, x, w)
    (nest,) = (loop_nest(cluster, Options(), target) for cluster in clusters(traced.graph, target))
    widths = {loop.var.extent for loop in loops_marked(nest.body, Mark.VECTORIZE)}
    assert {16, 32, 64} <= widths
    torch.testing.assert_close(traced.run(like=target)[0], x @ w, rtol=1e-4, atol=1e-4)
