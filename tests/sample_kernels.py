"""One function for each way in which generated code walks memory. Few sizes fill their vectors."""

import functools

import torch
import torch.nn.functional as F
from torch_harness import trace


def floats(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def positions(extent, *shape):
    """With the first and the last, which lie at the edges of what they index."""
    indices = torch.randint(extent, shape)
    indices.view(-1)[:2] = torch.tensor([0, extent - 1])
    return indices


SAMPLES = {
    "pointwise": lambda: (lambda x: x.exp() + x.erf() * x.sin(), floats((1003,))),
    "symbolic": lambda: (lambda x, b: (x + b).softmax(-1), floats((13, 75), (75,))),
    "row reductions": lambda: (lambda x: x.var(1) + x.argmax(1), floats((9, 203))),
    "column sums": lambda: (lambda x: x.sum(0), floats((67, 75))),
    "transpose": lambda: (lambda x: x.T.contiguous(), floats((37, 75))),
    "strided": lambda: (lambda x: x[:, ::2] * 2 + x[:, :112:3].flip(1).amax(), floats((5, 131))),
    "short rows": lambda: (lambda x: x * x.amax(1, keepdim=True), floats((192, 3))),
    "reversed": lambda: (lambda x: x.flip(0) * 2, floats((203,))),
    "padding": lambda: (lambda x: F.max_pool2d(x, 3, 2, 1), floats((1, 3, 9, 37))),
    "gather": lambda: (lambda x, i: x.gather(1, i).tanh(), [*floats((3, 9)), positions(9, 3, 75)]),
    "resized": lambda: (
        lambda x: F.interpolate(x, (5, 75), mode="bilinear"),
        floats((1, 2, 7, 53)),
    ),
    "resized bytes": lambda: (
        lambda x: F.interpolate(x.permute(0, 3, 1, 2), (9, 27), mode="bicubic", antialias=True),
        [positions(256, 1, 9, 67, 3).to(torch.uint8)],
    ),
    "repeated": lambda: (lambda x: x.repeat_interleave(2, 1)[:, 1:] + 1, floats((3, 37))),
    "bags": lambda: (
        lambda table, i, offsets: F.embedding_bag(i, table, offsets, mode="sum"),
        [*floats((4000, 75)), positions(4000, 23), torch.tensor([0, 9, 9, 20])],
    ),
    "scatter": lambda: (
        lambda x, i, rows: x.index_add(0, i, rows),
        [*floats((7, 75)), positions(7, 5), *floats((5, 75))],
    ),
    "matmul": lambda: (lambda x, w, b: F.linear(x, w, b), floats((37, 53), (75, 53), (75,))),
    "conv": lambda: (
        lambda x, w: F.conv2d(x, w, padding=1).relu(),
        floats((1, 5, 9, 11), (13, 5, 3, 3)),
    ),
    "short windows": lambda: (
        lambda x, w: (x.unfold(1, 5, 1) * w).sum(-1).T.contiguous(),
        floats((3, 6), (5,)),
    ),
    "attention": lambda: (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
        floats(*[(1, 2, 37, 20)] * 3),
    ),
    "float16": lambda: (lambda x: x * x, floats((203,), dtype=torch.float16)),
    "bfloat16": lambda: (lambda x: x * x, floats((203,), dtype=torch.bfloat16)),
    "padded bytes": lambda: (
        lambda x: F.pad(x, (1, 2, 1, 0)) + F.pad(x, (3, 0, 0, 1)),
        [positions(100, 5, 203).to(torch.uint8)],
    ),
    "pieces": lambda: (lambda x: F.pad(x, (3, 2), "reflect").roll(5, 2) * 2, floats((1, 3, 75))),
    "interleaved bytes": lambda: (
        lambda x: torch.stack([x[:, 2], x[:, 0] + x[:, 1]], -1),
        [positions(100, 203, 3).to(torch.uint8)],
    ),
    "one narrowed lane": lambda: (lambda x: (x * x).int(), [positions(1000, 65)]),
    "integers": lambda: (
        lambda x, m: torch.where(m, x * x + 3, x >> 1).to(torch.int8),
        [positions(1000, 203).int(), torch.randn(203) > 0],
    ),
}


@functools.cache
def sample(name):
    """The traced function, and eager's result."""
    torch.manual_seed(0)
    fn, args = SAMPLES[name]()
    return trace(fn, *args, dynamic=name == "symbolic"), fn(*args)
