import pytest
import torch
import torch.nn.functional as F
from torch_harness import assert_matches, trace

from axloom.runtime.cpu.machines import FAMILIES

pytestmark = pytest.mark.usefixtures("fresh_torch")


def causal(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def operands(queries, keys, heads=4, groups=4, dtype=torch.float32):
    shapes = [(2, heads, queries, 24), (2, groups, keys, 24), (2, groups, keys, 24)]
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("family", ["avx2", "avx512"])
@pytest.mark.parametrize(
    "sizes", [(131, 131), (70, 13), (100, 640), (590, 590, 2, 2), (96, 96, 6, 2)]
)
def test_skipping_masked_tiles_changes_no_result(sizes, family):
    args = operands(*sizes)
    assert_matches(trace(causal, *args).run(like=FAMILIES[family])[0], causal(*args))


@pytest.mark.parametrize("disable", [[], ["inlining"], ["compaction"]])
def test_symbolic_lengths(disable):
    compiled = torch.compile(causal, backend="axloom", dynamic=True, options={"disable": disable})
    for length in (150, 3, 301):
        args = operands(length, length)
        assert_matches(compiled(*args), causal(*args))


def test_bfloat16():
    args = operands(140, 140, dtype=torch.bfloat16)
    actual = torch.compile(causal, backend="axloom")(*args)
    torch.testing.assert_close(actual, causal(*args), rtol=0.02, atol=0.01)


def test_values_far_in_the_future_are_not_read():
    query, key, value = operands(700, 700, 2, 2)
    value[:, :, -1] = torch.nan
    actual = torch.compile(causal, backend="axloom")(query, key, value)
    assert_matches(actual[:, :, :256], causal(query, key, value)[:, :, :256])
    assert actual[:, :, -1].isnan().all()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.slow_when(queries=[1])
def test_a_few_queries_depend_on_no_later_value(queries, dynamic):
    query, key, value = operands(queries, 600, 4, 2)
    expected = causal(query, key, value)
    for column, special in enumerate((torch.nan, torch.inf, -torch.inf)):
        value[:, :, 30, column] = expected[:, :, 30:, column] = special
    value[:, :, 550:] = torch.nan
    actual = torch.compile(causal, backend="axloom", dynamic=dynamic)(query, key, value)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("family", ["avx2", "avx512"])
@pytest.mark.parametrize(("queries", "width"), [(128, 2), (128, 256), (530, 1), (530, 257)])
@pytest.mark.slow_when(family=["avx512"])
def test_a_nan_reaches_no_query_that_eager_keeps_it_from(queries, width, family):
    args = [torch.randn(1, 2, length, width) for length in (queries, 530, 530)]
    args[2][:, :, 512:] = torch.nan
    actual = trace(causal, *args).run(like=FAMILIES[family])[0]
    assert_matches(actual[:, :, :512], causal(*args)[:, :, :512])


@torch.enable_grad()
def test_the_unfilled_end_of_a_cache_changes_no_gradient():
    args = operands(40, 600)
    args[1][:, :, 520:] = args[2][:, :, 520:] = torch.nan
    args = [each.requires_grad_() for each in args]
    results = torch.compile(causal, backend="axloom")(*args), causal(*args)
    for ours, eagers in zip(*(torch.autograd.grad(each.sum(), args) for each in results)):
        assert_matches(ours, eagers)


def test_a_mask_written_by_hand_still_spreads_nan():
    def by_hand(query, key, value):
        return (query @ key.mT).softmax(-1).tril() @ value

    query, key, value = operands(200, 200)
    value[:, :, -1] = torch.nan
    assert torch.compile(by_hand, backend="axloom")(query, key, value).isnan().all()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("sizes", [(131, 131), (150, 40, 6, 2), (129, 300, 2, 2), (40, 40)])
@torch.enable_grad()
def test_gradients_that_skip_masked_tiles_are_eagers(sizes, dynamic):
    args = [each.requires_grad_() for each in operands(*sizes)]
    results = torch.compile(causal, backend="axloom", dynamic=dynamic)(*args), causal(*args)
    seed = torch.randn_like(results[0])
    for ours, eagers in zip(*(torch.autograd.grad(each, args, seed) for each in results)):
        assert_matches(ours, eagers)


@torch.enable_grad()
def test_gradients_of_masked_attention_at_symbolic_lengths():
    compiled = torch.compile(F.scaled_dot_product_attention, backend="axloom", dynamic=True)
    for queries, keys in ((70, 90), (133, 17)):
        args = [each.requires_grad_() for each in operands(queries, keys)]
        mask = torch.randn(2, 1, queries, keys)
        mask[:, :, 5, 3:] = -torch.inf
        results = compiled(*args, mask), F.scaled_dot_product_attention(*args, mask)
        seed = torch.randn_like(results[0])
        for ours, eagers in zip(*(torch.autograd.grad(each, args, seed) for each in results)):
            assert_matches(ours, eagers)
