"""Attention of random shapes, masks and layouts against eager, on each family's vectors.

python tests/fusion/test_random_attention.py FIRST_SEED COUNT
"""

import math
import random
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch_harness import trace

from axloom.runtime.cpu.machines import FAMILIES

MASKS = {
    "none": None,
    "causal": lambda query, key: key <= query,
    "window": lambda query, key: (key <= query) & (key > query - 70),
    "stripes": lambda query, key: (key <= query) & ((query - key) % 3 == 0),
    "blocks": lambda query, key: key < query // 8 * 8 + 8,
    "later": lambda query, key: key >= query,
    "prefix": lambda query, key: (key <= query) | (key < 5),
}


def attention(form, shows, fill, is_last):
    def function(q, k, v, real):
        length, total, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
        mask = real
        if shows:
            mask = shows(torch.arange(length)[:, None] + (total - length), torch.arange(total))
            mask = mask & real
        bias = torch.where(mask, 0.0, fill).to(q.dtype)
        if form != "softmax":
            settings = {"is_causal": True} if form == "causal" else {"attn_mask": bias}
            mixed = scaled_dot_product_attention(q, k, v, enable_gqa=True, **settings)
        else:
            k, v = (each.repeat_interleave(group, 1) for each in (k, v))
            mixed = (q @ k.mT / 8 + bias).softmax(-1) @ v
        return (mixed[:, :, -1] if is_last else mixed) * 2

    return function


def check(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch.compiler.reset()
    form, mask = rng.choice(["fused", "fused", "causal", "softmax"]), rng.choice([*MASKS])
    dtype = rng.choice([torch.float32] * 4 + [torch.float64, torch.bfloat16])
    dtype = dtype if form != "softmax" or dtype.itemsize > 2 else torch.float32
    fill = rng.choice([-math.inf, -3e38, -1e9])
    is_step, dynamic = rng.random() < 0.5, rng.random() < 0.5
    batch, shared, group = rng.choice([1, 4]), rng.choice([1, 2]), rng.choice([1, 1, 3, 7])
    features, is_by_position = rng.choice([1, 5, 16, 24, 48, 80]), rng.random() < 0.5

    def operands(length, total):
        def rows(heads, count):
            values = torch.randn(batch, count, heads, features).to(dtype).transpose(1, 2)
            return values if is_by_position else values.contiguous()

        real = torch.rand(batch, 1, 1, total) < 0.8
        real[0, ..., : rng.randrange(total)] = False
        if is_step or fill != -math.inf:  # A step's padding may get any result.
            real[..., -length:] = True
        return [rows(shared * group, length), rows(shared, total), rows(shared, total), real]

    length, total = rng.choice([1, 1, 1, 9, 11, 45, 130]), rng.choice([131, 513, 600, 768])
    function = attention(form, MASKS[mask], fill, is_last=rng.random() < 0.3)
    example = operands(length, total)
    if dynamic:
        for tensor, axis in zip(example, (2, 2, 2, 3)):
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
    traced = trace(function, *example, dynamic=None)
    traced = replace(traced, graph=replace(traced.graph, is_step=is_step))
    family = FAMILIES[rng.choice(["avx512", "avx2", "neon"])]
    run = traced.executable(like=replace(family, cores=rng.choice([1, 2, 5])))
    others = [(2, 2), (3, 256), (33, 257), (17, 1100)] if dynamic else []
    for new_length, new_total in [(length, total), *others]:
        new = {length: new_length if length > 1 else 1, total: new_total}
        given = operands(new[length], new_total)
        by_address = {old.data_ptr(): each for old, each in zip(example, given)}
        inputs = [by_address[old.data_ptr()] for old in traced.inputs]
        (got,) = run(inputs, tuple(new[size] for size in traced.sizes))
        wanted = function(*(each.double() if each.is_floating_point() else each for each in given))
        tolerance = 3e-2 if dtype is torch.bfloat16 else 2e-5
        torch.testing.assert_close(
            got.double(), wanted, atol=tolerance, rtol=tolerance, equal_nan=True
        )


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]
)
def test_random_attention_is_eagers(seed):
    check(seed)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        print(seed, flush=True)
        check(seed)
