import inspect

import numpy as np
import pytest
import torch
from tiny_models import BERT_GLOBS, DATA_GLOBS, LLAMA_GLOBS, bert, gpt2, llama, tokens
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import axloom
from axloom import Mesh
from axloom.errors import FallbackError, ShardingError
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.planning import Planner
from axloom.ir import codec
from axloom.options import Options

TWO = Mesh(m=2)


def kinds(plan):
    return [collective.kind for collective in plan.collectives]


def checked_plan(function, *args, mesh=TWO, **shardings):
    plan = axloom.plan(function, *args, mesh=mesh, shardings=shardings)
    assert_close(plan.simulate(*args), function(*args), rtol=1e-4, atol=1e-4, equal_nan=True)
    return plan


def arrays(*shapes):
    return [np.random.default_rng(k).standard_normal(shape) for k, shape in enumerate(shapes)]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("make", "globs"), [(bert, BERT_GLOBS), (llama, LLAMA_GLOBS)])
def test_two_globs_give_two_all_reduces_a_layer(make, globs, attention):
    model, mask = make(attn_implementation=attention), {"attention_mask": tokens(3) > 9}
    globs = {**globs, **DATA_GLOBS, "attention_mask": ("data", None)}
    settings = {"mesh": Mesh(data=2, model=2), "shardings": globs}
    plan = axloom.plan(model, tokens(3), kwargs=mask, strict=True, **settings)
    assert [(each.kind, each.mesh_dim) for each in plan.collectives] == [
        ("all_reduce", "model")
    ] * 4
    assert sum("model" in dims for dims in plan.placements.values()) == (20 if make is bert else 14)
    assert_close(plan.simulate(tokens(3), **mask)[0], model(tokens(3), **mask)[0])


def test_the_backward_pass_adds_two_all_reduces_a_layer():
    plan = axloom.plan(bert(), tokens(), mesh=Mesh(model=2), shardings=BERT_GLOBS, backward=True)
    assert kinds(plan) == ["all_reduce"] * 8
    assert [each.is_backward for each in plan.collectives] == [False] * 4 + [True] * 4
    assert all("modeling_bert.py" in each.lines[0].file for each in plan.collectives)


def test_gpt2_splits_its_fused_weight_and_returns_its_cache():
    model, globs = gpt2(), {"*.c_attn.weight": (None, "m"), "*.c_proj.weight": ("m", None)}
    plan = axloom.plan(model, tokens(), mesh=TWO, shardings=globs)
    ours, theirs = plan.simulate(tokens()), model(tokens())
    assert_close(ours.logits, theirs.logits)
    assert_close(ours.past_key_values.layers[1].keys, theirs.past_key_values.layers[1].keys)
    assert kinds(plan) == ["all_reduce"] * 4


def test_a_model_on_the_meta_device_plans_for_many_devices():
    with torch.device("meta"):
        model = llama(hidden_size=8192, intermediate_size=28672, num_attention_heads=64,
                      num_key_value_heads=8)  # fmt: skip
    ids = torch.empty(64, 2048, dtype=torch.int64, device="meta")
    plan = axloom.plan(model, ids, mesh=Mesh(data=64, model=8), shardings=LLAMA_GLOBS | DATA_GLOBS)
    assert [(each.kind, each.bytes) for each in plan.collectives] == [("all_reduce", 2**26)] * 4
    with pytest.raises(ShardingError, match="meta device"):
        plan.simulate(ids)


def test_the_printed_plan_says_what_goes_where_and_why():
    def mlp(x, up, down):
        return np.tanh(np.maximum(x @ up, 0) @ down)

    plan = checked_plan(mlp, *arrays((4, 8), (8, 32), (32, 8)), up=(None, "m"))
    rows = [" ".join(line.split()) for line in str(plan).splitlines()]
    assert rows[0] == "Mesh(m=2): 2 devices, 1 all_reduce"
    assert "inputs: 2.2 KiB of 4.2 KiB" in rows
    assert 'down float64[32, 8] (m, None) from "up"' in rows
    assert "all_reduce over m, 256 B" in rows
    assert 'matmul sums along an axis that "up" cuts, and tanh needs it whole' in rows
    (line,) = plan.collectives[0].lines
    assert (line.file, line.line) == (__file__, inspect.getsourcelines(mlp)[1] + 1)


def test_partial_results_are_added_up_and_reduced_once():
    def branches(x, a, b, bias):
        return np.exp((2 * (x @ a) - (x @ b).T.T / 3 + bias).mean(0) / 100)

    plan = checked_plan(branches, *arrays((6, 8), (8, 5), (8, 5), (5,)), x=(None, "m"))
    assert [(each.kind, each.bytes) for each in plan.collectives] == [("all_reduce", 5 * 8)]


def test_a_partial_result_is_not_scaled_by_what_may_be_infinite():
    x, scale = np.array([[3.0, -1.0], [3.0, -1.0]]), np.array([np.inf, 0.0])
    checked_plan(lambda x, scale: x.sum(1) * scale, x, scale, x=(None, "m"))
    checked_plan(lambda x: x.sum(1) * np.inf, x, x=(None, "m"))


def test_a_partial_integer_wraps_before_it_is_widened():
    x = np.full((3, 4), 100, np.int8)
    checked_plan(lambda x: x.sum(1, dtype=np.int8).astype(np.int64), x, x=(None, "m"))


def test_nan_and_ties_survive_a_maximum_over_devices():
    x = np.array([[1.0, 5.0, 5.0, 2.0], [0.0, 9.0, np.nan, np.nan]])
    plan = checked_plan(lambda x: (x.max(1), x.argmax(1)), x, x=(None, "m"))
    assert set(kinds(plan)) == {"all_reduce"}


@pytest.mark.parametrize(
    ("given", "asked", "expected"),
    [
        ((None, "m"), (None, None), ["all_reduce"]),
        ((None, "m"), ("m", None), ["reduce_scatter"]),
        (("m", None), (None, None), ["all_gather"]),
        (("m", None), (None, "m"), ["all_to_all"]),
        ((None, None), (None, "m"), []),
    ],
)
@pytest.mark.parametrize("devices", [2, 4])
def test_each_reshard_is_the_collective_made_for_it(given, asked, expected, devices):
    def product(x, w):
        return axloom.shard(x @ w, *asked)

    whole = {"w": (None, None)} if given[0] else {}
    args = arrays((5, 9), (9, 6))
    assert kinds(checked_plan(product, *args, mesh=Mesh(m=devices), x=given, **whole)) == expected


def test_a_cut_axis_passes_through_reshapes_as_an_inner_factor():
    def attend(q, k):
        scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT)
        return scores.softmax(-1).unflatten(0, (3, 5))

    q, k = torch.randn(2, 3, 5, 4, 6)
    plan = checked_plan(attend, q, k, mesh=Mesh(a=2, b=3), q=("a", "b", None, None))
    assert kinds(plan) == []
    assert plan.placements["k"] == ("a", "b", None, None)


def test_a_cut_vocabulary_is_never_gathered():
    def loss(ids, table):
        return functional.cross_entropy(functional.embedding(ids, table) @ table.T, ids.roll(1))

    ids, table = torch.arange(11), torch.randn(11, 4, requires_grad=True)
    with torch.no_grad():
        checked_plan(loss, ids, table, mesh=Mesh(m=3), table=("m", None))
    plan = axloom.plan(loss, ids, table, mesh=Mesh(m=3), shardings={"table": ("m", None)})
    assert set(kinds(plan)) == {"all_reduce"}
    with pytest.raises(IndexError):
        plan.simulate(ids + 1, table)
    assert_close(plan.simulate(ids, table), loss(ids, table))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, labels: torch.stack([x, -x]),
        lambda x, labels: x[torch.arange(5), labels],
        lambda x, labels: x[torch.arange(5)[:, None], torch.arange(2) * 2 + 1],
        lambda x, labels: x.index_put((torch.arange(5), labels), x[:, 0]),
    ],
)
def test_an_operation_on_each_row_needs_no_collective(function):
    plan = checked_plan(function, torch.randn(5, 4), torch.arange(5) % 4, x=("m", None))
    assert (kinds(plan), plan.conflicts) == ([], [])


def test_counting_wraps_and_is_checked_as_any_index():
    x = np.arange(24.0).reshape(6, 4)
    assert kinds(checked_plan(lambda x: x[np.arange(6), x.argmin(1)], x, x=("m", None))) == []
    x = torch.from_numpy(x)
    checked_plan(lambda x: (x[torch.arange(6) - 1], x[5 - torch.arange(6)]), x, x=("m", None))
    plan = axloom.plan(lambda x: x[torch.arange(6) + 1], x, mesh=TWO, shardings={"x": ("m", None)})
    with pytest.raises(IndexError):
        plan.simulate(x)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_loop_kernel_shards_with_no_rule(convert):
    @axloom.kernel
    def distances(a, b):
        def distance(i, j):
            return axloom.sum_over(a.shape[1], lambda k: abs(a[i, k] - b[j, k]))

        return axloom.compute((len(a), len(b)), distance)

    args = list(map(convert, arrays((5, 6), (7, 6))))
    plan = checked_plan(lambda a, b: distances(a, b), *args, a=(None, "m"))
    assert (plan.placements["b"], kinds(plan)) == ((None, "m"), ["all_reduce"])


@pytest.mark.parametrize(
    ("split", "scalars"),
    [
        (lambda x: x.chunk(3, 1), ()),
        (lambda x: x.split([1, 2, 3], -1), ()),
        (lambda x: x.split(6, -1), ()),
        (lambda x, size, axis: x.split([size, 6 - size], axis), (2, -1)),
        (
            lambda x, n, axis: x.split([int(n), 6 - int(n)], int(axis)),
            torch.tensor([2, 1]).unbind(),
        ),
        (lambda x, n, axis: x.split([n, 6 - n], axis), torch.tensor([2, 1]).unbind()),
    ],
)
def test_split_keeps_the_other_axes_cut(split, scalars):
    plan = checked_plan(split, torch.randn(4, 6), *scalars, x=("m", None))
    assert kinds(plan) == []
    if scalars:
        with pytest.raises(ShardingError, match="another call"):
            plan.simulate(torch.randn(4, 6), scalars[0] + 1, scalars[1])


@pytest.mark.parametrize("sections", [3, [1, 4], np.array([1, 4]), np.int64(2)])
def test_numpy_split_never_gathers(sections):
    def parts(x, sections, axis):
        return [part + 1 for part in np.split(x, sections, axis)]

    (x,) = arrays((4, 6))
    assert kinds(checked_plan(parts, x, sections, -1, x=("m", None))) == []
    assert "all_gather" not in kinds(checked_plan(parts, x, sections, -1, x=(None, "m")))


@pytest.mark.parametrize(("rows", "gathered"), [(2, "x"), (4096, "w")])
def test_a_conflict_is_settled_by_gathering_the_smaller_operand(rows, gathered):
    def product(x, w):
        return x @ w

    args, shardings = arrays((rows, 64), (64, 128)), {"x": ("m", None), "w": (None, "m")}
    plan = checked_plan(product, *args, **shardings)
    assert kinds(plan) == ["all_gather"]
    assert f"of {gathered}," in plan.collectives[0].cause
    assert plan.conflicts[0].startswith("mesh_dim_reused")
    assert plan.conflicts[0].splitlines()[0] in str(plan)
    with pytest.raises(ShardingError, match=r"(?s)mesh_dim_reused.*return x @ w"):
        axloom.plan(product, *args, mesh=TWO, shardings=shardings, strict=True)


def test_an_array_that_is_passed_twice_has_both_names():
    (x,) = arrays((4, 6))
    assert kinds(checked_plan(lambda a, b: a @ b.T, x, x, b=(None, "m"))) == ["all_reduce"]


def test_a_tie_is_reported_and_under_strict_refused():
    args, settings = arrays(8, 8), {"mesh": Mesh(a=2, b=2), "shardings": {"x": ("a",), "y": ("b",)}}
    plan = checked_plan(lambda x, y: x + y, *args, mesh=settings["mesh"], **settings["shardings"])
    assert plan.conflicts[0].startswith("tie")
    with pytest.raises(ShardingError, match="tie"):
        axloom.plan(lambda x, y: x + y, *args, strict=True, **settings)


def test_an_axis_shorter_than_its_mesh_dim_stays_whole_and_the_plan_says_so():
    plan = checked_plan(lambda x: x * 2, *arrays((3, 8)), mesh=Mesh(m=4), x=("m", None))
    assert plan.placements == {"x": (None, None)}
    assert "axis 0 of x is not cut by m" in str(plan)


def test_an_uncompiled_operation_gets_whole_tensors():
    def ordered(x):
        return x.logcumsumexp(1)

    plan = checked_plan(ordered, torch.randn(4, 6), x=("m", None))
    assert "logcumsumexp runs uncompiled" in plan.collectives[0].cause
    with pytest.raises(FallbackError):
        axloom.plan(ordered, torch.randn(4, 6), mesh=TWO, strict=True)


def test_simulate_writes_to_arguments_and_buffers():
    ours, theirs, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), torch.randn(5, 3)
    plan = axloom.plan(ours, x, mesh=TWO, shardings={"input": ("m", None)})
    assert_close(plan.simulate(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())

    def add_to(x):
        axloom.shard(x, "m")[1:] += 1

    array = np.zeros(5)
    axloom.plan(add_to, array, mesh=TWO).simulate(array)
    assert array.tolist() == [0, 1, 1, 1, 1]


def test_shard_changes_nothing_without_a_mesh():
    def doubled(x):
        return axloom.shard(x * 2, "m", None) + 1

    x = torch.ones(2, 3)
    assert axloom.shard(x, "m", None) is x
    assert_close(torch.compile(doubled, backend="axloom", fullgraph=True)(x), x * 3)
    assert_close(axloom.jit(doubled, strict=True)(x.numpy()), x.numpy() * 3)


def test_a_patched_pytorch_shares_no_plan_with_the_original(monkeypatch):
    """The traced graph is the same, but its translation calls the replacement."""

    def stored_plan():
        planner = Planner(axloom.Mesh(data=2), {}, Options())
        call = ModelCall(None, torch.nn.functional.celu, (torch.ones(4),), {})
        return codec.dumps(planner.first(call).for_rank((0,)))

    with monkeypatch.context() as patch:
        patch.setattr(torch, "expm1", lambda x: x.sin())
        patched = stored_plan()
    assert stored_plan() != patched
