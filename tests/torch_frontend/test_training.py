import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn, optim
from torch._dynamo.testing import CompileCounterWithBackend
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.distributed.fake_pg import FakeStore
from traps import randn

from axloom import costs, pipeline
from axloom.runtime.cpu import launcher

STRICT = {"backend": "axloom", "options": {"strict": True}}


def saved_by(fn, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fn(*args)
    return saved


def gated(x, w):
    hidden = F.layer_norm(x, [8], w[0], w[1]) @ w
    return (F.silu(hidden) * (x @ w.T)) @ w


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_follows_cheaply_from_saved_values_is_not_saved(compiler, dynamic):
    x, w = randn(50, 8).requires_grad_(), randn(8, 8, seed=1).div(3).requires_grad_()
    compiler.check(gated, x, w, gradients=True, dynamic=dynamic)
    versions = gated, compiler.compile(gated, dynamic=dynamic)
    stored = [{t.data_ptr() for t in saved_by(v, x, w) if t.numel() == 400} for v in versions]
    assert list(map(len, stored)) == [6, 3]


def test_the_backward_pass_frees_saved_values_as_it_goes(monkeypatch):
    def layers(x, w):
        for _ in range(3):
            x = (x @ w).sin()
        return x.sum()

    def launch(self, *addresses):
        alive.append(sum(not storage.expired() for storage in storages))
        original(self, *addresses)

    def watch(tensor):
        storages.extend([StorageWeakRef(tensor.untyped_storage())] * (len(tensor) == 200))
        return tensor

    monkeypatch.setattr(costs, "BYTES_WORTH_FREEING", 1)
    storages, alive, original = [], [], launcher.SegmentCall.__call__
    x, w = randn(200, 64), randn(64, 64, seed=1).div(8).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(watch, lambda tensor: tensor):
        loss = torch.compile(layers, **STRICT)(x, w)
    monkeypatch.setattr(launcher.SegmentCall, "__call__", launch)
    (actual,), (expected,) = (torch.autograd.grad(y, w) for y in (loss, layers(x, w)))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
    assert alive[0] == 3 and alive[-1] < 2


def test_a_graph_may_be_retained_after_a_call_that_did_not():
    x, compiled = randn(5, 5).requires_grad_(), torch.compile(lambda x: (x @ x).sin(), **STRICT)
    (once,) = torch.autograd.grad(compiled(x).sum(), x)
    loss = compiled(x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 2 * once)


OPTIMISERS = {
    "sgd": lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.01, foreach=True),
    "adam": lambda p: optim.Adam(p, 0.01, weight_decay=0.1, amsgrad=True, foreach=True),
    "adamw": lambda p: optim.AdamW(p, torch.tensor(0.01)),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_an_optimiser_step_is_a_few_kernels_that_share_their_code(monkeypatch, name):
    def record(*job):
        executables.append(restored(*job))
        return executables[-1]

    executables, restored = [], pipeline.restored
    monkeypatch.setattr(pipeline, "restored", record)
    ours = [nn.Parameter(randn(150, 150, seed=seed)) for seed in range(4)]
    eagers = copy.deepcopy(ours)
    optimisers = OPTIMISERS[name](ours), OPTIMISERS[name](eagers)
    steps = torch.compile(optimisers[0].step, **STRICT), optimisers[1].step
    for _ in range(4):
        for own, eager in zip(ours, eagers):
            own.grad = torch.randn_like(own)
            eager.grad = own.grad.clone()
        for step, optimiser in zip(steps, optimisers):
            step()
            if isinstance(rate := optimiser.param_groups[0]["lr"], torch.Tensor):
                rate.mul_(0.5)
    torch.testing.assert_close(ours, eagers)
    assert len(executables) <= 2  # SGD's first step makes its momentum.
    kernels = executables[-1].entry.steps
    nests = [n.code for k in kernels for n in k.nests if n.outputs[-1].shape]
    assert len(kernels) <= 2 and (len(nests), len(set(nests))) == (4, 1)


def test_operators_on_lists(compiler):
    def fn(a, b, scale):
        torch._foreach_addcdiv_(b, a, torch._foreach_exp(a), [0.5, -2])
        return (
            torch._foreach_add(a, b, alpha=3),
            torch._foreach_mul(a, scale),
            torch._foreach_pow(2.0, a),
            torch._foreach_lerp(a, b, 0.25),
            torch._foreach_maximum(a, [0, 0.5]),
            torch._foreach_minimum(a, b),
            torch._foreach_norm(a, 1),
            torch._foreach_round(a),
        )

    lists = ([randn(3, 5, seed=seed).T, randn(4, seed=seed).double()] for seed in (0, 1))
    compiler.check(fn, *lists, torch.tensor(1.5))


def test_clipping_gradients():
    weights = [nn.Parameter(randn(n, 3)) for n in (2, 5)]
    for weight in weights:
        weight.grad = weight.detach().clone()
    norm = torch.compile(lambda: nn.utils.clip_grad_norm_(weights, 0.5, foreach=True), **STRICT)()
    torch.testing.assert_close(norm, torch.cat(weights).norm())
    torch.testing.assert_close([w.grad for w in weights], [w * 0.5 / norm for w in weights])


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this PyTorch has none")
def test_a_gradient_keeps_the_precision_that_grad_dtype_asks_for():
    x, scale = torch.ones(8, dtype=torch.bfloat16, requires_grad=True), randn(8)
    x.grad_dtype = torch.float32
    with torch.enable_grad():
        torch.compile(lambda x: (x * scale).sum(), backend="axloom")(x).backward()
    assert torch.equal(x.grad, scale)


def test_a_saved_tensor_may_come_back_with_other_strides_at_a_later_call():
    x = randn(6, 6).requires_grad_()
    run = torch.compile(lambda x: (x * 2).exp(), **STRICT)
    for unpack in (torch.clone, lambda t: t.T.contiguous().T, lambda t: (-t)._neg_view()) * 2:
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, unpack):
            y = run(x)
        torch.testing.assert_close(torch.autograd.grad(y, x, x)[0], 2 * y * x)


def test_a_step_over_more_tensors_runs_no_more_of_axlooms_python():
    def frames(count):
        def step(weights, gradients):
            torch._foreach_add_(weights, gradients)

        lists, seen = [[torch.ones(4) for _ in range(count)] for _ in range(2)], []
        (run := torch.compile(step, **STRICT))(*lists)
        sys.setprofile(
            lambda frame, event, _: seen.append((event, frame.f_globals.get("__name__")))
        )
        try:
            run(*lists)
        finally:
            sys.setprofile(None)
        assert all(weight.sum() == 12 for weight in lists[0])
        return sum(event == "call" and str(module).startswith("axloom") for event, module in seen)

    assert 0 < frames(2) == frames(12)


@pytest.mark.filterwarnings("error::axloom.errors.FallbackWarning")
@torch.enable_grad()
def test_distributed_data_parallel_may_split_the_graph(fresh_torch, request):
    class Modulated(nn.Module):  # Its filters' shape follows the batch, which must stay symbolic.
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(520, 520), nn.Tanh(), nn.Linear(520, 520))

        def forward(self, x):
            return F.conv1d(x[None], self.layers(x)[:, None, :5], groups=len(x))

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    request.addfinalizer(distributed.destroy_process_group)
    model, backend = Modulated(), CompileCounterWithBackend("axloom")
    replicated = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    compiled = torch.compile(replicated, backend=backend)
    for batch in 4, 6:
        torch._dynamo.mark_dynamic(x := randn(batch, 520), 0)
        with replicated.no_sync():
            results = compiled(x), model(x)
        pairs = ((y, torch.autograd.grad(y.mean(), [*model.parameters()])) for y in results)
        torch.testing.assert_close(*pairs, rtol=1e-4, atol=1e-4)
        assert backend.frame_count == 2


def test_later_backward_calls_take_any_gradient_that_the_first_could():
    """They skip AOTAutograd's own function where that would do nothing."""

    def both(x):
        return x.exp(), x.argmax(), x.sin().reshape(-1)

    x, g = randn(6, 6).requires_grad_(), randn(6, 6, seed=1)
    results = torch.compile(both, **STRICT)(x)[::2], both(x)[::2]
    batch = {"is_grads_batched": True}
    calls = [(g, {}), (g, {}), (g.T, {}), (g[0].expand(6, 6), {}), (torch.stack([g, -g]), batch)]
    for gradient, settings in calls:
        for chosen in (0, 1):
            given = gradient.flatten(-2) if chosen else gradient
            actual, expected = (
                torch.autograd.grad(each[chosen], x, given, retain_graph=True, **settings)
                for each in results
            )
            torch.testing.assert_close(actual, expected)
    (first,) = torch.autograd.grad(results[0][0], x, g, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        first.sum().backward()
    results[0][0].sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        results[0][0].sum().backward()


def test_compiling_leaves_the_setting_of_profiler_marks_as_it_was():
    torch.compile(lambda x: x + 1, **STRICT)(randn(3))
    assert torch._dynamo.config.record_runtime_overhead


def test_a_layer_norm_saves_its_statistics():
    x = randn(50, 8).requires_grad_()
    saved = saved_by(torch.compile(lambda x: F.layer_norm(x, [8]), **STRICT), x)
    assert sorted(tensor.numel() for tensor in saved) == [50, 50, 400]
