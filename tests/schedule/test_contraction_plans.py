"""The plans that contractions get, and the results of the code made from them."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_harness import assert_matches, trace

from axloom import pipeline
from axloom.compiler.contraction.plan import Strategy
from axloom.compiler.contraction.planner import plan_contractions
from axloom.hardware import MultiplyAdd
from axloom.ir.contraction import tiled_contraction
from axloom.ir.dtype import DType
from axloom.ir.kernel import clusters_in
from axloom.options import Options
from axloom.runtime.cpu.machines import FAMILIES

pytestmark = pytest.mark.usefixtures("fresh_torch")

AVX512 = replace(FAMILIES["avx512"], cores=2)
HALVES = {torch.bfloat16: DType.BFLOAT16, torch.float16: DType.FLOAT16}


def clusters(graph, target):
    return clusters_in(pipeline.fuse(graph, Options(), target).steps)


def plan_of(graph, target=AVX512):
    (cluster,) = (c for c in clusters(graph, target) if any(map(tiled_contraction, c.nodes)))
    return plan_contractions(cluster, target)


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
    assert plan.products[0].packed.storage.itemsize == stored.itemsize
    family = FAMILIES["avx2" if strategy is Strategy.BAND else "avx512"]
    assert torch.equal(traced.run(like=replace(family, cores=2))[0], fn(*args))
