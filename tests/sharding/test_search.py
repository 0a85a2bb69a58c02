"""Automatic plans, and sequence parallelism."""

import re
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from joined_passes import check_gradients
from tiny_models import BERT_GLOBS, DATA_GLOBS, LLAMA_GLOBS, SIZES, bert, llama, tokens
from torch import nn
from torch.testing import assert_close
from unet import UNet

import axloom
from axloom import Mesh
from axloom.errors import ShardingError
from axloom.sharding.search import revision

ROWS, GRID = ("model", None), Mesh(data=2, model=2)
SEQUENCE = {"*.mlp()": (None, "model", None)}
WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}


def kinds(plan):
    return Counter((each.kind, each.is_backward) for each in plan.collectives)


def outline(plan):
    return plan.placements, Counter((c.kind, c.mesh_dim, c.bytes) for c in plan.collectives)


def mlp(x, up, down):
    return np.tanh(np.maximum(x @ up, 0) @ down)


def mlp_arrays(rows):
    return [np.zeros(shape, np.float32) for shape in ((rows, 512), (512, 2048), (2048, 512))]


def t5(layers, hidden_size=32, intermediate_size=48, num_attention_heads=4):
    sizes = {"d_model": hidden_size, "d_ff": intermediate_size, "num_heads": num_attention_heads}
    sizes |= {"d_kv": hidden_size // num_attention_heads, "vocab_size": 50, "use_cache": False}
    config = transformers.T5Config(**sizes, num_layers=layers, num_decoder_layers=layers)
    return transformers.T5ForConditionalGeneration(config).eval()


def mixtral(layers, **sizes):
    sizes = {**SIZES, **sizes, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=layers, use_cache=False)
    return transformers.MixtralForCausalLM(config).eval()


T5_GLOBS = {"*.q.weight": ROWS, "*.wi.weight": ROWS, "*input_ids": ("data", None)}
EXPERTS = {"*.experts.*": ("data", None, None), "*.q_proj.weight": ROWS, **DATA_GLOBS}
SPLIT_EXPERTS = {"*.gate_up_proj": (None, "model", None), "*.q_proj.weight": ROWS, **DATA_GLOBS}
BY_HAND = {
    bert: [BERT_GLOBS | DATA_GLOBS, {"input_ids": ("data", "model")}],
    llama: [LLAMA_GLOBS | DATA_GLOBS, LLAMA_GLOBS | DATA_GLOBS | {"*.mlp()": ("data", *ROWS)}],
    t5: [T5_GLOBS],
    mixtral: [EXPERTS, SPLIT_EXPERTS],
    UNet: [{"x": ("data", None, "model", None)}, {"x": (None, None, "data", "model")}],
}


def call_of(make, is_wide):
    torch.manual_seed(0)
    if make is UNet:
        side = 128 if is_wide else 16
        return UNet(32 if is_wide else 4, 2), torch.randn(2, 3, side, side), {}
    ids = tokens(2, 64 if is_wide else 6)
    keywords = {"decoder_input_ids": ids.flip(1)} if make is t5 else {}
    return make(2, **WIDE) if is_wide else make(1), ids, keywords


@pytest.mark.slow
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("make", BY_HAND)
def test_no_plan_by_hand_is_predicted_to_be_faster(make, backward):
    model, x, keywords = call_of(make, is_wide=True)
    settings = {"mesh": GRID, "kwargs": keywords, "backward": backward}
    found = axloom.plan(model, x, shardings="auto", **settings).predicted
    for shardings in BY_HAND[make]:
        by_hand = axloom.plan(model, x, shardings=shardings, **settings).predicted
        assert found.seconds <= by_hand.seconds


@pytest.fixture
def quick_links(monkeypatch):
    """Tiny models are then worth dividing."""
    prices = revision.SECONDS._replace(packed=0, sent=1e-12, collective=1e-9)
    monkeypatch.setattr(revision, "SECONDS", prices)


@pytest.mark.parametrize(
    "make", [llama, *(pytest.param(m, marks=pytest.mark.slow) for m in (bert, t5, mixtral, UNet))]
)
def test_an_automatic_plan_gives_eagers_result(make, quick_links):
    model, x, keywords = call_of(make, is_wide=False)
    plan = axloom.plan(model, x, mesh=GRID, shardings="auto", kwargs=keywords)
    assert plan.collectives
    ours, theirs = plan.simulate(x, **keywords), model(x, **keywords)
    assert_close(ours[0], theirs[0], rtol=1e-4, atol=1e-4)


def test_few_rows_cut_the_weights_and_many_cut_the_batch():
    few, many = (
        axloom.plan(mlp, *mlp_arrays(rows), mesh=Mesh(m=4), shardings="auto") for rows in (3, 4096)
    )
    assert (few.placements["up"], few.placements["down"]) == ((None, "m"), ("m", None))
    assert (many.recipe, many.collectives) == ({"shardings": {"x": ("m", None)}}, [])
    assert 'Reproduced by:\n  shardings={\n      "x": ("m", None),\n  }' in str(many)


@pytest.mark.parametrize("mesh", [Mesh(m=1), Mesh(m=7), Mesh(a=2, b=1, c=3)])
@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda: np.arange(6) * 2, ()),
        (lambda x: x, (np.ones((6, 6)),)),
        (lambda x, unused: x.sum(), (np.ones((0, 6)), np.ones(6))),
    ],
)
def test_a_call_with_little_to_divide_has_a_plan(function, args, mesh):
    plan = axloom.plan(function, *args, mesh=mesh, shardings="auto", strict=True)
    assert "Predicted for a device" in str(plan) and not plan.collectives
    np.testing.assert_array_equal(plan.simulate(*args), function(*args))


def test_an_annotation_pins_part_of_the_search():
    shardings = {"x": (None, None), "down": (None, "m"), "*": "auto"}
    plan = axloom.plan(mlp, *mlp_arrays(4), mesh=Mesh(m=4), shardings=shardings)
    assert plan.placements == {"x": (None, None), "up": (None, "m"), "down": (None, "m")}
    assert [each.kind for each in plan.collectives] == ["all_gather"]
    assert outline(axloom.plan(mlp, *mlp_arrays(4), mesh=Mesh(m=4), **plan.recipe)) == outline(plan)


def test_the_search_cuts_a_fused_weight_by_segments():
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_layer=1, use_cache=False)
        ).eval()
    plan = axloom.plan(model, tokens(1, 4), mesh=Mesh(m=2), shardings="auto")
    assert re.search(r"c_attn.weight .*\(None, m by segments 3x768\)", str(plan))


def stack(layers):
    with torch.device("meta"):
        pairs = ((nn.Linear(1024, 1024, bias=False), nn.Tanh()) for _ in range(layers))
        return nn.Sequential(*(each for pair in pairs for each in pair))


def test_repeated_layers_share_their_decisions_and_may_alternate(monkeypatch):
    counts, tables = [], revision.Tables
    monkeypatch.setattr(
        revision, "Tables", lambda d, *more: counts.append(len(d)) or tables(d, *more)
    )
    for layers in (40, 60):
        plan = axloom.plan(stack(layers), torch.ones(3, 1024), mesh=Mesh(m=4), shardings="auto")
        assert len(plan.collectives) == layers // 2
    assert counts[0] == counts[1]


@pytest.mark.parametrize("backward", [False, True])
def test_less_memory_takes_more_time_down_to_the_least(backward):
    model, x = stack(6), torch.ones(8192, 1024, device="meta")
    settings = {"mesh": Mesh(m=4), "backward": backward}
    free = axloom.plan(model, x, shardings="auto", **settings).predicted
    with pytest.raises(ShardingError, match="no plan fits in 1,000 bytes") as refusal:
        axloom.plan(model, x, shardings="auto", memory=1000, **settings)
    least = int(re.search(r"memory=([\d_]+)", str(refusal.value))[1])
    plan = axloom.plan(model, x, shardings="auto", memory=least, **settings)
    assert plan.predicted.memory == least < free.memory
    assert plan.predicted.seconds > free.seconds
    assert outline(axloom.plan(model, x, **plan.recipe, **settings)) == outline(plan)


def test_the_search_finds_fsdp():
    model, x = stack(8), torch.ones(16384, 1024, device="meta")
    settings = {"mesh": Mesh(data=8), "backward": True}
    by_hand = axloom.plan(model, x, shardings={"input": ("data", None)}, fsdp="data", **settings)
    found = axloom.plan(model, x, shardings="auto", memory=by_hand.predicted.memory, **settings)
    assert found.predicted.seconds <= by_hand.predicted.seconds
    assert {kind for kind, _ in kinds(found)} == {"all_gather", "reduce_scatter"}
    asked = axloom.plan(model, x, shardings="auto", fsdp="data", **settings)
    assert all("data" in dims for dims in asked.placements.values())


def test_a_plan_by_hand_is_held_to_the_memory_too():
    settings = {"mesh": Mesh(m=4), "shardings": {"up": (None, "m")}}
    needed = axloom.plan(mlp, *mlp_arrays(4), **settings).predicted.memory
    assert 2 * 2**20 < needed < 2.1 * 2**20
    axloom.plan(mlp, *mlp_arrays(4), memory=needed, **settings)
    with pytest.raises(ShardingError, match=f"(?s)does not fit.*memory={needed:_}"):
        axloom.plan(mlp, *mlp_arrays(4), memory=needed - 1, **settings)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"shardings": "automatic"}, TypeError, 'takes "auto", or a dict'),
        ({"shardings": {"0.*": "auto"}}, ShardingError, r'Only "\*" may be "auto"'),
        ({"memory": "16GiB"}, TypeError, "a number of bytes"),
        ({"memory": 0}, ShardingError, "a positive number"),
        ({"memory": float("nan")}, ShardingError, "a positive number"),
        ({"shardings": {"7()": (None, "m")}}, ShardingError, "matches no submodule"),
        ({"shardings": {"0()": ("m",)}}, ShardingError, r"0\(\) has rank 2"),
        ({"shardings": {"0()": (None, "n")}}, ShardingError, r"(?s)no dim.*shardings\['0\(\)'\]"),
    ],
)
def test_bad_settings_are_refused(settings, error, message):
    model = stack(1)
    with pytest.raises(error, match=message):
        axloom.plan(model, torch.ones(4, 1024), mesh=Mesh(m=2), **settings)
    assert not model[0]._forward_hooks


@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sequence_parallelism_splits_each_all_reduce(backward):
    with torch.device("meta"):
        model = llama(**WIDE, num_key_value_heads=4, vocab_size=32000)
    ids, settings = tokens(8, 2048), {"mesh": Mesh(model=4), "backward": backward}
    plain = axloom.plan(model, ids, shardings=LLAMA_GLOBS, **settings)
    plan = axloom.plan(model, ids, shardings=LLAMA_GLOBS | SEQUENCE, strict=True, **settings)
    assert plan.placements == plain.placements
    # The last result stays cut. In training, the five norms' weights sum their gradients.
    expected = {("reduce_scatter", False): 4, ("all_gather", False): 3 + backward}
    later = {("reduce_scatter", True): 4, ("all_gather", True): 4, ("all_reduce", True): 5}
    assert kinds(plan) == (expected | later if backward else expected)
    norms = backward * 5 * 1024 * 4 * 2 * 3 // 4
    assert plan.predicted.sent - norms <= plain.predicted.sent


@pytest.mark.slow
def test_sequence_parallelism_gives_eagers_gradients():
    model = llama(1, use_cache=False)
    check_gradients(model, (tokens(2, 7),), Mesh(model=2), LLAMA_GLOBS | SEQUENCE)


def test_a_conflict_is_settled_over_the_whole_graph():
    with torch.device("meta"):
        model = llama(**WIDE, num_key_value_heads=4)
    plain, crossed = (
        axloom.plan(model, tokens(2, 512), mesh=Mesh(model=4), shardings=LLAMA_GLOBS | more)
        for more in ({}, {"input_ids": (None, "model")})
    )
    assert crossed.predicted.sent <= plain.predicted.sent


def test_the_page_has_each_devices_ranges_of_a_halo(tmp_path):
    def smooth(u):
        return u[:-2] + u[1:-1] + u[2:]

    plan = axloom.plan(smooth, np.ones((12, 4)), mesh=Mesh(m=2), shardings={"u": ("m", None)})
    assert "with a halo of 2 positions from other devices" in str(plan)
    plan.save(tmp_path / "plan.html")
    assert '"ranges":[[[0,7]],[[5,12]]]' in (tmp_path / "plan.html").read_text().replace(" ", "")
