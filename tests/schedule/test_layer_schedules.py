"""Choices of the automatic schedules that only sizes like a real model's bring about."""

import math
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch_harness import assert_matches, trace

from axloom import pipeline
from axloom.compiler.loops.printer import format_nest
from axloom.compiler.simplify.canonical import canonicalize
from axloom.compiler.simplify.layouts import choose_layouts
from axloom.ir.kernel import clusters_in
from axloom.options import Options
from axloom.runtime.cpu.machines import FAMILIES
from axloom.targets.cpu.passes import loop_nest

pytestmark = pytest.mark.usefixtures("fresh_torch")


def filtered_and_normalised(x, w):
    x = x.permute(0, 3, 1, 2)
    return F.layer_norm(F.conv2d(x, w, padding=3, groups=96).permute(0, 2, 3, 1), (96,))


def filtered_with_channels_last(x, w, bias):
    return F.conv2d(x.permute(0, 3, 1, 2), w, bias, padding=3, groups=len(w))


def grouped_with_channels_last(x, w, bias):
    return F.group_norm(x.permute(0, 3, 1, 2), 32, w, bias)


def padded_with_channels_last(x):
    return F.pad(x.permute(0, 2, 3, 1), (0, 0, 2, 1, 1, 1), value=3).contiguous()


def reflected_and_filtered(x, w):
    return F.conv2d(F.pad(x, (1, 2, 2, 1), mode="reflect"), w)


def biased_windows(x, w, table):
    return (x @ w.mT + table.permute(2, 0, 1)).softmax(-1)


def norm_gradients(dy, x):
    centred = x - x.mean(-1, keepdim=True)
    return dy - centred * (dy * centred).mean(-1, keepdim=True), (dy * centred).sum(0)


def gated(x, gate, up):
    return F.silu(x @ gate) * (x @ up.T)


def gradient_over_heads(g, x):
    return g.transpose(1, 2).reshape(150, 128).T @ x.reshape(150, 200)


def two_heads(x, v, w):
    return torch.maximum(x.T.tanh() @ v, x.T.tanh() @ w) / 16


LAYERS = {
    "deep filter": (lambda x, w: F.conv2d(x, w, padding=1), (1, 256, 7, 7), (128, 256, 3, 3)),
    "ragged filter": (lambda x, w: F.conv2d(x, w, padding=1), (1, 208, 5, 6), (150, 208, 3, 3)),
    "small images": (lambda x, w: F.conv2d(x, w, padding=1), (8, 64, 7, 7), (256, 64, 3, 3)),
    "reflected": (reflected_and_filtered, (1, 32, 30, 41), (48, 32, 3, 3)),
    "deep linear": (F.linear, (25, 3072), (333, 3072)),
    "weight gradient": (lambda g, x: g.T @ F.gelu(x), (1024, 96), (1024, 600)),
    "masked": (F.scaled_dot_product_attention, *[(1, 2, 1024, 16)] * 3, (1, 1, 1024, 1024)),
    "wide window": (filtered_and_normalised, (1, 28, 28, 96), (96, 1, 7, 7)),
    "padded in tiles": (filtered_with_channels_last, (1, 56, 53, 90), (90, 1, 7, 7), (90,)),
    "narrow groups": (grouped_with_channels_last, (2, 89, 83, 96), (96,), (96,)),
    "wide groups": (grouped_with_channels_last, (2, 33, 37, 640), (640,), (640,)),
    "padded transpose": (padded_with_channels_last, (2, 45, 9, 37)),
    "biased windows": (biased_windows, (32, 3, 49, 32), (32, 3, 49, 32), (49, 49, 3)),
    "band in place": (torch.matmul, (3, 301), (301, 1100)),
    "packed band": (gated, (41, 200), (200, 613), (613, 200)),
    "both transposed": (lambda g, x: g.T @ x, (301, 151), (301, 530)),
    "gradient over heads": (gradient_over_heads, (3, 4, 50, 32), (3, 50, 200)),
    "copy of a copy": (two_heads, (4099, 16), (4099, 4), (4099, 4)),
    "three rows": (lambda x, w, b: F.gelu(F.linear(x, w, b)), (3, 333), (77, 333), (77,)),
    "three columns": (torch.matmul, (13, 129), (129, 3)),
    "one token": (lambda x, v, w: F.gelu(x @ v) @ w / 16, (1, 512), (512, 2048), (2048, 512)),
    "norm gradients": (norm_gradients, (512, 200), (512, 200)),
}


def layer(name):
    fn, *shapes = LAYERS[name]
    return fn, [torch.randn(shape) / 4 for shape in shapes]


def loop_nests(fn, args):
    target, options = replace(FAMILIES["avx512"], cores=2), Options()
    clusters = clusters_in(pipeline.fuse(trace(fn, *args).graph, options, target).steps)
    return [loop_nest(cluster, options, target) for cluster in clusters]


def temporaries(fn, args):
    """For each loop nest, the elements of its temporaries by name."""
    nests = loop_nests(fn, args)
    return [{each.name: math.prod(each.shape) for each in nest.temporaries} for nest in nests]


@pytest.mark.parametrize("family", ["avx2", "avx512"])
@pytest.mark.parametrize("name", LAYERS)
def test_results_are_eagers(name, family):
    fn, args = layer(name)
    expected = fn(*args)
    actual = trace(fn, *args).run(like=FAMILIES[family])
    for ours, eagers in zip(actual, expected if isinstance(expected, tuple) else [expected]):
        assert_matches(ours.view_as(eagers), eagers)


def test_a_weight_that_meets_few_rows_is_packed_a_block_at_a_time():
    (held,) = temporaries(*layer("deep linear"))
    assert held["packed"] <= 3072 * 64 // 4


def test_windows_behind_a_fused_padding_are_folded_side_by_side():
    (nest,) = loop_nests(*layer("padded in tiles"))
    assert re.search(r"unroll \w+ < 7:\s+unroll \w+ < [3-7]\b.*:\s+vectorize", format_nest(nest))


def test_vectors_run_across_the_groups_of_a_pixel():
    statistics, *_, normalisation = map(format_nest, loop_nests(*layer("narrow groups")))
    for nest in statistics, normalisation:
        assert not re.search(r"vectorize .* if ", nest)
    assert "unroll" not in normalisation, "nothing is transposed"


def test_attention_is_not_taken_for_a_grouped_convolution():
    def attend(x, w):
        q, k, v = (x @ w).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) @ w

    graph = canonicalize(trace(attend, torch.randn(1, 64, 128), torch.randn(128, 384)).graph)
    assert choose_layouts(graph, (), FAMILIES["avx512"]).nodes == graph.nodes


def test_a_large_mean_does_not_cancel_in_narrow_groups():
    fn, (x, w, bias) = layer("narrow groups")
    args = x + 30, w, bias
    exact = fn(*(each.double() for each in args))  # Eager's float32 does cancel.
    (actual,) = trace(fn, *args).run(like=FAMILIES["avx2"])
    assert_matches(actual.view_as(exact), exact.float())


def test_a_batch_of_small_images_has_its_vectors_along_the_channels():
    *_, convolution = loop_nests(*layer("small images"))
    weight = next(each.name for each in convolution.inputs if each.shape == (256, 64, 3, 3))
    assert re.search(rf"packed\[.*\] = {weight}\[", format_nest(convolution))


def test_an_image_is_reflected_once_rather_than_for_each_tap():
    *_, convolution = loop_nests(*layer("reflected"))
    assert "min(" not in format_nest(convolution)


def test_a_padded_image_is_transposed_in_squares():
    (held,) = temporaries(*layer("padded transpose"))
    assert "rows_t" in held


def test_few_rows_read_an_untransposed_weight_in_place():
    (held,) = temporaries(*layer("band in place"))
    assert "packed" not in held


def test_more_rows_pack_it_a_few_terms_at_a_time():
    (held,) = temporaries(torch.matmul, [torch.randn(40, 1024), torch.randn(1024, 2048)])
    assert held["packed"] == 64 * 256


@pytest.mark.parametrize("name", ["both transposed", "gradient over heads"])
def test_rows_whose_terms_lie_far_apart_are_copied_too(name):
    (held,) = temporaries(*layer(name))
    assert {"packed", "rows"} <= held.keys()


def test_three_rows_have_their_accumulators_side_by_side():
    (held,) = temporaries(*layer("three rows"))
    assert max(held.values()) == 3 * 64


def test_a_matrix_that_is_read_once_is_cut_into_a_few_long_chunks():
    fn, args = layer("one token")
    target = replace(FAMILIES["avx2"], cores=2)
    first, _ = clusters_in(pipeline.fuse(trace(fn, *args).graph, Options(), target).steps)
    assert [partial.shape[0] for partial in first.outputs] == [8]


def test_a_walk_over_heads_fetches_its_own_head_further_on():
    (nest,) = loop_nests(
        lambda keys, query: (keys.transpose(0, 1) @ query)[..., 0].softmax(-1),
        [torch.empty(4096, 16, 64), torch.empty(16, 64, 1)],
    )
    distances = re.findall(r"prefetch .* \+ (\d+)$", format_nest(nest), re.MULTILINE)
    # Eight runs of 64 on: each is a token further.
    assert {int(distance) // 64 * 64 for distance in distances} == {8 * 1024}


def test_a_weight_gradient_keeps_no_copy_of_all_its_rows():
    (held,) = temporaries(*layer("weight gradient"))
    assert sum(held.values()) < 1024 * 600 // 2


def test_a_large_mask_is_transposed_a_tile_at_a_time():
    (held,) = temporaries(*layer("masked"))
    assert max(held.values()) < 1024 * 1024 // 8


def test_a_wide_window_is_not_fused_into_the_rows_that_read_it():
    *_, window, norm = temporaries(*layer("wide window"))
    assert any(name.endswith("_t") for name in window)
    assert not any(name.endswith("_t") for name in norm)


@pytest.mark.parametrize("pool", [F.avg_pool2d, F.max_pool2d])
def test_a_window_larger_than_its_image_visits_only_the_image(pool):
    def pooled(x):
        return pool(x, 640, ceil_mode=True)

    x = torch.randn(2, 40, 7, 7)
    traced = trace(pooled, x)
    assert max(node.iterations for node in traced.graph.nodes) <= x.numel()
    assert_matches(traced.run()[0], pooled(x))
