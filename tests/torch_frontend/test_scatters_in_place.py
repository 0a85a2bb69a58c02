import pytest
import torch
import torch.nn.functional as F
from traps import randn

import axloom
from axloom.errors import IndexOutOfRangeError


def attend(cache, new, at):
    cache.index_copy_(2, at, new.sin())
    return F.scaled_dot_product_attention(new, cache, cache)


def put_then_gather(cache, new, at):
    cache[:, :, at - cache.size(2)] = new
    return cache[:, :, at + 1] * 2


def accumulate(cache, new, at):
    cache.index_add_(2, at // 100, new)


def return_the_cache(cache, new, at):
    cache[:, :, at] = new
    return cache, cache[0].sum()


def read_before(cache, new, at):
    cache[:, :, at] = new / cache.abs().sum()


def read_after(cache, new, at):
    old = cache.clone()
    cache[:, :, at] = new
    return old * cache.sum()


def shift(cache, new, at):
    cache[:, :, at] = cache[:, :, at - 1]


def give_the_result_to_pytorch(cache, new, at):
    cache[:, :, at] = new
    return cache.logcumsumexp(-1)


IN_PLACE = [
    attend,
    put_then_gather,
    accumulate,
    return_the_cache,
    read_before,
    shift,
    give_the_result_to_pytorch,
]
COPIED = [read_after]


def arguments(at=(7, 8, 300)):
    return randn(2, 4, 512, 32), randn(2, 4, len(at), 32, seed=1), torch.tensor(at)


@pytest.mark.parametrize("fn", IN_PLACE + COPIED)
def test_the_cache_is_copied_only_if_its_old_contents_are_still_needed(fn):
    ours, eagers = arguments(), arguments()
    actual = torch.compile(fn, backend="axloom", options={"verify": fn is attend})(*ours)
    torch.testing.assert_close((actual, ours), (fn(*eagers), eagers), rtol=1e-4, atol=1e-3)
    written = sum(kernel.bytes_written for kernel in axloom.explain(fn, *ours).kernels)
    assert (written < ours[0].nbytes // 4) == (fn in IN_PLACE)


def test_caches_whose_symbolic_lengths_turn_out_to_be_one(compiler):
    def fn(keys, values, new, at):
        keys.index_copy_(2, at, new)
        values.index_copy_(2, at, -new)
        return F.scaled_dot_product_attention(new, keys, values)

    def operands(length):
        cache, new, at = arguments((1, 2, 5))
        caches = cache[:, :, :length].contiguous(), cache[:, :, -length:].contiguous()
        for cache in caches:
            torch._dynamo.maybe_mark_dynamic(cache, 2)
        return *caches, new, at

    compiler.check_calls(fn, [lambda: operands(20), lambda: operands(9)])


@pytest.mark.parametrize("fn", [attend, lambda cache, new, at: cache.index_add_(2, at, new)])
def test_a_bad_position_changes_no_other(fn):
    cache, new, at = arguments((512, -1, 2**40))
    with pytest.raises(IndexOutOfRangeError):
        torch.compile(fn, backend="axloom")(cache, new, at)
    assert torch.equal(cache, arguments()[0])
