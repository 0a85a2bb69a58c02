"""A direct call of each Core ATen overload that no sample of `op_db` brings to the back end.

Either no sample calls it, or PyTorch rewrites it as other operators while it traces.
"""

import torch
from torch import rand, randn

aten = torch.ops.aten


def _integers():
    return torch.randint(-9, 9, (3, 5))


def _calling(overload, make_args, **kwargs):
    return str(overload), (lambda *args: overload(*args, **kwargs), make_args)


def _measuring(overload, *args):
    """The measure of a view, as a factor of a tensor."""
    return str(overload), (lambda x: x * overload(x[1:, 2:], *args), lambda: (randn(3, 5),))


CORE_CALLS = dict(
    [
        _calling(
            aten._native_batch_norm_legit.default,
            lambda: (randn(4, 3, 5), randn(3), randn(3), randn(3), rand(3), True, 0.1, 1e-5),
        ),
        _calling(
            aten._native_batch_norm_legit.no_stats,
            lambda: (randn(4, 3, 5), randn(3), randn(3), True, 0.1, 1e-5),
        ),
        _calling(aten.adaptive_avg_pool1d.default, lambda: (randn(2, 3, 7), [3])),
        _calling(aten.any.default, lambda: (_integers() > 7,)),
        _calling(aten.avg_pool1d.default, lambda: (randn(2, 3, 7), [3], [2], [1])),
        _calling(aten.bitwise_and.Scalar, lambda: (_integers(), 6)),
        _calling(aten.bitwise_or.Scalar, lambda: (_integers(), 6)),
        _calling(aten.bitwise_xor.Scalar, lambda: (_integers(), 6)),
        _calling(aten.div.Scalar_mode, lambda: (_integers(), 4), rounding_mode="floor"),
        _calling(aten.fmod.Scalar, lambda: (randn(3, 5), 0.3)),
        _calling(aten.native_dropout.default, lambda: (rand(3, 5) + 1, 0.3, True)),
        _calling(aten.rand.default, lambda: ([3, 5],)),
        _calling(aten.randn.default, lambda: ([3, 5],)),
        _calling(aten.randperm.default, lambda: (11,)),
        _calling(aten.upsample_bilinear2d.vec, lambda: (randn(2, 3, 4, 5), [7, 8], False, None)),
        _calling(aten.upsample_nearest2d.vec, lambda: (randn(2, 3, 4, 5), None, [2.0, 1.5])),
        _calling(aten.var.dim, lambda: (randn(3, 5), [1])),
        _measuring(aten.sym_is_contiguous.default),
        _measuring(aten.sym_numel.default),
        _measuring(aten.sym_size.int, 1),
        _measuring(aten.sym_storage_offset.default),
        _measuring(aten.sym_stride.int, 0),
    ]
)
CORE_CALLS["aten.atan2.out"] = (
    lambda a, b, out: aten.atan2.out(a, b, out=out),
    lambda: (randn(3, 5), randn(3, 5), randn(3, 5)),
)
CORE_CALLS["aten.resize_.default"] = (
    lambda x: aten.resize_.default(x + 1, [2, 4]),
    lambda: (randn(3, 5),),
)
