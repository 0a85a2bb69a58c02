"""Threads, recycled outputs and errors, as a user of `torch.compile` meets them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch_harness import assert_matches

from axloom.frontend.torch.host import TorchHost
from axloom.runtime.cpu.launcher import SegmentCall

pytestmark = pytest.mark.usefixtures("fresh_torch")


def compiled(fn, **settings):
    return torch.compile(fn, backend="axloom", options={"strict": True}, **settings)


def several_phases(x, w):
    y = (x @ w).softmax(0)
    return (y - y.mean()).cumsum(1) + x.sum(0)


def test_any_thread_count_is_right_and_repeats_its_bits(monkeypatch):
    teams, original = [], SegmentCall.__init__

    def record(launch, layout, sizes, threads, *others):
        teams.append(threads)
        original(launch, layout, sizes, threads, *others)

    monkeypatch.setattr(SegmentCall, "__init__", record)
    fn, x, w = compiled(several_phases), torch.randn(515, 259) / 8, torch.randn(259, 259)
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        first = fn(x, w)
        assert_matches(first, several_phases(x, w))
        assert all(torch.equal(fn(x, w), first) for _ in range(5))
    assert teams == ([1, 2, 5] if TorchHost().openmp else [1, 1, 1])


def test_python_threads_share_a_compiled_function():
    fn, w = compiled(several_phases), torch.randn(259, 259)
    inputs = [torch.randn(515, 259) / 8 for _ in range(4)]
    expected, together = [fn(x, w).clone() for x in inputs], threading.Barrier(4)

    def calls(x):
        together.wait()
        with torch.no_grad():
            return [fn(x, w) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        for results, wanted in zip(pool.map(calls, inputs), expected):
            for result in results:
                assert_matches(result, wanted)


def storage_as_tensor(storage):
    return torch.empty(0).set_(storage)


LENGTH = 1 << 18
WAYS_TO_KEEP = {
    "itself": (lambda y: y, lambda kept: kept),
    "view": (lambda y: y[5:], lambda kept: kept),
    "detached": (lambda y: y.detach(), lambda kept: kept),
    "data": (lambda y: y.data, lambda kept: kept),
    "numpy": (lambda y: y.numpy()[5:], torch.from_numpy),
    "dlpack": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
    "storage": (lambda y: y.untyped_storage(), storage_as_tensor),
    "storage slice": (lambda y: y.untyped_storage()[64:], storage_as_tensor),
    "lazy clone": (torch._lazy_clone, lambda kept: kept),
    "grown": (lambda y: y.resize_(2 * LENGTH), lambda kept: kept[:LENGTH]),
    "shrunk": (lambda y: y.resize_(10), lambda kept: kept),
    "shared": (lambda y: y.share_memory_(), lambda kept: kept),
}


@pytest.mark.parametrize("way", WAYS_TO_KEEP)
def test_an_output_that_is_kept_is_never_overwritten(way):
    # A length of its own, so that the only storage to recycle is the one that is kept.
    length = LENGTH + 10 + list(WAYS_TO_KEEP).index(way)
    double, (keep, read) = compiled(lambda x: x * 2), WAYS_TO_KEEP[way]
    kept = keep(double(torch.ones(length)))
    later = [double(torch.zeros(length)) for _ in range(2)]
    assert (read(kept) == 2).all()
    assert not any(y.any() for y in later)


def test_dead_outputs_are_recycled():
    double, x = compiled(lambda x: x * 2), torch.ones(LENGTH + 1)
    address = double(x).data_ptr()
    # Had the memory been freed, one of these would be likely to get it.
    others = [torch.empty_like(x) for _ in range(4)]
    assert address not in [other.data_ptr() for other in others]
    assert double(x).data_ptr() == address


def test_storage_that_its_last_owner_changed_is_not_recycled():
    double, x = compiled(lambda x: x * 2), torch.ones(LENGTH + 2)
    for change in (
        lambda y: y.untyped_storage().resize_(0),
        lambda y: y.resize_(2 * LENGTH),
        lambda y: y.share_memory_(),
        lambda y: y.numpy(),
    ):
        change(double(x))
        y = double(x)
        storage = y.untyped_storage()
        assert (storage.nbytes(), y.is_shared(), storage.resizable()) == (x.nbytes, False, True)
        assert torch.equal(y, x * 2)
        del y, storage


def test_weights_changed_behind_autograds_back_are_seen():
    model, x = torch.nn.Linear(96, 128), torch.randn(64, 96)
    fn, model.weight.grad = compiled(model), torch.randn(128, 96)
    for change in (
        lambda: None,
        lambda: model.weight.data.mul_(2),
        lambda: model.weight.data.numpy().fill(0.5),
        lambda: setattr(model.weight, "data", torch.randn(128, 96)),
        lambda: torch.optim.Adam([model.weight], lr=1, fused=True).step(),
    ):
        change()
        assert_matches(fn(x), model(x))


def test_an_index_out_of_range_in_a_parallel_kernel_names_the_line():
    def embed(table, indices, total):
        rows = F.embedding(indices, table)
        total.add_(rows.sum(0))
        return rows

    torch.set_num_threads(4)
    fn, table, total = compiled(embed), torch.randn(50, 64), torch.zeros(64)
    good = torch.randint(50, (20_000,))
    for position, index in ((0, 50), (10_000, -1), (19_999, 2**40)):
        bad = good.clone()
        bad[position] = index
        with pytest.raises(IndexError) as error:
            fn(table, bad, total)
        line = embed.__code__.co_firstlineno + 1
        assert f"{__file__}:{line}  rows = F.embedding(indices, table)" in str(error.value)
        assert not total.any()
    assert torch.equal(fn(table, good, total), table[good])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x.expand(n) + 1,
        lambda x, n: x.expand(n).cumsum(0)[-1] + 1,
        lambda x, n: (x + torch.arange(n)).exp().softmax(0).sum(),
    ],
    ids=["output", "arena", "row"],
)
def test_an_allocation_too_large_raises(fn):
    torch.set_num_threads(1)
    run, x = compiled(fn, dynamic=True), torch.ones(1)
    assert_matches(run(x, 3), fn(x, 3))
    for size in (2**46, 2**50, 2**60):
        with pytest.raises(MemoryError) as error:
            run(x, size)
        assert isinstance(error.value, RuntimeError)  # As in eager.
    assert_matches(run(x, 4), fn(x, 4))
