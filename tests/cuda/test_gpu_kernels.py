"""The values that each kind of schedule gives."""

import pytest
import torch
import torch.nn.functional as F
import traps
from eager_comparison import differences, observe
from fuzz_torch import check_seed
from kernel_suite import KERNELS
from torch import randint, randn
from torch.utils._pytree import tree_leaves

import axloom

SIZES = {
    "masked_softmax": {"b": 2, "h": 3, "s": 36},
    "add_layer_norm": {"n": 9, "d": 768},
    "rms_norm": {"n": 7, "d": 2040},
    "bias_gelu": {"n": 9, "d": 300},
    "split_swiglu": {"n": 20, "d": 88},
    "rotary": {"b": 2, "h": 3, "s": 10},
    "cross_entropy": {"n": 5, "v": 5001},
    "layer_norm_backward": {"n": 256, "d": 96},
    "group_norm_silu": {"b": 2, "c": 64, "s": 12},
    "column_standardize": {"n": 1001, "d": 40},
    "adam_updates": {"tensors": 3, "n": 501},
    "transpose_add": {"n": 100},
    "nearest_centroid": {"n": 300},
    "two_stage_blur": {"h": 60, "w": 90},
    "black_scholes": {"n": 5001},
    "lstm_gates": {"n": 8, "d": 64},
}
TRAPS = {name.removeprefix("case_"): case for name, case in vars(traps).items() if "case_" in name}


@pytest.mark.parametrize("name", KERNELS)
def test_benchmark_kernels(small_gpu, name):
    function, arguments = KERNELS[name](**SIZES[name])
    small_gpu.check(function, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_benchmark_kernels_on_a_large_gpu(gpu, name, dynamic):
    function, arguments = KERNELS[name](**({} if gpu.device == "cuda" else SIZES[name]))
    arguments = gpu.moved(arguments)
    exact = function(*(x.double() if x.is_floating_point() else x for x in arguments))
    results = gpu.compile(function, dynamic)(*arguments)
    for result, wide in zip(tree_leaves(results), tree_leaves(exact), strict=True):
        scale = float(wide.abs().max())
        torch.testing.assert_close(result.to(wide.dtype), wide, rtol=1e-5, atol=2e-6 * scale)


@pytest.mark.slow_when(name=[name for n, name in enumerate(TRAPS) if n % 4])
@pytest.mark.parametrize("name", [name for name in TRAPS if not name.endswith("_raises")])
def test_traps(gpu, name):
    function, make_args = TRAPS[name]()
    arguments = make_args()
    with torch.device(gpu.device):
        expected = observe(function, lambda: gpu.moved(arguments))
        actual = observe(gpu.compile(function), lambda: gpu.moved(arguments))
    if list(differences(expected, actual)):
        # Eager's two devices round some steps differently, and either answer is right.
        on_cpu = observe(function, make_args)
        mine = {name: x.cpu() for name, x in actual.items()}
        torch.testing.assert_close(mine, on_cpu, equal_nan=True)
        assert gpu.device == "cuda"


@pytest.mark.parametrize("name", [name for name in TRAPS if name.endswith("_raises")])
def test_traps_that_raise(gpu, name):
    function, make_args = TRAPS[name]()
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(*make_args())
    arguments = gpu.moved(make_args())
    with pytest.raises(eager.type, match=r"range|division"):
        gpu.compile(function)(*arguments)
    gpu.check(torch.sin, randn(5))


def test_complex_numbers(gpu):
    def function(z, w, x):
        return (z * w.conj()).exp(), (z / w).abs().sum(0), torch.view_as_complex(x) + 1j

    z, w = randn(9, 20, dtype=torch.cfloat), randn(20, dtype=torch.cfloat)
    gpu.check(function, z / 4, w, randn(33, 2))


@pytest.mark.slow_when(seed=range(6, 200))
@pytest.mark.parametrize("seed", range(200))
def test_random_programs(gpu, seed):
    outcome = check_seed(seed, shrinks=False, gpu="simulated" if gpu.simulated else "cuda")
    assert not outcome.verdict.failure, f"{outcome.verdict.details}\n{outcome.program}"


@pytest.mark.filterwarnings("ignore")
def test_a_bert_layer_forward_and_backward(gpu):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=1, vocab_size=50, **sizes)
    model = transformers.BertModel(config, add_pooling_layer=False).to(gpu.device).eval()
    tokens, weights = gpu.moved((randint(50, (3, 20)), randn(3, 20, 64)))

    def step(function):
        result = function(tokens)[0]
        return result, torch.autograd.grad(result, list(model.parameters()), weights)

    torch.testing.assert_close(step(gpu.compile(model)), step(model), rtol=1e-4, atol=1e-4)


SHAPES = {
    "searches": lambda: (
        lambda row, x: (torch.searchsorted(row, x), torch.bucketize(x, row[:9]), x.argmax(1)),
        *(randn(100).sort().values, randn(5, 700)),
    ),
    "a whole sum": lambda: (lambda x: (x.sum(), x.var(), x.argmax()), randn(70_001)),
    "a softmax too long to hold": lambda: (lambda x: x.softmax(1), randn(3, 9001)),
    "a softmax of columns": lambda: (lambda x: x.softmax(0), randn(50, 44)),
    "statistics over two axes": lambda: (lambda x: torch.var_mean(x, (0, 2)), randn(6, 5, 49)),
    "a row that threads exchange": lambda: (lambda x: x.softmax(1).flip(1) + x, randn(5, 100)),
    "pooling": lambda: (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), randn(2, 3, 9, 9)),
    "bags of different lengths": lambda: (
        lambda table, i, at: [F.embedding_bag(i, table, at, mode=m) for m in ("mean", "max")],
        randn(9, 12),
        randint(9, (300,)),
        torch.tensor([0, 2, 2, 290]),
    ),
    "resizing and its gradient": lambda: (
        torch.func.grad(lambda x: F.interpolate(x, (9, 4), mode="bilinear").square().sum()),
        randn(2, 3, 5, 7),
    ),
    "results in two layouts": lambda: (lambda x: (x.exp(), x.T.contiguous()), randn(70, 132)),
    "channels last": lambda: (
        lambda x: x.permute(0, 2, 3, 1).contiguous(),
        randn(2, 20, 6, 6).half(),
    ),
    "bfloat16 rows": lambda: (lambda x: F.layer_norm(x, [200]), randn(9, 200).bfloat16()),
    "atomic maxima of bytes": lambda: (
        lambda x, i, v: x.scatter_reduce(0, i, v, "amax"),
        randint(-9, 9, (7,), dtype=torch.int8),
        randint(7, (90,)),
        randint(-99, 99, (90,), dtype=torch.int8),
    ),
    "a cache written in place": lambda: (
        lambda cache, i, row: cache.index_copy_(1, i, row).sum(1),
        randn(3, 10, 8),
        torch.tensor([7, 2]),
        randn(3, 2, 8),
    ),
    "one of many rows": lambda: (lambda x: x.logsumexp([1, 2])[38] + 1, randn(127, 8, 32)),
    "rows updated in place": lambda: (lambda x: x.sub_(x.flip(1).mean(1, True)), randn(4, 300)),
}


@pytest.mark.parametrize("name", SHAPES)
def test_other_shapes(small_gpu, name):
    small_gpu.check(*SHAPES[name]())


def test_one_compilation_serves_every_size(small_gpu):
    def function(x, y):
        return x.softmax(1), (x * y.T).sum(0)

    compiled = small_gpu.compile(function, dynamic=True)
    small_gpu.check(function, randn(20, 50), randn(50, 20), compiled=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, columns in [(2, 3), (33, 257), (130, 31)]:
            small_gpu.check(function, randn(rows, columns), randn(columns, rows), compiled=compiled)


def test_a_huge_score_does_not_overflow_its_softmax(gpu):
    gpu.check(lambda x: (x * 0.3).softmax(1), randn(3, 70_000) * 1e20)


def test_a_tensor_that_starts_between_vectors(gpu):
    compiled, memory = gpu.compile(lambda x: x * 2), randn(1030)
    for start in (0, 1, 4):
        gpu.check(lambda x: x * 2, memory[start : start + 1024], compiled=compiled)


def test_more_tensors_than_one_table_holds(gpu):
    def function(*tensors):
        return [x * 2 for x in tensors]

    tensors = [randn(300 + n % 2) for n in range(180)]
    gpu.check(function, *tensors)
    assert len(gpu.explain(function, *tensors).kernels) == 2


@pytest.mark.parametrize("option", ["fusion", "inlining", "compaction"])
def test_with_a_pass_disabled(gpu, option):
    gpu.check(lambda x: (x.sin().softmax(1) * 2).cos(), randn(5, 200), disable=[option])


def test_under_verify_and_freeze(gpu):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8), torch.nn.ReLU())
    with torch.no_grad():
        gpu.check(model.to(gpu.device).eval(), randn(5, 8), verify=True, freeze=True)


@torch.no_grad()
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def test_images_lie_channels_last_between_convolutions(gpu):
    first, second = (torch.nn.Conv2d(n, 16, 3, padding=1).to(gpu.device) for n in (3, 16))

    def block(x):
        hidden = first(x).relu()
        return second(hidden) + hidden

    gpu.check(block, randn(2, 3, 14, 14))
    _, between, last = gpu.explain(block, randn(2, 3, 14, 14)).kernels
    assert between.launch.shared_bytes == 0 < last.launch.shared_bytes


def test_a_loop_kernel(gpu):
    @axloom.kernel
    def differences(x):
        return axloom.compute(len(x) - 1, lambda i: x[i + 1] - x[i])

    x = gpu.moved(randn(100))
    torch.testing.assert_close(gpu.compile(lambda x: differences(x) * 2)(x), x.diff() * 2)
    torch.testing.assert_close(differences(x), x.diff())
