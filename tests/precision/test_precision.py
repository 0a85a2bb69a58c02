"""The `precision` option: its errors, its choices, and its answers to awkward data."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_harness import trace

from axloom import pipeline
from axloom.ir.contraction import is_sum_of_products, narrowed
from axloom.ir.dtype import DType
from axloom.ir.expr import example_bytes
from axloom.ir.kernel import clusters_in
from axloom.options import Options
from axloom.runtime.cpu.machines import FAMILIES, host_target, with_dot_products

pytestmark = pytest.mark.usefixtures("fresh_torch", "no_gradients")

LAYER_ERROR = {"bfloat16": 0.004, "int8": 0.014, "int4": 0.1}
"""For one layer on normal data."""
ZEN = with_dot_products(
    replace(FAMILIES["avx512"], cpu="znver4", features="+avx512bf16,+avx512bw,+avx512vnni", cores=2)
)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def compiled(model, precision, dynamic=False, **options):
    options |= {"precision": precision, "strict": True}
    return torch.compile(model, backend="axloom", dynamic=dynamic, options=options)


def errors(actual, expected):
    """The relative error of each row."""
    actual, expected = actual.double(), expected.double()
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def error(actual, expected):
    return errors(actual.flatten(), expected.flatten()).item()


def fused(model, x, precision, target=ZEN):
    return pipeline.fuse(trace(model, x).frozen(model).graph, Options(precision=precision), target)


def factor_dtypes(clustering):
    nodes = (node for cluster in clusters_in(clustering.steps) for node in cluster.all_nodes)
    products = (node.bodies[0] for node in nodes if is_sum_of_products(node))
    return [{narrowed(factor).dtype for factor in product.operands} for product in products]


@pytest.mark.parametrize("precision", LAYER_ERROR)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(37, 192, 70), (1, 100, 64), (9, 37, 33)])
def test_a_linear_layer_is_rounded_as_far_as_asked(precision, rows, depth, columns):
    model, x = nn.Linear(depth, columns, bias=False), torch.randn(rows, depth)
    # The last layer would not get int4.
    model = (
        nn.Sequential(model, nn.Linear(columns, 8, bias=False)) if precision == "int4" else model
    )
    most = LAYER_ERROR[precision] * (2 if precision == "int4" else 1)
    assert most / 10 < error(compiled(model, precision)(x), model(x)) < most


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_every_target_gives_the_same_bits(precision):
    model = nn.Sequential(nn.Linear(130, 64), nn.ReLU(), nn.Linear(64, 40))
    traced = trace(model, torch.randn(15, 130)).frozen(model)
    first, *others = (
        traced.run(like=like, precision=precision)[0] for like in (ZEN, *FAMILIES.values())
    )
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.slow_when(precision=["int8"])
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_few_rows_get_the_bits_that_they_would_among_many(precision, rows):
    model = nn.Sequential(nn.Linear(330, 210), nn.Linear(210, 32))
    x, like = torch.randn(40, 330), FAMILIES["avx2"] if rows == 1 else ZEN
    few, many = (
        trace(model, each).frozen(model).run(like=like, precision=precision)[0]
        for each in (x[:rows], x)
    )
    assert torch.equal(few, many[:rows])


def test_large_channels_leave_the_others_their_bits():
    model, x = nn.Linear(256, 64, bias=False), torch.randn(16, 256)
    x[:, [3, 130]] = 40
    model.weight[:, [3, 130]] = 0
    scale = x.abs().amax(1, keepdim=True) / 127
    unrotated = error(model((x / scale).round() * scale), model(x))
    assert error(compiled(model, "int8")(x), model(x)) < 0.04 < unrotated / 2


def test_a_huge_channel_that_one_sibling_ignores_does_not_swamp_it():
    query, value, x = nn.Linear(128, 64), nn.Linear(128, 64), torch.randn(16, 128)
    x[:, 99], value.weight[:, 99] = 200, 0
    # The sibling's weight is computed after the first layer, from a frozen one.
    actual = compiled(lambda x: (query(x), F.linear(x, value.weight * 2)), "int8")(x)
    assert error(actual[0], query(x)) < 0.014
    assert error(actual[1], F.linear(x, value.weight * 2)) < 0.05  # It is 0.14 unbalanced.


@pytest.mark.parametrize(("rows", "depth"), [(5, 64), (5, 70), (1, 312)])
def test_what_a_vocabulary_has_in_common_does_not_swamp_its_differences(rows, depth):
    head, x = nn.Linear(depth, 4096, bias=False), torch.randn(rows, depth)
    head.weight[:, 3], head.weight[9], x[:, 3] = 2, 0, 30
    actual, expected = compiled(head, "int8")(x), head(x)
    assert not actual[:, 9].any()
    assert error(actual[:, 10:].diff(), expected[:, 10:].diff()) < 0.02


@pytest.mark.parametrize("precision", LAYER_ERROR)
def test_each_row_keeps_its_accuracy_and_what_is_not_finite_stays_visible(precision):
    model = nn.Sequential(nn.Linear(80, 48, bias=False), nn.Linear(48, 48, bias=False))
    x = torch.randn(9, 80)
    x[0], x[1], x[2], x[3, 7] = 0, x[1] * 1e-25, x[2] * 1e30, 3e37
    x[4, 79], x[5, 0], x[6, 33] = math.nan, math.inf, -math.inf
    x[7, 5] = torch.tensor(-1, dtype=torch.int32).view(torch.float32)  # A NaN with every bit set.
    actual, finite = compiled(model, precision)(x), [1, 2, 3, 8]
    assert torch.equal(actual[0], torch.zeros(48))
    assert errors(actual, model(x))[finite].max() < 2 * LAYER_ERROR[precision]
    assert not actual[4:8].isfinite().any()


@pytest.mark.parametrize("precision", LAYER_ERROR)
def test_a_weight_that_is_zero_or_not_finite_spoils_only_its_own_column(precision):
    first, second = nn.Linear(64, 64, bias=False), nn.Linear(64, 32)
    first.weight[1], first.weight[2, 5], first.weight[3, 63] = 0, math.nan, math.inf
    x = torch.randn(8, 64)
    actual, _ = compiled(lambda x: (y := first(x), second(y)), precision)(x)
    assert not actual[:, 1].any()
    assert not actual[:, 2:4].isfinite().any()
    assert error(actual[:, 4:], first(x)[:, 4:]) < LAYER_ERROR[precision]


CONVOLUTIONS = {
    "padded": (partial(nn.Conv2d, 32, 48, 3, padding=1), (2, 32, 9, 11)),
    "strided": (partial(nn.Conv2d, 19, 40, (3, 2), 2, (2, 1), 2), (2, 19, 12, 9)),
    "padded pointwise": (partial(nn.Conv2d, 64, 32, 1, 2, 1), (2, 64, 7, 8)),
    "grouped": (partial(nn.Conv1d, 48, 96, 5, padding=2, groups=2), (2, 48, 30)),
}


@pytest.mark.parametrize("after", [nn.ReLU, nn.Identity])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_gets_int8_with_a_scale_for_each_image(name, after):
    layer, shape = CONVOLUTIONS[name]
    model, x = nn.Sequential(after(), layer(bias=False)), torch.randn(shape)
    x[1] *= 1e-6
    actual = compiled(model, "int8")(x)
    assert all(0.004 < each < 0.016 for each in errors(actual.flatten(1), model(x).flatten(1)))


@pytest.mark.parametrize(
    ("part", "taps", "padding"),
    [
        (slice(20), 3, 1),
        (slice(4, None), 3, 0),
        (slice(1, 29), 1, 1),
        (slice(None, None, 2), 3, 2),
        (slice(1, 30), 3, 1),
    ],
)
def test_pixels_outside_a_slice_do_not_spoil_its_scale(part, taps, padding):
    layer, x = nn.Conv1d(32, 32, taps, padding=padding), torch.full((2, 32, 30), math.nan)
    x[..., part] = torch.randn_like(x[..., part])
    actual = compiled(lambda x: layer(x[..., part]), "int8")(x)
    assert error(actual, layer(x[..., part])) < 0.016


@pytest.mark.parametrize(
    ("layer", "area", "dynamic"),
    [
        (partial(nn.Conv1d, 32, 32, 3, padding=1), [11], True),
        (partial(nn.Conv1d, 32, 32, 1, padding=1), [11], False),
        (partial(nn.Conv2d, 32, 32, 3, 2, (1, 0)), [7, 8], False),
    ],
)
def test_images_that_a_linear_layer_makes_each_get_a_scale(layer, area, dynamic):
    linear, layer = nn.Linear(8, 32, bias=False), layer(bias=False)

    def model(x):
        return layer(linear(x).movedim(-1, 1)).flatten(1)

    x = torch.randn(3, *area, 8)
    x[0], x[1] = math.nan, x[1] * 1e-6
    each = errors(compiled(model, "int8", dynamic)(x), model(x))[1:]
    assert 0.004 < each.min() <= each.max() < 0.016


@pytest.mark.parametrize("shape", [(6, 4, 64), (24, 64)])
def test_rows_that_are_cut_out_of_longer_ones_each_get_a_scale(shape):
    layer, x = nn.Linear(64, 48, bias=False), torch.randn(6, 256)
    x[:, :64] *= 1e6
    each = errors(compiled(lambda x: layer(x.view(shape)), "int8")(x), layer(x.view(shape)))
    assert 0.004 < each.min() < each.max() < 0.02


@pytest.mark.parametrize(
    ("product", "reason"),
    [
        (lambda x, w: x @ w[x[:, 0, 0].long()], "64 by 8 would not repay"),
        (lambda x, w: x @ w[0, :1].expand(64, 8), "irregularly"),
    ],
)
def test_a_product_that_cannot_be_rounded_says_so(product, reason):
    weights = nn.ParameterList([torch.empty(3, 64, 8)])
    traced = trace(lambda x: product(x, weights[0]), torch.zeros(2, 32, 64)).frozen(weights)
    clustering = pipeline.fuse(traced.graph, Options(precision="int8"), ZEN)
    assert [(each.precision, reason in each.reason) for each in clustering.layers] == [
        ("float32", True)
    ]
    assert factor_dtypes(clustering) == [{DType.FLOAT32}]


@pytest.mark.parametrize(
    ("precision", "rows", "width", "bits"),
    [("bfloat16", 1, 128, 16), ("int8", 9, 100, 8.4), ("int4", 1, 128, 4.5), ("int4", 9, 96, 8.4)],
)
def test_matrices_that_data_picks_are_stored_small(precision, rows, width, bits):
    experts = nn.ParameterList([torch.randn(5, 48, width), torch.randn(5, 48, 8)])

    def model(x, chosen):
        return (x @ experts[0][chosen].mT) @ experts[1][chosen]

    given = torch.randn(3, rows, width), torch.tensor([4, 0, 4])
    traced, most = trace(model, *given).frozen(experts), LAYER_ERROR[precision]
    assert most / 20 < error(traced.run(precision=precision)[0], model(*given)) < most * 1.3
    clustering = pipeline.fuse(traced.graph, Options(precision=precision), ZEN)
    assert 0 < 8 * sum(map(example_bytes, clustering.constants.outputs)) <= bits * 5 * 48 * width
    assert experts[0].shape not in {t.shape for t in clustering.inputs if t.dtype is DType.FLOAT32}


@pytest.mark.slow
@pytest.mark.parametrize("precision", LAYER_ERROR)
def test_tiles_of_rounded_experts_take_bfloat16(precision):
    pytest.importorskip("transformers.integrations.moe")
    experts, last = nn.ParameterList([torch.randn(3, 48, 128)]), nn.Linear(48, 8)

    def model(x, ends):
        return last(torch.ops.transformers.grouped_mm_fallback(x, experts[0].mT, ends))

    given = torch.randn(40, 128), torch.tensor([23, 23, 40], dtype=torch.int32)
    traced = trace(model, *given).frozen(nn.ModuleList([experts, last]))
    clustering = pipeline.fuse(traced.graph, Options(precision=precision), ZEN)
    assert [each.precision for each in clustering.layers] == [precision, "float32"]
    assert factor_dtypes(clustering)[0] == {DType.BFLOAT16}
    (actual,) = traced.run(like=ZEN, precision=precision)
    assert error(actual, model(*given)) < 1.3 * LAYER_ERROR[precision]


def test_a_float16_layer_that_is_said_to_stay_wide_does():
    layer = nn.Linear(64, 16, dtype=torch.float16)
    clustering = fused(layer, torch.empty(64, 64, dtype=torch.float16), "int8")
    assert [each.precision for each in clustering.layers] == ["float32"]
    assert factor_dtypes(clustering) == [{DType.FLOAT16}]


def test_a_layer_that_is_folded_is_not_rounded():
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)

    def model(x):
        table = torch.arange(512.0).view(8, 64).sin()
        return x + first(table) + F.linear(table, second.weight * 2)

    x = torch.randn(8, 64)
    assert error(compiled(model, "int8")(x), model(x)) < 1e-5


@pytest.mark.parametrize(
    ("before", "is_unsigned"),
    [
        (lambda x: F.max_pool2d(x.relu(), 3, 1, 1), True),
        (F.relu6, True),
        (lambda x: x.relu() - 0.5, False),
        (lambda x: x.relu() * x, False),
        (lambda x: x.clamp(max=0), False),
        (lambda x: F.pad(x.relu(), (1, 1), value=-1), False),
        (lambda x: -F.max_pool2d(x.relu(), 1), False),
    ],
)
def test_only_an_image_that_cannot_be_negative_is_unsigned(before, is_unsigned):
    layer, x = nn.Conv2d(16, 32, 1), torch.randn(1, 16, 6, 6)
    traced = trace(lambda x: layer(before(x)), x).frozen(layer)
    clustering = pipeline.fuse(traced.graph, Options(precision="int8"), FAMILIES["avx2"])
    assert (DType.UINT8 in factor_dtypes(clustering)[0]) == is_unsigned


@pytest.mark.parametrize(
    ("layer", "shape", "wanted", "chosen", "reason"),
    [
        (partial(nn.Linear, 64, 8), (9, 64), "int8", "float32", "only 8 times"),
        (partial(nn.Linear, 64, 1), (9, 64), "int8", "float32", "only once"),
        (partial(nn.Linear, 4, 64), (9, 4), "bfloat16", "float32", "only 4 terms"),
        (partial(nn.Conv2d, 32, 32, 3, groups=32), (1, 32, 9, 9), "int8", "float32", "only once"),
        (partial(nn.Conv2d, 3, 32, 3), (1, 3, 9, 9), "int8", "bfloat16", "3 input channels"),
        (partial(nn.Linear, 70_000, 32), (4, 70_000), "int8", "bfloat16", "overflow"),
        (partial(nn.Conv2d, 32, 32, 3), (1, 32, 9, 9), "int4", "int8", "convolution"),
        (partial(nn.Linear, 64, 64), (9, 64), "int4", "int8", "output"),
    ],
)
def test_a_layer_stays_wider_for_a_reason(layer, shape, wanted, chosen, reason):
    (found,) = fused(layer(), torch.empty(shape), wanted).layers
    assert (found.precision, reason in found.reason) == (chosen, True)


class Block(nn.Module):
    def __init__(self, width=96, heads=2):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        y, (*first, last) = self.norm(x), self.projections
        parts = (each(y).unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in first)
        return last(F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))


def test_siblings_share_their_rounded_data_and_attention_takes_bfloat16_where_that_is_faster():
    model, x = Block(128), torch.empty(1, 64, 128)
    bytes_, halves = {DType.UINT8, DType.INT8}, {DType.BFLOAT16}
    clustering = fused(model, x, "int8")
    assert factor_dtypes(clustering) == [*[bytes_] * 3, halves, halves, bytes_]
    first, *_ = clusters_in(clustering.steps)
    assert {"native_layer_norm"} <= {origin.operation for origin in first.origins}
    assert [t.dtype for t in first.outputs if t.size == x.numel()] == [DType.UINT8]
    assert factor_dtypes(fused(model, x, "int8", FAMILIES["avx2"]))[3:5] == [{DType.FLOAT32}] * 2


def test_bytes_that_are_widened_apart_still_get_the_signs_of_the_instruction():
    x, w = (torch.randint(-128, 128, (n, 64), dtype=torch.int8) for n in (16, 48))
    traced = trace(lambda x, w: x.int() @ w.int().T, x, w)
    assert factor_dtypes(pipeline.fuse(traced.graph, Options(), ZEN)) == [{DType.UINT8, DType.INT8}]
    assert torch.equal(traced.run(like=ZEN)[0], x.int() @ w.int().T)


def test_bfloat16_values_that_are_multiplied_in_float32_keep_their_subnormals():
    x, w = torch.full((32, 64), 2.0**-130).bfloat16(), torch.full((48, 64), 2.0**20).bfloat16()
    (actual,) = trace(lambda x, w: F.linear(x.float(), w.float()), x, w).run(like=ZEN)
    assert (actual == 2.0**-104).all()


def test_without_the_option_nothing_is_rounded():
    clustering = fused(Block(), torch.empty(1, 64, 96), "float32")
    assert factor_dtypes(clustering) == [{DType.FLOAT32}] * 6
    assert not clustering.layers


@pytest.mark.parametrize(("precision", "bits"), [("bfloat16", 16), ("int8", 8.2), ("int4", 4.5)])
def test_a_call_reads_only_the_small_weights(precision, bits):
    model = nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.Linear(1024, 32, bias=False))
    clustering = fused(model, torch.empty(16, 1024), precision, host_target(2))
    kept = sum(map(example_bytes, clustering.constants.outputs))
    assert kept * 8 <= bits * sum(weight.numel() for weight in model.parameters())
    assert not {(1024, 1024)} & {t.shape for t in clustering.inputs if t.dtype is DType.FLOAT32}


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_one_compilation_serves_every_batch_and_length(precision):
    model = Block()
    run = compiled(model, precision, dynamic=True)
    run(torch.randn(2, 40, 96))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in torch.randn(3, 7, 96), torch.randn(2, 131, 96):
            assert error(run(x), model(x)) < 2 * LAYER_ERROR[precision]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_gets_int8_and_keeps_its_dtype(dtype):
    model, x = nn.Linear(128, 64, dtype=dtype), torch.randn(20, 128, dtype=dtype)
    actual = compiled(model, "int8")(x)
    assert actual.dtype is dtype
    assert 0.005 < error(actual, model(x)) < 0.016


def test_new_weights_are_rounded_again():
    model, x = nn.Linear(64, 64), torch.randn(8, 64)
    run = compiled(model, "int8")
    run(x)
    model.load_state_dict(nn.Linear(64, 64).state_dict())
    assert error(run(x), model(x)) < LAYER_ERROR["int8"]


@pytest.mark.parametrize("precision", LAYER_ERROR)
def test_the_kernels_can_be_verified(precision):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32))
    x = torch.randn(8, 64)
    assert error(compiled(model, precision, verify=True)(x), model(x)) < LAYER_ERROR[precision] * 2


@pytest.mark.parametrize("name", ["fp16", "INT8", 8, None, torch.int8])
def test_an_unknown_precision_names_the_valid_ones(name):
    with pytest.raises(ValueError, match="the precisions are float32, bfloat16, int8, int4"):
        Options.parse({"precision": name})


def test_a_precision_implies_freeze():
    assert Options.parse({"precision": "int8"}).freeze
    assert not Options.parse({"precision": "float32"}).freeze
    with pytest.raises(ValueError, match="needs freeze=True"):
        Options.parse({"precision": "int8", "freeze": False})
