import numpy as np
import pytest
import torch
import torch.distributed as dist
from tiny_models import bert, llama, tokens
from torch import nn

import axloom
from axloom import Mesh
from axloom.errors import ShardingError
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ops.joining import split
from axloom.sharding import spmd_rules
from axloom.sharding.spmd_rules import label

MESH = Mesh(data=2, model=2)
ARRAYS = pytest.mark.parametrize("x", [torch.ones(4, 6), np.ones((4, 6))], ids=["torch", "numpy"])


def test_a_glob_that_matches_nothing_suggests_near_names():
    with pytest.raises(ShardingError, match=r"(?s)matches no.*attention\.self\.query\.weight"):
        axloom.plan(bert(1), tokens(), mesh=MESH, shardings={"*.querry.weight": ("model", None)})


def test_a_glob_that_names_a_module_suggests_its_parameters():
    with pytest.raises(
        ShardingError, match=r"nearest names are: \S+\.query\.weight, \S+\.query\.bias"
    ):
        axloom.plan(bert(1), tokens(), mesh=MESH, shardings={"*.query": ("model", None)})


@ARRAYS
@pytest.mark.parametrize(
    ("dims", "message"),
    [
        (("data",), "has rank 2, but its annotation has 1"),
        (("data", "modle"), 'no dim "modle"'),
        (("data", "data"), '"data" is used for both axis 0 and axis 1'),
        ((0, None), "0 is given for axis 0"),
    ],
)
def test_a_bad_annotation_names_its_place(x, dims, message):
    def annotated(x):
        return axloom.shard(x, *dims) + 1

    with pytest.raises(ShardingError, match=rf"(?s){message}.*shardings\['x'\]"):
        axloom.plan(lambda x: x + 1, x, mesh=MESH, shardings={"x": dims})
    with pytest.raises(ShardingError, match=rf"(?s){message}.*errors.py:\d+  return axloom.shard"):
        axloom.plan(annotated, x, mesh=MESH)


def test_globs_may_not_disagree_even_through_a_tied_weight():
    globs = {"lm_head.weight": ("model", None), "*embed_tokens*": (None, "model")}
    with pytest.raises(ShardingError, match="both match"):
        axloom.plan(llama(1, tie_word_embeddings=True), tokens(), mesh=MESH, shardings=globs)


@pytest.mark.parametrize("sizes", [{}, {"m": 0}, {"m": 2.0}, {"m": True}, {"m": "2"}])
def test_a_mesh_needs_positive_whole_sizes(sizes):
    with pytest.raises(ShardingError):
        Mesh(**sizes)


def test_arguments_of_the_wrong_kind():
    x = np.ones(4)
    with pytest.raises(TypeError, match="mesh takes"):
        axloom.plan(np.exp, x, mesh=(2, 2))
    with pytest.raises(ShardingError, match="takes a tuple"):
        axloom.plan(lambda x: x, x, mesh=MESH, shardings={"x": "data"})
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        axloom.parallelize(lambda x: x, x, mesh=MESH)
    with pytest.raises(ShardingError, match="has rank 1"):
        axloom.shard(x, "data", None)


def test_sections_that_do_not_add_up():
    with pytest.raises(ShardingError, match=r"(?s)add up|sum.*x\.split\(\[1, 2\], 1\)"):
        axloom.plan(lambda x: x.split([1, 2], 1), torch.ones(4, 6), mesh=MESH)
    with pytest.raises(ValueError, match="equal division"):
        axloom.plan(lambda x: np.split(x, 4, 1), np.ones((4, 6)), mesh=MESH)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [([(0, None)], "2 outputs, not 1"), ([(0, None), (0,)], "output 1 has 2 axes, not 1")],
)
def test_the_reverse_rule_refuses_a_wrong_count_or_rank(outputs, message):
    build = GraphBuilder()
    split(build, build.input("x", (4, 6), DType.FLOAT32), 1, [2, 4])
    with pytest.raises(ShardingError, match=message):
        spmd_rules.reverse(label(*build.finish([]).nodes), outputs, [2])


@ARRAYS
def test_a_branch_on_data_names_its_line(x):
    def branching(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(ShardingError, match=r"(?s)cannot be sharded.*if x\.sum\(\) > 0"):
        axloom.plan(branching, x, mesh=MESH)


@ARRAYS
def test_a_plan_simulates_only_the_call_that_it_is_for(x):
    with pytest.raises(ShardingError, match="another call"):
        axloom.plan(lambda x: x + 1, x, mesh=MESH).simulate(x[:2])


def test_a_plan_notices_a_changed_setting():
    model, x = nn.Sequential(nn.LeakyReLU(0.1)), torch.ones(4)
    plan = axloom.plan(model, x, mesh=MESH)
    model[0].negative_slope = 0.2
    with pytest.raises(ShardingError, match="another call"):
        plan.simulate(x)


def test_effects_that_a_trace_cannot_repeat_are_refused_and_undone():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = Counting(4, 4)
    model.calls, weight = 0, model.weight
    with pytest.raises(ShardingError, match="assigns to its attribute calls"):
        axloom.plan(model, torch.ones(4), mesh=MESH)
    assert (model.calls, model.weight is weight) == (0, True)


def test_a_write_to_an_aliased_argument_is_refused():
    x = torch.ones(4)
    plan = axloom.plan(lambda a, b: a.add_(1) + b, x, x.clone(), mesh=MESH)
    with pytest.raises(ShardingError, match="shares memory"):
        plan.simulate(x, x[:])


def test_a_mesh_that_is_not_the_world_is_refused_before_any_communication(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ShardingError, match="4 devices, but the world has 2"):
        axloom.parallelize(nn.Linear(4, 4), torch.ones(4), mesh=MESH)
    with pytest.raises(ShardingError, match="matches no"):
        axloom.parallelize(nn.Linear(4, 4), torch.ones(4), mesh=Mesh(m=2), shardings={"w": ("m",)})
    assert not dist.is_initialized()
