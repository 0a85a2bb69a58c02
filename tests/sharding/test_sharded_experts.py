"""A mixture of experts sends its tokens to the experts, and never the other way."""

import pytest
import torch
from joined_passes import check_gradients
from tiny_models import DATA_GLOBS, mixtral, other_experts, tokens
from torch.testing import assert_close

import axloom
from axloom import Mesh

pytestmark = pytest.mark.usefixtures("fresh_torch")
EXPERTS = {"*experts.*": ("data", None, None)}


def moved(plan):
    return [
        (each.kind, each.is_backward) for each in plan.collectives if "handed" not in each.cause
    ]


@pytest.mark.parametrize("length", [pytest.param(6, marks=pytest.mark.slow), 600])
def test_a_layer_gathers_its_choices_and_makes_two_all_to_alls_in_each_pass(length):
    model, globs = mixtral(), {**EXPERTS, **DATA_GLOBS}
    plan = axloom.plan(model, tokens(4, length), mesh=Mesh(data=2), shardings=globs, backward=True)
    forward = [("all_gather", False), ("all_to_all", False), ("all_to_all", False)]
    assert moved(plan)[:10] == forward * 2 + [("all_to_all", True)] * 4
    assert {c.bytes for c in plan.collectives if c.kind == "all_gather"} == {4 * length * 2 * 8}


def test_an_uneven_batch_gives_eagers_logits():
    model, globs = mixtral(1), {**EXPERTS, **DATA_GLOBS}
    plan = axloom.plan(model, tokens(3), mesh=Mesh(data=2), shardings=globs)
    assert_close(plan.simulate(tokens(3)).logits, model(tokens(3)).logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"),
    [
        ("qwen3_moe", torch.float32, 1e-5),
        ("gpt_oss", torch.float32, 1e-5),
        ("deepseek_v3", torch.bfloat16, 1e-2),
    ],
)
def test_other_mixtures_keep_their_experts_in_place(kind, dtype, tolerance):
    model, globs = other_experts(kind).to(dtype), dict(DATA_GLOBS)
    for name, weight in model.model.layers[0].mlp.experts.named_parameters():
        globs[f"*.experts.{name}"] = ("data", None, None)[: weight.ndim]
    plan = axloom.plan(model, tokens(), mesh=Mesh(data=2), shardings=globs)
    assert [c.bytes for c in plan.collectives if c.kind != "all_to_all"] == [4 * 6 * 2 * 8]
    assert_close(plan.simulate(tokens()).logits, model(tokens()).logits, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("mesh", "globs"),
    [
        (Mesh(data=2), {**EXPERTS, "hidden_states": ("data", None, None)}),
        (Mesh(data=2), {"hidden_states": ("data", None, None)}),
        pytest.param(
            Mesh(model=2), {"experts.gate_up_proj": (None, "model", None)}, marks=pytest.mark.slow
        ),
    ],
)
def test_every_device_has_its_part_of_the_gradients(mesh, globs):
    block, x = mixtral(1).model.layers[0].mlp, torch.randn(4, 20, 32, requires_grad=True)
    check_gradients(block, (x,), mesh, globs)
