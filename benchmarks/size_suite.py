"""The kernels of kernel_suite.py at other sizes, named as in `rms_norm/tenth`."""

import functools

from kernel_suite import KERNELS

# fmt: off
SIZES = {
    # The builder's arguments for: a tenth, ten times, primes, tiny, and one huge axis.
    "masked_softmax": [(2, 5, 256), (20, 12, 512), (3, 11, 251), (1, 2, 7), (1, 1, 2503)],
    "add_layer_norm": [(410, 768), (40960, 768), (2039, 773), (3, 5), (3, 1_000_003)],
    "rms_norm": [(51, 2048), (5120, 2048), (509, 2053), (3, 5), (350_003, 3)],
    "bias_gelu": [(102, 3072), (10240, 3072), (1021, 3067), (3, 5), (1_000_003, 3)],
    "split_swiglu": [(51, 2816), (5120, 2816), (509, 2819), (3, 5), (1, 1_500_007)],
    "rotary": [(1, 16, 205, 64), (10, 16, 2048, 64), (3, 13, 509, 62), (1, 2, 3, 4),
               (1, 1, 100_003, 16)],
    "cross_entropy": [(26, 32000), (2560, 32000), (251, 32003), (3, 5), (1_000_003, 7)],
    "layer_norm_backward": [(410, 768), (40960, 768), (2039, 773), (3, 5), (300_007, 11)],
    "group_norm_silu": [(1, 128, 40), (10, 128, 128), (3, 96, 61), (1, 32, 2), (1, 32, 257)],
    "column_standardize": [(1638, 200), (163_840, 200), (16381, 199), (5, 3), (1_000_003, 3)],
    "adam_updates": [(2, 17000), (16, 270_000), (13, 20011), (1, 7), (1, 1_000_003)],
    "transpose_add": [(474,), (4744,), (1499,), (5,)],
    "nearest_centroid": [(2000, 64, 12), (200_000, 64, 12), (20011, 61, 13), (7, 3, 2),
                         (1_000_003, 3, 2)],
    "two_stage_blur": [(486, 648), (4858, 6476), (1531, 2053), (5, 7), (5, 600_011)],
    "black_scholes": [(100_000,), (10_000_000,), (1_000_003,), (7,)],
    "lstm_gates": [(6, 512), (640, 512), (61, 509), (1, 3), (100_003, 5)],
}
# fmt: on

SIZED_KERNELS = {
    f"{name}/{label}": functools.partial(KERNELS[name], *arguments)
    for name, sizes in SIZES.items()
    for label, arguments in zip(("tenth", "tenfold", "primes", "tiny", "long"), sizes)
}
