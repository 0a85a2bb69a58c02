"""Sorting, `topk`, searches, running extremes and scans, against eager's stable sort."""

import math
from dataclasses import replace

import pytest
import torch
from nest_interpreter import interpret_nest
from torch_harness import trace

import axloom
from axloom import pipeline
from axloom.ir.graph import Sort
from axloom.ir.kernel import clusters_in
from axloom.options import Options
from axloom.runtime.cpu.machines import FAMILIES
from axloom.targets.cpu.passes import loop_nest

SPECIAL = [0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf, 1e-40, -1e-40]
slow = pytest.mark.slow


def data(*shape, dtype=torch.float32):
    """It has many ties, and the dtype's special values."""
    if dtype.is_floating_point:
        x, special = (torch.randn(shape) * 30).round().to(dtype) / 4, SPECIAL
    elif dtype is torch.bool:
        return torch.rand(shape) < 0.5
    else:
        x = torch.randint(100, shape).to(dtype)
        special = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    rare = torch.tensor(special, dtype=dtype)[torch.randint(len(special), shape)]
    return torch.where(torch.rand(shape) < 0.1, rare, x)


def assert_same(actual, expected):
    for own, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(own, wanted, rtol=0, atol=0, equal_nan=True)
        if own.is_floating_point():
            assert torch.equal(own.signbit() & (own == 0), wanted.signbit() & (wanted == 0))


def best(x, k, dim=-1, largest=True):
    """`topk`, with ties in order of position."""
    return [part.narrow(dim, 0, k) for part in x.sort(dim=dim, descending=largest, stable=True)]


def compiled(function, **settings):
    return torch.compile(function, backend="axloom", options={"strict": True}, **settings)


@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.bfloat16, torch.int64),
        *(pytest.param(dtype, marks=slow) for dtype in (torch.float32, torch.uint8)),
        *(pytest.param(getattr(torch, name), marks=slow) for name in ("float64", "float16")),
        *(pytest.param(getattr(torch, name), marks=slow) for name in ("int32", "int16", "int8")),
        pytest.param(torch.bool, marks=slow),
    ],
)
def test_every_dtype_keeps_eagers_stable_order(compiler, dtype):
    def both(x):
        return *x.sort(dim=1, stable=True), *x.sort(dim=0, descending=True, stable=True)

    x = data(5, 19, 3, dtype=dtype)
    assert_same(compiler.compile(both)(x), both(x))


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.int64, marks=slow)])
@pytest.mark.parametrize(
    "family", ["avx512", *(pytest.param(f, marks=slow) for f in ("avx2", "neon"))]
)
@pytest.mark.parametrize(("planned", "wanted"), [(700, 3), pytest.param(7, 5, marks=slow)])
def test_one_plan_serves_every_length(family, dtype, planned, wanted):
    traced = trace(
        lambda x, y: (*x.sort(), *x.topk(y.shape[0])),
        *(data(2, planned, dtype=dtype), torch.empty(wanted)),
        dynamic=True,
    )
    run = traced.executable(like=FAMILIES[family])
    for length in (*range(2, 20), 127, 128, 129, 383, 1024, 1025, 2177, 9000):
        for k in {2, min(length, 9), length // 2 + 1, length}:
            x = data(2, length, dtype=dtype)
            x[1] = x[1].sort().values if k % 2 else x[1].clamp(-5, 5)
            x = x.clamp(-(2**40), 2**40) if length % 2 else x  # Pairs of these keys are packed.
            sizes = [{2: 2, planned: length, wanted: k}[size] for size in traced.sizes]
            assert_same(run([x], tuple(sizes)), (*x.sort(stable=True), *best(x, k)))


@pytest.mark.parametrize(
    ("dtype", "k"),
    [
        *((torch.float32, 40), (torch.int32, 65_000)),
        *(
            pytest.param(dtype, k, marks=slow)
            for dtype in (torch.float64, torch.int64)
            for k in (7, 65_000)
        ),
    ],
)
def test_a_long_row_is_sorted_in_chunks(dtype, k):
    x = data(65_000, dtype=dtype)
    x = x.clamp(-99, 99) if dtype is torch.int64 else x
    traced, target = (
        trace(lambda x: x.topk(k, largest=False), x),
        replace(FAMILIES["avx2"], cores=4),
    )
    clusters = clusters_in(pipeline.fuse(traced.graph, Options(), target).steps)
    assert sum(isinstance(node, Sort) for each in clusters for node in each.nodes) == 2
    assert_same(traced.run(like=target), best(x, k, largest=False))


def test_one_long_row_of_integers_is_left_to_pytorch_but_exports(tmp_path):
    def ordered(x):
        return (x + 1).sort().values * 2

    x = torch.randint(1000, (40_000,), dtype=torch.int32)
    assert torch.equal(compiled(ordered)(x), ordered(x))
    assert [call.operation for call in axloom.explain(ordered, x).library_calls] == ["sort"]
    axloom.export(ordered, x, path=tmp_path / "sort.axloom")
    assert axloom.load(tmp_path / "sort.axloom")(x.numpy()).tolist() == ordered(x).tolist()


def test_the_single_best_is_the_first_of_its_ties(compiler):
    x = data(30, 9)
    found = compiler.compile(lambda x: (*x.topk(1), *x.topk(1, 0, largest=False)))(x)
    assert_same(found, (*best(x, 1), *best(x, 1, 0, largest=False)))


def test_a_router_is_one_loop_nest_that_the_interpreter_agrees_with():
    def route(x):
        weights, experts = x.softmax(-1).topk(2)
        return weights / weights.sum(-1, keepdim=True), experts

    x, target = torch.randn(6, 10), FAMILIES["avx2"]
    traced = trace(route, x)
    (cluster,) = clusters_in(pipeline.fuse(traced.graph, Options(), target).steps)
    found = interpret_nest(loop_nest(cluster, Options(), target), [x.numpy()])
    by_dtype = {each.dtype: each for each in map(torch.from_numpy, found)}
    torch.testing.assert_close((by_dtype[torch.float32], by_dtype[torch.int64]), route(x))
    torch.testing.assert_close(tuple(traced.run()), route(x))


def test_gradients_and_layouts(compiler):
    def function(x):
        return x.T.sort(0).values * 2, x.exp().topk(3, 0).values, x.cummax(1).values

    compiler.check(function, torch.randn(7, 9, requires_grad=True), gradients=True)


def test_tiny_tensors(compiler):
    def function(one, row, empty):
        sorts = one.sort(), one.topk(1), one.cummin(0), row.sort(0), row.topk(0), empty.sort(0)
        return sorts, torch.searchsorted(empty[:, 0], row), row.argsort()

    compiler.check(function, torch.tensor(2.0), torch.randn(1, 4), torch.empty(0, 3))


def test_too_large_a_k_is_refused():
    top = compiled(lambda x: x.topk(5), dynamic=True)
    assert len(top(torch.randn(9)).values) == 5
    with pytest.raises(RuntimeError, match=r"out of range|not in range"):
        top(torch.randn(4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, pytest.param(torch.bool, marks=slow)])
def test_running_extremes_give_the_last_position(compiler, dtype):
    x = data(6, 70, dtype=dtype)
    x[:3] = x[:3].nan_to_num()
    compiler.check(lambda x: (x.cummax(1), x.cummin(1), x.cummin(0)), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float64, marks=slow)])
def test_running_extremes_keep_the_sign_of_the_last_zero(dtype):
    def extremes(x):
        return *x.cummax(1), *x.cummin(1), *x.cummax(0)

    x = torch.randn(5, 70, dtype=dtype) * 0
    assert_same(compiled(extremes)(x), extremes(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_search_takes_eagers_steps_even_where_a_row_is_not_sorted(dynamic):
    def searches(rows, x):
        return torch.searchsorted(rows, x), torch.bucketize(x, rows[0], right=True, out_int32=True)

    search = compiled(searches, dynamic=dynamic)
    for length in (2, 16, 17, 300, 70_000) if dynamic else (11, 256):
        rows, x = data(3, length), data(3, 50)
        rows[:2] = rows[:2].sort().values
        assert_same(search(rows, x), searches(rows, x))


def test_a_search_promotes_and_takes_a_sorter(compiler):
    def searches(row, x):
        ordered, order = row.sort(stable=True)
        by_sorter = torch.searchsorted(row, x, side="right", sorter=order)
        return by_sorter, torch.searchsorted(ordered, 40.5), torch.bucketize(7, ordered)

    compiler.check(searches, data(9, dtype=torch.int32), data(4, 5))


def test_vector_sums_of_weights_never_fall():
    x = torch.rand(3, 1001) ** 2 * (torch.rand(3, 1001) < 0.5)
    sums = compiled(lambda x: x.double().cumsum(1))(x)
    torch.testing.assert_close(sums, x.double().cumsum(1))
    assert torch.equal(sums.diff().sign(), x[:, 1:].double().sign())


def test_float64_terms_are_summed_in_order():
    terms = [0] * 7 + [-1e308, 1e308, 1e308, -1e308, 0, 0, 1e17, -1e17, 1] + [0.1] * 100
    x = torch.tensor(terms, dtype=torch.float64)
    assert torch.equal(compiled(lambda x: x.cumsum(0))(x), x.cumsum(0))


def test_no_guard_narrows_a_declared_range():
    def function(x):
        return x.argmax(), *x.sort(stable=True), *x.topk(2), *x.cummax(0)

    for limits in ({}, {"min": 2, "max": 2**40}):
        torch.compiler.reset()
        torch._dynamo.mark_dynamic(x := torch.randn(9), 0, **limits)
        assert_same(compiled(function)(x), function(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_the_first_extreme_of_a_long_row_wins(dtype):
    def extremes(x):
        return *x.max(1), x.argmin(1), x.argmax(0), x.argmax(), x.amin(1)

    x = data(40, 2100, dtype=dtype)
    lowest = -math.inf if dtype.is_floating_point else 0
    x[:30], x[0], x[:, 0] = x[:30].nan_to_num(), lowest, lowest
    torch.testing.assert_close(compiled(extremes)(x), extremes(x), equal_nan=True)


def test_rows_are_sharded_and_the_sorted_axis_is_gathered():
    def function(x):
        return x.topk(2), x.cummax(1)

    x = torch.randn(6, 8)
    for cut, communicates in (("m", None), False), ((None, "m"), True):
        plan = axloom.plan(function, x, mesh=axloom.Mesh(m=2), shardings={"x": cut}, strict=True)
        assert bool(plan.collectives) == communicates
        torch.testing.assert_close(plan.simulate(x), function(x))
