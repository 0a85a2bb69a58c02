import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from eager_comparison import significant_strides
from torch.utils.checkpoint import checkpoint

import axloom
from axloom import pipeline
from axloom.errors import CompilerFailureWarning
from axloom.frontend.torch.aten.randomness import RANDOM_WORDS, threefry


def compiled(fn, **settings):
    return torch.compile(fn, backend="axloom", options={"strict": True}, fullgraph=True, **settings)


def seeded(fn, *args):
    torch.manual_seed(7)
    return fn(*args)


def distance(a, b):
    """Kolmogorov and Smirnov's statistic for two samples, which exceeds 2.3 once in 20,000."""
    a, b = (x.flatten().double().sort().values for x in (a, b))
    both = torch.cat([a, b])
    below = [torch.searchsorted(x, both, right=True) / len(x) for x in (a, b)]
    return (below[0] - below[1]).abs().max().item() * math.sqrt(len(a) / 2)


def correlation(a, b):
    """In standard errors."""
    pair = torch.stack([a.flatten(), b.flatten()]).double()
    return abs(torch.corrcoef(pair)[0, 1].item()) * math.sqrt(a.numel())


@pytest.mark.parametrize(
    "counter, key, expected",
    [
        ((0, 0), (0, 0), (0x9D1C5EC6, 0x8BD50731)),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0xFD36D048, 0x2D17272C)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xBA3E4725, 0xF27D669E)),
    ],
)
def test_the_generator_gives_random123s_known_answers(counter, key, expected):
    key, counter = (tuple(np.array(pair, np.uint32)[:, None]) for pair in (key, counter))
    words = threefry(key, counter, lambda word, bits: word << bits | word >> 32 - bits)
    assert tuple(word.item() for word in words) == expected


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_and_eager_words_are_the_same(compiler, dynamic):
    def fn(seed, x):
        return RANDOM_WORDS(seed, x.shape, x.stride())

    compiler.check(fn, torch.tensor(0x1234_5678_9ABC_DEF0), torch.empty(37, 5).T, dynamic=dynamic)


def every_distribution(x):
    chance = torch.full_like(x, 0.3)
    return {
        "rand": torch.rand(x.shape, dtype=x.dtype),
        "randn": torch.randn(x.shape, dtype=x.dtype),
        "rand_like": torch.rand_like(x),
        "randn_like": torch.randn_like(x, memory_format=torch.contiguous_format),
        "uniform": x.clone().uniform_(-2, 3),
        "normal": x.clone().normal_(1, 3),
        "normal of numbers": torch.normal(2.0, 0.5, x.shape, dtype=x.dtype),
        "normal of tensors": torch.normal(x, chance),
        "log_normal": x.clone().log_normal_(0.5, 0.25),
        "exponential": x.clone().exponential_(2),
        "cauchy": x.clone().cauchy_(1, 2),
        "geometric": x.clone().geometric_(0.2),
        "bernoulli": x.clone().bernoulli_(0.8),
        "bernoulli of a tensor": torch.bernoulli(chance),
        "bernoulli of a row": x.clone().bernoulli_(chance[0]),
        "randint": torch.randint(-3, 4, x.shape),
        "wide randint": torch.randint(-(2**40), 2**50, x.shape),
        "randint_like": torch.randint_like(x, 10),
        "dropout": F.dropout(x, 0.25),
        "rrelu": F.rrelu(-x.contiguous(), training=True),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_distributions_and_layouts_are_eagers(dtype):
    x = torch.ones(101, 200, dtype=dtype).T
    expected, actual = every_distribution(x), compiled(every_distribution)(x)
    for name, want in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        assert significant_strides(got) == significant_strides(want), name
        assert distance(got, want) < 2.3, name
    assert actual["rand"].min() >= 0 and actual["rand"].max() < 1
    assert actual["uniform"].min() >= -2 and actual["uniform"].max() < 3
    assert actual["exponential"].min() > 0
    assert actual["randint"].unique().tolist() == list(range(-3, 4))


def test_values_are_independent_and_follow_the_seed(fresh_torch):
    draw = compiled(lambda x: (torch.rand_like(x), torch.rand_like(x)))
    x = torch.empty(400, 256)
    first, second = seeded(draw, x)
    later, _ = draw(x)
    neighbours = (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])
    for pair in [(first, second), (first, later), (second, later), *neighbours]:
        assert correlation(*pair) < 4
    counts = torch.bincount((first * 32).long().flatten() * 32 + (second * 32).long().flatten())
    assert abs(((counts - 100) ** 2 / 100).sum() - 1023) < 4 * math.sqrt(2 * 1023)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert torch.equal(seeded(draw, x)[1], second)
    symbolic = compiled(lambda x: (torch.rand_like(x), torch.rand_like(x)), dynamic=True)
    assert torch.equal(seeded(symbolic, x)[1], second)


def test_certain_outcomes():
    def fn(x):
        ends = x.clone().bernoulli_(0), x.clone().bernoulli_(1), torch.bernoulli(x)
        return *ends, *torch.native_dropout(x, 1.0, True), *torch.native_dropout(x, 0.5, False)

    x = (torch.arange(100) % 2).float()
    torch.testing.assert_close(compiled(fn)(x), fn(x))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.bernoulli(x + 2),
        lambda x: torch.normal(x, x - 1),
        lambda x: x.clone().bernoulli_(1.5),
        lambda x: torch.randint(300, (3,), dtype=torch.uint8),
        lambda x: torch.rand(3, dtype=torch.int64),
    ],
)
def test_bad_arguments_raise_as_in_eager(fn):
    for version in (fn, torch.compile(fn, backend="axloom")):
        with pytest.raises(RuntimeError):
            version(torch.zeros(3))


def test_dropout_fuses_with_its_neighbours():
    report = axloom.explain(lambda x: F.dropout(x.exp(), 0.1) + x, torch.ones(64, 100))
    assert (len(report.kernels), len(report.fallbacks)) == (1, 0)


def dropped_twice(x):
    return F.dropout(F.dropout(x.exp(), 0.3), 0.4)


def assert_gradient_is_the_value(fn):
    """As it is for `dropped_twice`, if the backward pass uses the forward pass's masks."""
    x = torch.randn(50, 40, requires_grad=True)
    y = fn(x)
    torch.rand(3)
    y.sum().backward()
    assert abs((y != 0).float().mean() - 0.7 * 0.6) < 0.05
    torch.testing.assert_close(x.grad, y)


CHECKPOINTS = {
    "none": lambda: compiled(dropped_twice),
    "symbolic": lambda: compiled(dropped_twice, dynamic=True),
    "inside": lambda: compiled(lambda x: checkpoint(dropped_twice, x, use_reentrant=False)),
    "outside": lambda: lambda x: checkpoint(compiled(dropped_twice), x, use_reentrant=False),
    "reentrant": lambda: lambda x: checkpoint(compiled(dropped_twice), x, use_reentrant=True),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_backward_pass_sees_the_same_masks(name):
    assert_gradient_is_the_value(CHECKPOINTS[name]())


def test_a_checkpoint_saves_seeds_and_no_masks():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        CHECKPOINTS["inside"]()(torch.randn(50, 40, requires_grad=True))
    assert sorted(tensor.numel() for tensor in saved) == [1, 1, 2000]


def test_masks_survive_a_backward_graph_that_fails_to_compile(monkeypatch, tmp_path):
    def fuse(graph, *rest, original=pipeline.fuse):
        if graph.consumes_inputs:
            raise KeyError("injected")
        return original(graph, *rest)

    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pipeline, "fuse", fuse)
    fn = torch.compile(
        lambda x: checkpoint(dropped_twice, x, use_reentrant=False), backend="axloom"
    )
    with pytest.warns(CompilerFailureWarning):
        assert_gradient_is_the_value(fn)


def test_attention_with_dropout():
    def attend(q, v):
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.25)

    q, v = torch.randn(2, 3, 24, 24) / 4, torch.eye(24).repeat(2, 3, 1, 1).requires_grad_()
    weights = compiled(attend)(q, v)
    kept = weights != 0
    assert abs(kept.float().mean() - 0.75) < 0.03
    torch.testing.assert_close(weights, (q @ q.mT / math.sqrt(24)).softmax(-1) * kept / 0.75)
    weights.sum().backward()
    torch.testing.assert_close(v.grad, weights.mT @ torch.ones_like(v))
