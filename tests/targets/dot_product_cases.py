"""Narrow contractions with exact answers, and a target for each instruction. It needs no PyTorch,
so it also runs under an emulator."""

import functools
from dataclasses import dataclass, replace

import llvmlite.binding as llvm
import numpy as np
from numpy_harness import guarded_memory

from axloom import pipeline
from axloom.hardware import DOT_PRODUCTS, MATRIX_MULTIPLIES, MULTIPLY_ADDS, Target
from axloom.ir.builder import GraphBuilder
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import call, when
from axloom.ir.index import size_value
from axloom.ir.kernel import clusters_in
from axloom.options import Options
from axloom.runtime.cpu.llvm import compile_assembly
from axloom.runtime.cpu.machines import host_target, request_amx
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.runtime.host import span
from axloom.targets.cpu import passes as cpu
from axloom.targets.cpu.emitter import emit_module

S8, U8, S16, BF16 = DType.INT8, DType.UINT8, DType.INT16, DType.BFLOAT16
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@dataclass(frozen=True)
class Machine:
    """The least CPU that has an instruction."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    dtypes: tuple[DType, DType]
    """Factors that get the instruction."""
    pattern: str
    """The instruction in assembly."""
    has_matrices: bool = False

    @property
    def target(self):
        registers = 16 if self.vector_bytes == 32 else 32
        features = ",".join(f"+{name}" for name in self.features.split())
        bare = Target(self.triple, self.cpu, features, self.vector_bytes, registers, cores=2)
        matrices = MATRIX_MULTIPLIES if self.has_matrices else {}
        dots = (
            replace(each, matrix=matrices.get((each.name, self.vector_bytes)))
            for each in DOT_PRODUCTS[self.vector_bytes]
            if bare.has(each.feature)
        )
        return replace(bare, multiply_adds=(*MULTIPLY_ADDS, *dots))

    @property
    def native(self):
        """None unless this CPU can execute the instruction."""
        host = host_target(2)
        if host.triple.startswith("x86") != (self.triple == X86):
            return None
        # The host's target has no AMX unless the user asks for it.
        has_amx = "amx" in self.features and llvm.get_host_cpu_features().get("amx-bf16")
        has_amx = has_amx and request_amx()
        names = self.features.split()
        is_present = all(has_amx if name.startswith("amx") else host.has(name) for name in names)
        return replace(self.target, triple=host.triple) if is_present else None

    @property
    def twin(self):
        """The same plans on this CPU, as if it lacked every instruction."""

        def lacking(each):
            matrix = each.matrix and replace(each.matrix, feature="none")
            return replace(each, feature="none", matrix=matrix)

        host, target = host_target(2), self.target
        features = ",".join(f for f in host.features.split(",") if not f.startswith("+amx"))
        target = replace(target, triple=host.triple, cpu=host.cpu, features=features)
        return replace(target, multiply_adds=tuple(map(lacking, target.multiply_adds)))


def _avx512(features, *rest):
    return Machine(X86, "skylake-avx512", f"avx512bw {features}", 64, *rest)


def _neon(features, *rest):
    return Machine(ARM, "neoverse-n1", f"dotprod {features}", 16, *rest)


_AMX = "avx512vnni avx512bf16 amx-tile amx-int8 amx-bf16"
MACHINES = {
    "AVX2": Machine(X86, "haswell", "avx2", 32, (S8, U8), r"vpmaddwd.*%ymm"),
    "AVX-VNNI": Machine(X86, "haswell", "avx2 avxvnni", 32, (S8, S8), r"\{vex\}\s+vpdpbusd.*%ymm"),
    "AVX-512": _avx512("", (U8, S8), r"vpmaddwd.*%zmm"),
    "AVX-512 VNNI": _avx512("avx512vnni", (U8, S8), r"vpdpbusd.*%zmm"),
    "AVX512-BF16": _avx512("avx512bf16", (BF16, BF16), r"vdpbf16ps.*%zmm"),
    "AMX int8": _avx512(_AMX, (U8, S8), r"tdpb(us|su)d", True),
    "AMX bfloat16": _avx512(_AMX, (BF16, BF16), r"tdpbf16ps", True),
    "sdot": _neon("", (S8, S8), r"sdot\s"),
    "udot": _neon("", (U8, U8), r"udot\s"),
    "bfdot": _neon("bf16", (BF16, BF16), r"bfdot\s"),
    "smmla": _neon("i8mm", (S8, S8), r"smmla\s", True),
    "ummla": _neon("i8mm", (U8, U8), r"ummla\s", True),
    "bfmmla": _neon("bf16", (BF16, BF16), r"bfmmla\s", True),
}


@dataclass(frozen=True)
class Matmul:
    """`x @ w.T`, plus a row of biases."""

    rows: int
    depth: int
    columns: int
    transposed: str = ""
    """Those of "x" and "w" whose terms are not adjacent in memory."""
    symbolic: str = ""
    """Those of "m", "k" and "n", the three sizes, that are not fixed."""
    frozen: bool = False
    cores: int = 2

    @property
    def sizes(self):
        return {"m": self.rows, "k": self.depth, "n": self.columns}

    def define(self, build, size, dtypes):
        m, k, n = map(size, "mkn")
        x = build.input("x", (m, k), dtypes[0], (1, m) if "x" in self.transposed else None)
        w = build.input("w", (n, k), dtypes[1], (1, n) if "w" in self.transposed else None)
        sums = _products(build, (m, n), [k], lambda i, r: (x[i[0], r[0]], w[i[1], r[0]]))
        bias = build.input("bias", (n,), S8)
        return build.map((m, n), lambda i: sums[i] + bias[i[1]].to(sums.dtype))

    def expected(self, x, w, bias):
        return x @ w.T + bias


@dataclass(frozen=True)
class Convolution:
    """Of square images, and then a ReLU."""

    batch: int
    side: int
    channels: int
    outputs: int
    taps: int = 3
    stride: int = 1
    pad: int = 1
    channels_last: bool = False
    symbolic: str = ""
    """Those of "b" and "s", the batch and the side, that are not fixed."""
    frozen: bool = False
    cores: int = 2

    @property
    def sizes(self):
        return {"b": self.batch, "s": self.side}

    def define(self, build, size, dtypes):
        b, s, c, taps = size("b"), size("s"), self.channels, self.taps
        strides = (s * s * c, 1, s * c, c) if self.channels_last else None
        x = build.input("x", (b, c, s, s), dtypes[0], strides)
        w = build.input("w", (self.outputs, c, taps, taps), dtypes[1])
        out = (s + 2 * self.pad - taps) // self.stride + 1

        def factors(i, r):
            at = [i[n + 1] * self.stride + r[n] - self.pad for n in (1, 2)]
            inside = [end for position in at for end in (position, s - 1 - position)]
            return when(inside, x[(i[0], r[0], *at)], 0), w[(i[1], *r)]

        sums = _products(build, (b, self.outputs, out, out), (c, taps, taps), factors)
        return build.map(sums.shape, lambda i: call("max", sums[i], 0))

    def expected(self, x, w):
        padded = np.pad(x, [(0, 0), (0, 0), (self.pad,) * 2, (self.pad,) * 2])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (self.taps,) * 2, (2, 3))
        windows = windows[:, :, :: self.stride, :: self.stride]
        return np.maximum(np.einsum("bcyxij,ocij->boyx", windows, w), 0)


@dataclass(frozen=True)
class Chain:
    """`clip(q @ k.T) @ v` for two heads: attention, with a softmax that is exact."""

    queries: int
    keys: int
    features: int
    symbolic: str = ""
    """Those of "q" and "k", the two lengths, that are not fixed."""
    frozen: bool = False
    cores: int = 2

    @property
    def sizes(self):
        return {"q": self.queries, "k": self.keys}

    def define(self, build, size, dtypes):
        m, n, d = size("q"), size("k"), self.features
        q = build.input("q", (2, m, d), dtypes[0])
        k, v = (build.input(name, (2, n, d), dtypes[1]) for name in "kv")
        scores = _products(
            build, (2, m, n), [d], lambda i, r: (q[(*i[:2], *r)], k[i[0], i[2], r[0]])
        )
        weights = build.map(
            scores.shape, lambda i: call("min", call("max", scores[i], 1), 9).to(dtypes[0])
        )
        return _products(
            build, q.shape, [n], lambda i, r: (weights[(*i[:2], *r)], v[i[0], r[0], i[2]])
        )

    def expected(self, q, k, v):
        return np.clip(q @ k.mT, 1, 9) @ v


def _products(build, shape, over, factors):
    def term(i, r):
        left, right = factors(i, r)
        wide = DType.FLOAT32 if left.dtype is BF16 else DType.INT32
        return [left.to(wide) * right.to(wide)]

    return build.reduce(shape, over, SUM, term)[0]


def graph_of(case, dtypes):
    build = GraphBuilder()
    sizes = case.sizes | {name: build.symbol(name, case.sizes[name], 3) for name in case.symbolic}
    graph = build.finish([build.pin(case.define(build, sizes.__getitem__, dtypes))])
    return replace(graph, weights=frozenset(graph.inputs[1:] if case.frozen else ()))


class GuardedHost(NumpyHost):
    """Every array starts right after a forbidden page, or ends right before one."""

    at_end = False

    def empty(self, shape, strides, dtype):
        element = np.dtype(np.uint16) if dtype is BF16 else dtype.numpy
        memory, start = guarded_memory(span(shape, strides) * dtype.itemsize, self.at_end)
        return np.ndarray(shape, element, memory, start, [s * dtype.itemsize for s in strides])

    def allocator(self, shape, strides, dtype):
        return functools.partial(self.empty, shape, strides, dtype)


def extremes(rng, shape, dtype):
    """Half are the least or the greatest value. Sums of the bfloat16 ones are exact in float32."""
    low, high = (-31, 31) if dtype is BF16 else (dtype.lowest, dtype.highest)
    values = rng.integers(low, high + 1, shape)
    return np.where(rng.random(shape) < 0.5, values, rng.choice([low, high], shape))


def run_on(target, graph, host, **options):
    """A function of the inputs and the sizes."""
    options = Options.parse(options)
    clustering = pipeline.fuse(graph, options, target)
    return pipeline.load(pipeline.generate(graph, clustering, options, target), host)


def check(case, dtypes, target, values=extremes):
    """Compare with NumPy's int64 sums. Symbolic sizes take several values."""
    graph, host, rng = graph_of(case, dtypes), GuardedHost(), np.random.default_rng(0)
    run = run_on(replace(target, cores=case.cores), graph, host)
    for extra, host.at_end in [
        (0, False),
        (0, True),
        *[(n, True) for n in (-99, 1, 14) if case.symbolic],
    ]:
        sizes = {symbol: max(symbol.hint + extra, 3) for symbol in graph.symbols}
        given, arrays = [], []
        for tensor in graph.inputs:
            shape, strides = (
                [size_value(n, sizes) for n in ns] for ns in (tensor.shape, tensor.layout)
            )
            given.append(values(rng, shape, tensor.dtype))
            arrays.append(host.empty(shape, strides, tensor.dtype))
            bits = given[-1].astype(np.float32).view(np.uint32) >> 16
            arrays[-1][...] = bits if tensor.dtype is BF16 else given[-1]
        (actual,) = run(arrays, tuple(sizes.values()))
        np.testing.assert_array_equal(actual, case.expected(*given).astype(actual.dtype))


def nests(case, dtypes, target):
    target = replace(target, cores=case.cores)
    steps = pipeline.fuse(graph_of(case, dtypes), Options(), target).steps
    return [cpu.loop_nest(cluster, Options(), target) for cluster in clusters_in(steps)]


def assembly(case, dtypes, target):
    modules = (emit_module(nest, target) for nest in nests(case, dtypes, target))
    return "".join(compile_assembly(module, target) for module in modules)
