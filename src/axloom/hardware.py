"""What fusion and the schedulers know about the hardware."""

from __future__ import annotations

from dataclasses import dataclass

CACHE_LINE = 64


@dataclass(frozen=True)
class MatrixMultiply:
    """An instruction that does the work of a dot-product one for several rows and words at once."""

    name: str
    side: int
    """The most rows, columns and words that it takes."""
    feature: str

    @property
    def has_own_registers(self) -> bool:
        """AMX has. NEON's matrices lie in vector registers."""
        return self.side > 2


@dataclass(frozen=True)
class MultiplyAdd:
    """A vector instruction that multiplies two operands and adds the product to an accumulator.

    Dtypes go by their labels. A dot-product instruction is one with narrow operands and several
    terms, which fill the 32 bits of a lane.
    """

    name: str
    operands: tuple[str, str]
    accumulator: str
    terms: int = 1
    """How many products it adds to each lane."""
    per_cycle: float = 2
    latency: int = 5
    """In cycles, until the accumulator can be used again. Both are typical, not measured."""
    feature: str = ""
    """LLVM's name for what a CPU needs to execute it."""
    matrix: MatrixMultiply | None = None
    """What a register tile uses in its place, where that fits."""

    @property
    def op(self) -> str:
        """The operation that it serves, in the body of a sum."""
        return "mul" if self.terms == 1 else "_".join(["dot", *self.operands])

    @property
    def terms_per_cycle(self) -> float:
        return self.terms * self.per_cycle


_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
MULTIPLY_ADDS = (
    *(MultiplyAdd("fma", (each, each), each) for each in ("float32", "float64")),
    *(MultiplyAdd("mul, add", (each, each), each, per_cycle=1, latency=1) for each in _INTEGERS),
)
"""The instructions that every target has."""

_PAIRS, _BYTES = (("int16", "int16"), "int32", 2), (("uint8", "int8"), "int32", 4)
_HALVES = ("bfloat16", "bfloat16"), "float32", 2
DOT_PRODUCTS = {
    16: (
        MultiplyAdd("sdot", ("int8", "int8"), "int32", 4, latency=2, feature="dotprod"),
        MultiplyAdd("udot", ("uint8", "uint8"), "int32", 4, latency=2, feature="dotprod"),
        MultiplyAdd("bfdot", *_HALVES, latency=4, feature="bf16"),
    ),
    32: (
        MultiplyAdd("vpmaddwd", *_PAIRS, per_cycle=1.5, latency=1, feature="avx2"),
        MultiplyAdd("vpdpbusd", *_BYTES, feature="avxvnni"),
    ),
    64: (
        MultiplyAdd("vpmaddwd", *_PAIRS, per_cycle=1, latency=1, feature="avx512bw"),
        MultiplyAdd("vpdpbusd", *_BYTES, feature="avx512vnni"),
        MultiplyAdd("vdpbf16ps", *_HALVES, latency=6, feature="avx512bf16"),
    ),
}
"""By the bytes of a vector. None saturates: `vpmaddubsw` would, so AVX2 widens bytes to int16."""
MATRIX_MULTIPLIES = {
    ("sdot", 16): MatrixMultiply("smmla", 2, "i8mm"),
    ("udot", 16): MatrixMultiply("ummla", 2, "i8mm"),
    ("bfdot", 16): MatrixMultiply("bfmmla", 2, "bf16"),
    ("vpdpbusd", 64): MatrixMultiply("tdpbusd", 16, "amx-int8"),
    ("vdpbf16ps", 64): MatrixMultiply("tdpbf16ps", 16, "amx-bf16"),
}
"""By the dot-product instruction that each stands in for, and the bytes of a vector."""


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    """These three are in LLVM's terms."""
    vector_bytes: int
    vector_registers: int
    cores: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    """Both sizes are for one core."""
    most_operands: int = 383
    """Inputs and results of one kernel. This many pointers fit CUDA's block of arguments."""
    most_operations: int = 40
    most_instructions: int = 2048
    """These two limit one loop nest, to bound the time that it takes to compile."""
    multiply_adds: tuple[MultiplyAdd, ...] = MULTIPLY_ADDS

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def instruction(self, op: str, accumulator: str | None = None) -> MultiplyAdd:
        usable = (m for m in self.multiply_adds if accumulator in (None, m.accumulator))
        return next(each for each in usable if each.op == op)


@dataclass(frozen=True)
class Gpu(Target):
    """Its `cores` are multiprocessors, and its `cpu` is an architecture such as "sm_90". A vector
    is the widest access of one thread, and `l2_bytes` is a multiprocessor's share."""

    warp: int = 32
    block_threads: int = 256
    """The usual number of threads in a block."""
    most_threads: int = 1024
    shared_bytes: int = 48 << 10
    """The shared memory that every device gives a block by default."""
    block_elements: int = 1 << 16
    """The elements that one block streams in about the time that a second launch would cost."""

    @property
    def busy_threads(self) -> int:
        """How many threads it takes to keep the memory system busy."""
        return self.cores * self.most_threads


@dataclass(frozen=True)
class GpuLaunch:
    blocks: int
    threads: int
    """The threads in each block."""
    shared_bytes: int
    source: str
    """CUDA C, without the helpers that every kernel starts with."""


def gpu_target(capability: tuple[int, int], multiprocessors: int, l2_bytes: int) -> Gpu:
    architecture = "sm_{}{}".format(*capability)
    share = l2_bytes // multiprocessors
    return Gpu("nvptx64-nvidia-cuda", architecture, "", 16, 64, multiprocessors, 128 << 10, share)


A100 = gpu_target((8, 0), 108, 40 << 20)
H100 = gpu_target((9, 0), 132, 50 << 20)
