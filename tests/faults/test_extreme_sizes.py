"""No elements, more than 32 bits can count, and more than memory holds."""

import mmap

import numpy as np
import pytest
import torch

import axloom

pytestmark = pytest.mark.usefixtures("fresh_torch")
BEYOND_32_BITS = 2**31 + 37


def untouched_bytes(count):
    """Zeros that take memory only where they are written."""
    return np.frombuffer(mmap.mmap(-1, count, mmap.MAP_PRIVATE), np.uint8)


def test_a_model_takes_an_empty_batch_between_others():
    def program(x, w, total):
        total += x.sum(0)
        y = (x @ w).softmax(-1)
        return y, y.mean(0), x.T @ x, torch.cat([x, w.T]).cumsum(0)

    run = torch.compile(program, backend="axloom", options={"strict": True})
    for rows in (3, 0, 3):
        x, w, ours, theirs = torch.randn(rows, 4), torch.randn(4, 2), torch.ones(4), torch.ones(4)
        actual, expected = (run(x, w, ours), ours), (program(x, w, theirs), theirs)
        torch.testing.assert_close(actual, expected, equal_nan=True)


def test_a_count_beyond_32_bits():
    ones = torch.ones(1, dtype=torch.uint8).expand(BEYOND_32_BITS)
    total = torch.compile(lambda x: x.sum(), backend="axloom", options={"strict": True})
    assert total(ones).item() == BEYOND_32_BITS


def test_offsets_beyond_32_bits_in_reads_gathers_and_writes():
    def program(x, at):
        return x[-40:] + 1, x[at], x[:: 2**30].sum()

    def mark(column):
        column += 7

    x = untouched_bytes(2**32 + 5)
    x[[2**31, 2**32, -1]] = 3, 4, 5
    at = np.array([2**31, 2**32, 0])
    np.testing.assert_equal(axloom.jit(program, strict=True)(x, at), program(x, at))
    tensors = torch.from_numpy(x), torch.from_numpy(at)
    run = torch.compile(program, backend="axloom", options={"strict": True})
    torch.testing.assert_close(run(*tensors), program(*tensors))
    axloom.jit(mark, strict=True)(x[:: 2**30])
    assert x[:: 2**30].tolist() == [7, 7, 10, 7, 11]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "program",
    [lambda x: x + 1, lambda x: axloom.barrier(x + np.arange(len(x))).sum()],
    ids=["output", "arena"],
)
def test_jit_raises_memory_error_and_goes_on(program, strict):
    run = axloom.jit(program, strict=strict)
    for size in (3, 4, 2**48, 2**59, 5):
        x = np.broadcast_to(1.0, size)
        if size > 5:
            with pytest.raises(MemoryError):
                run(x)
        else:
            np.testing.assert_allclose(run(x), program(x))


def test_positions_plus_an_integer_argument_wrap_around():
    def function(x, start):
        positions = torch.arange(x.shape[0]) + start
        return positions >= start, positions + 1 > positions

    compiled = torch.compile(function, backend="axloom", dynamic=True, options={"strict": True})
    x, start = torch.zeros(9), 2**63 - 3
    torch.testing.assert_close(compiled(x, start), function(x, start))
