"""Streams, threads, graphs and devices. Most of it takes a real GPU."""

import gc
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from gpu_harness import needs_gpu
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

import axloom
from axloom.errors import FallbackError, FallbackWarning


def on_gpu(*shape):
    return randn(*shape, device="cuda")


def compiled(function, **settings):
    return torch.compile(function, backend="axloom", **settings)


def small_model():
    layers = nn.Embedding(50, 32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32)
    return nn.Sequential(*layers).cuda().eval()


def tokens():
    return torch.randint(50, (4, 9), device="cuda")


def test_a_bad_index_names_its_line_and_the_next_call_works(gpu):
    def lookup(table, index):
        return F.embedding(index, table) @ table.T

    function, table = gpu.compile(lookup), gpu.moved(randn(10, 16))
    with pytest.raises(IndexError, match=r"F\.embedding\(index, table\)"):
        function(table, gpu.moved(torch.tensor([3, 10])))
    gpu.check(lookup, table.cpu(), torch.tensor([3, 9]), compiled=function)


def test_a_call_that_fails_updates_no_argument(gpu):
    def update(total, table, index):
        total.add_(table[index].sum())

    total, table, index = gpu.moved((torch.ones(4), randn(10), torch.tensor([3, 99])))
    with pytest.raises(IndexError):
        gpu.compile(update)(total, table, index)
    assert total.tolist() == [1] * 4


def test_a_bad_scatter_leaves_the_other_elements(gpu):
    cache, index = gpu.moved((torch.zeros(4, 8), torch.tensor([2, 4])))
    with pytest.raises(IndexError):
        gpu.compile(lambda c, i: c.index_fill_(0, i, 1.0))(cache, index)
    assert cache[[0, 1, 3]].count_nonzero() == 0


def test_masks_leave_only_their_counting_to_a_library(gpu):
    def function(table, rows, offsets, mask):
        bags = F.embedding_bag(rows, table, offsets)
        return bags.index_put([mask], table[:2]), bags.index_put([mask], table[0])

    table, offsets, mask = randn(6, 4), torch.tensor([0, 2, 2]), torch.tensor([True, False, True])
    compiled = gpu.compile(function)
    with pytest.raises(IndexError):
        compiled(*gpu.moved((table, torch.tensor([1, 5, 6]), offsets, mask)))
    gpu.check(function, table, torch.tensor([1, 5, 0]), offsets, mask, compiled=compiled)


def test_scatters_are_left_to_pytorch_where_results_must_repeat(gpu):
    arguments = randn(5), torch.tensor([1, 1, 2]), randn(3)
    assert not gpu.explain(lambda x, i, v: x.index_add(0, i, v), *arguments).fallbacks
    torch.use_deterministic_algorithms(True)
    try:
        (fallback,) = gpu.explain(lambda x, i, v: x.index_add(0, i, v), *arguments).fallbacks
    finally:
        torch.use_deterministic_algorithms(False)
    assert "must repeat" in fallback.reason


def test_a_profile_times_kernels_and_library_calls(gpu):
    report = axloom.explain(lambda x: (x @ x).relu(), gpu.moved(randn(8, 8)), profile=True)
    assert [step.seconds > 0 for step in (*report.library_calls, *report.kernels)] == [True, True]


@needs_gpu
def test_kernels_run_on_the_current_stream():
    function, x = compiled(lambda x: x * 2), torch.zeros(1 << 20, device="cuda")
    function(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert function(x.fill_(3)).unique().tolist() == [6]


@needs_gpu
def test_new_threads_call_at_once():
    function, inputs = compiled(lambda x: x.softmax(1)), [on_gpu(9, 300) for _ in range(4)]
    function(inputs[0])
    results = {}

    def work(number):
        results[number] = [function(inputs[number]) for _ in range(200)]

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    for number, x in enumerate(inputs):
        torch.testing.assert_close(torch.stack(results[number]), x.softmax(1).expand(200, -1, -1))


@needs_gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@torch.no_grad()
def test_under_the_users_capture(mode):
    model, given, graph = small_model(), tokens(), torch.cuda.CUDAGraph()
    function = compiled(model, mode=mode)
    function(given)
    with torch.cuda.graph(graph):
        result = function(given)
    given.copy_(tokens())
    graph.replay()
    torch.testing.assert_close(result, model(given))
    with pytest.raises(IndexError):
        function(given + 50)


@needs_gpu
@torch.no_grad()
def test_reduce_overhead_launches_one_graph_and_keeps_earlier_results():
    model, inputs = small_model(), [tokens() for _ in range(5)]
    function = compiled(model, mode="reduce-overhead")
    results = [function(given) for given in inputs]
    torch.testing.assert_close(results, [model(given) for given in inputs])
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as recorded:
        function(inputs[0])
    names = [event.name for event in recorded.events()]
    assert names.count("cudaGraphLaunch") == 1 and not {"aten::addmm", "aten::mm"} & set(names)
    with pytest.raises(IndexError):
        function(inputs[0] + 50)
    model[1].weight.mul_(2)
    model[3].weight.data = model[3].weight * 3
    torch.testing.assert_close(function(inputs[1]), model(inputs[1]))


@needs_gpu
@torch.no_grad()
def test_a_graph_outlives_the_one_that_was_captured_before_it():
    models, given = [small_model().half(), small_model().bfloat16()], tokens()
    functions = [compiled(model, mode="reduce-overhead") for model in models]
    expected = [function(given) for function in functions * 2][-1]
    del models[0], functions[0]
    gc.collect()
    torch.cuda.empty_cache()
    torch.testing.assert_close(functions[0](given), expected)


@needs_gpu
@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "FLASH_ATTENTION"])
def test_attention_with_dropout_is_called_thrice_before_its_backward_pass(backend):
    def attend(x, values):
        return F.scaled_dot_product_attention(x, x, values, dropout_p=0.5).float().sum()

    function, x = compiled(attend, mode="reduce-overhead"), on_gpu(2, 2, 64, 32).half()
    values = torch.ones_like(x, requires_grad=True)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        totals = [function(x, values) for _ in range(3)]
    for total in reversed(totals):  # Each is linear in the values.
        (gradient,) = torch.autograd.grad(total, values)
        assert gradient.float().sum().item() == pytest.approx(total.item(), rel=2e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it takes two GPUs")
def test_results_lie_on_a_gpu_that_is_not_the_current_one():
    script = """if True:
        import torch
        x = torch.ones(9, device="cuda:1")
        torch.testing.assert_close(torch.compile(lambda x: x * 2, backend="axloom")(x), x * 2)
    """
    subprocess.run([sys.executable, "-c", script], check=True)  # The first has no context there.


@needs_gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_training_with_an_optimiser_follows_eager(mode):
    def losses(wrap):
        torch.manual_seed(0)
        model = small_model()
        optimiser, target = torch.optim.AdamW(model.parameters(), 1e-3), on_gpu(4, 9, 32)
        forward, step = wrap(model), wrap(lambda: optimiser.step())
        for _ in range(5):
            optimiser.zero_grad()
            loss = F.mse_loss(forward(tokens()), target)
            loss.backward()
            step()
            yield loss.item()

    mine = list(losses(lambda function: compiled(function, mode=mode)))
    assert mine == pytest.approx(list(losses(lambda function: function)), rel=1e-4)


@needs_gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_dropout_follows_the_gpus_seed(mode):
    function, x = compiled(lambda x: F.dropout(x, 0.25), mode=mode), on_gpu(100_000)

    def masks():
        torch.cuda.manual_seed(1)
        return torch.stack([function(x) == 0 for _ in range(4)])

    first = masks()
    assert torch.equal(first, masks()) and len(first.unique(dim=0)) == 4
    assert first.float().mean().item() == pytest.approx(0.25, abs=0.01)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_convolution_and_attention_train_under_autocast_with_no_fallback(dtype):
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2)
    model, images = nn.Sequential(*layers).cuda(), on_gpu(4, 3, 18, 18)

    def loss(x):
        with torch.autocast("cuda", dtype):
            heads = model(x).unflatten(1, (2, 16))
            mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
            return (mixed.softmax(-1) * heads).sum(-1).square().mean()

    found = [
        torch.autograd.grad(function(images), model[0].weight)[0]
        for function in (compiled(loss, options={"strict": True}), loss)
    ]
    assert (found[0] - found[1]).norm() < 0.05 * found[1].norm()


@needs_gpu
def test_a_number_on_the_cpu_is_no_other_device():
    function, x = compiled(lambda x, scale: (x * scale).sin(), mode="reduce-overhead"), on_gpu(9)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        for scale in (2.0, 3.0, 4.0, 5.0):
            torch.testing.assert_close(function(x, torch.tensor(scale)), (x * scale).sin())
            torch.testing.assert_close(function(x, scale), (x * scale).sin())


@needs_gpu
def test_tensors_on_two_devices_warn_once_and_stay_where_they_are():
    def function(x, y):
        return x.sin() + y.cos().cuda(), y * 2

    x, y = on_gpu(9), randn(9)
    with pytest.warns(FallbackWarning, match="Put its tensors on cuda:0") as caught:
        torch.testing.assert_close(compiled(function)(x, y), function(x, y))
    assert [each.category for each in caught].count(FallbackWarning) == 1
    with pytest.raises(Exception, match="on the cpu device") as refusal:
        compiled(function, options={"strict": True})(x, y)
    assert isinstance(refusal.value.inner_exception, FallbackError)


@needs_gpu
def test_a_tensor_past_32_bit_indices():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("it takes 16 GiB")
    function = compiled(lambda x: (x + 1, x.amax(1)), dynamic=True)
    for rows in (70, (1 << 16) + 3):
        x = torch.zeros(rows, 1 << 15, dtype=torch.int8, device="cuda")
        x[-1, -5] = 7
        more, most = function(x)
        assert (more[-1, -5], more.min(), most[-1], most[-2]) == (8, 1, 7, 0)


@needs_gpu
def test_a_call_keeps_no_memory():
    function, x = compiled(lambda x: (x - x.mean(0)).softmax(1).sum()), on_gpu(4000, 4000)
    before = torch.cuda.memory_allocated()
    function(x)
    assert torch.cuda.memory_allocated() == before
