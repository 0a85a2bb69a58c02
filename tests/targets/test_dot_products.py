"""Dot-product and matrix instructions: each twin, and the instruction itself if this CPU has it."""

import itertools
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from dot_product_cases import (
    ARM,
    BF16,
    MACHINES,
    S8,
    S16,
    U8,
    X86,
    Chain,
    Convolution,
    GuardedHost,
    Matmul,
    assembly,
    check,
    graph_of,
    run_on,
)
from numpy_harness import randn, run_python

from axloom import pipeline
from axloom.hardware import MULTIPLY_ADDS, Target
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType, convert
from axloom.ops.products import matmul
from axloom.options import Options
from axloom.runtime.cpu import machines

TARGETS = {(name, "twin"): machine.twin for name, machine in MACHINES.items()}
TARGETS |= {(name, "native"): each.native for name, each in MACHINES.items() if each.native}
CASES = {
    "frozen": Matmul(39, 140, 43, frozen=True),
    "ragged": Matmul(37, 203, 75),
    "symbolic": Matmul(32, 72, 32, symbolic="mk"),
    "transposed": Matmul(32, 70, 96, transposed="xw"),
    "one row": Matmul(1, 260, 37),
    "strided convolution": Convolution(1, 11, 19, 16, stride=2),
    "attention": Chain(32, 42, 32),
    "symbolic columns": Matmul(37, 72, 45, symbolic="mkn"),
    "several blocks of terms": Matmul(12, 4404, 33, frozen=True),
    "streamed": Matmul(21, 256, 600),
    "a band": Matmul(20, 130, 600, transposed="w"),
    "a band in place": Matmul(5, 130, 600, transposed="w"),
    "frozen convolution": Convolution(2, 9, 32, 40, frozen=True),
    "channels last": Convolution(2, 8, 64, 24, channels_last=True, symbolic="bs", frozen=True),
    "symbolic attention": Chain(40, 70, 24, symbolic="qk"),
}
QUICK_CASES = {
    ("AVX2", "native"): 7,
    ("AVX-512 VNNI", "native"): 7,
    ("AVX512-BF16", "native"): 7,
    ("AMX int8", "twin"): 6,
    ("smmla", "twin"): 6,
    ("bfmmla", "twin"): 7,
}
"""How many of the cases are not `slow`. The other targets repeat these ones' plans, and get one."""
FOR_INTEGERS = [key for key in TARGETS if BF16 not in MACHINES[key[0]].dtypes]


def on(key, *values, is_quick=True):
    name = "-".join([*key, *map(str, values)])
    return pytest.param(key, *values, id=name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("key", "case"),
    [
        on(key, case, is_quick=number < QUICK_CASES.get(key, 1))
        for key in TARGETS
        for number, case in enumerate(CASES)
    ],
)
def test_sums_are_exact_and_stay_inside_their_arrays(key, case):
    check(CASES[case], MACHINES[key[0]].dtypes, TARGETS[key])


@pytest.mark.parametrize(
    ("key", "left", "right"),
    [
        on(key, *pair, is_quick=key in QUICK_CASES and pair != (S16, S16))
        for key in FOR_INTEGERS
        for pair in [*itertools.product([S8, U8], repeat=2), (S16, S16)]
    ],
)
def test_the_largest_products_of_any_signs_wrap_around_and_never_saturate(key, left, right):
    def largest(rng, shape, dtype):
        return np.full(shape, dtype.lowest or dtype.highest)

    check(Matmul(4, 1 << 17 | 1 << 10, 16), (left, right), TARGETS[key], largest)


@pytest.mark.parametrize("key", [on(key, is_quick=key[0] == "smmla") for key in TARGETS])
def test_panels_that_many_cores_share(key):
    case, dtypes = Matmul(768, 514, 256, cores=64), MACHINES[key[0]].dtypes
    steps = pipeline.fuse(graph_of(case, dtypes), Options(), replace(TARGETS[key], cores=64)).steps
    assert any(cluster.panels for kernel in steps for cluster in kernel.clusters)
    check(case, dtypes, TARGETS[key])


@pytest.mark.parametrize("key", [on(key, is_quick=False) for key in FOR_INTEGERS])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_rounded_layers_have_the_same_bits_with_any_instruction(key, precision):
    x, w, v = randn(37, 192), randn(192, 64, seed=1), randn(64, 40, seed=2)
    build = GraphBuilder()
    inputs = [build.input(name, a.shape, DType.FLOAT32) for name, a in zip("xwv", (x, w, v))]
    graph = build.finish([build.pin(matmul(build, matmul(build, *inputs[:2]), inputs[2]))])
    graph = replace(graph, weights=frozenset(inputs[1:]))
    (ours,), (plain,) = (
        run_on(target, graph, GuardedHost(), precision=precision)([x, w, v])
        for target in (TARGETS[key], replace(TARGETS[key], multiply_adds=MULTIPLY_ADDS))
    )
    np.testing.assert_array_equal(ours, plain)


@pytest.mark.parametrize("key", [on(key) for key in TARGETS if key not in FOR_INTEGERS])
def test_bfloat16_sums_have_float32s_accuracy_and_keep_nan_and_infinity(key):
    x, w = convert(randn(8, 1024), BF16), convert(randn(16, 1024, seed=1), BF16)
    x[1, 5], x[2, 1023], w[3, 0] = np.nan, np.inf, -np.inf
    halves = [(each.view(np.uint32) >> 16).astype(np.uint16) for each in (x, w)]
    run = run_on(TARGETS[key], graph_of(Matmul(8, 1024, 16), (BF16, BF16)), GuardedHost())
    (actual,) = run([*halves, np.zeros(16, np.int8)])
    with np.errstate(invalid="ignore"):
        exact = (x[:, None].astype(np.float64) * w).sum(2)
    np.testing.assert_allclose(actual, exact, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", MACHINES)
def test_the_assembly_holds_the_instruction(name):
    machine = MACHINES[name]
    text = assembly(Matmul(96, 256, 32, frozen=True), machine.dtypes, machine.target)
    assert re.search(machine.pattern, text)
    assert not re.search("vpmaddubsw|vpdpbusds", text), "these saturate"
    if name.startswith("AMX"):
        assert "ldtilecfg" in text
        assert "tilerelease" in text
    elif machine.triple == ARM:
        loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\tb\.ne\t\1\n", text, re.MULTILINE)
        (body,) = (body for _, body in loops if re.search(machine.pattern, body))
        assert len(re.findall(machine.pattern, body)) == 24
        assert "[sp" not in body, "a register is spilled"
        assert len(re.findall(r"zip|mov\s+v|ld1", body)) <= 11


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AVX-512 VNNI", "AMX int8", "AMX bfloat16", "smmla", "bfmmla"])
@pytest.mark.parametrize("case", [case for case in CASES if case != "one row"])
def test_every_case_gets_the_instruction(name, case):
    machine = MACHINES[name]
    assert re.search(machine.pattern, assembly(CASES[case], machine.dtypes, machine.target))


def test_one_row_stays_on_vectors_where_there_is_amx():
    machine = MACHINES["AMX int8"]
    text = assembly(CASES["one row"], machine.dtypes, machine.target)
    assert "vpdpbusd" in text
    assert "tmm" not in text


@pytest.mark.parametrize(
    ("cpu", "features", "wanted"),
    [
        ("znver4", "avx512bw avx512vnni avx512bf16", "vpmaddwd vpdpbusd vdpbf16ps"),
        ("sapphirerapids", "avx512bw avx512vnni avx512bf16", "vpmaddwd vpdpbusd"),
        ("sapphirerapids", "avx512vnni avx512bf16 amx-int8 amx-bf16", "tdpbusd tdpbf16ps"),
        ("cortex-a72", "", ""),
        ("neoverse-n1", "dotprod", "sdot udot"),
        ("neoverse-v1", "dotprod i8mm bf16", "smmla ummla bfmmla"),
        ("apple-m2", "dotprod i8mm bf16", "sdot udot"),
    ],
)
def test_a_cpu_gets_only_the_instructions_that_are_fast_on_it(cpu, features, wanted):
    triple, vector_bytes = (X86, 64) if "avx" in features else (ARM, 16)
    target = Target(triple, cpu, ",".join(f"+{f}" for f in features.split()), vector_bytes, 32, 1)
    added = machines.with_dot_products(target).multiply_adds[len(MULTIPLY_ADDS) :]
    assert [(each.matrix or each).name for each in added] == wanted.split()


@pytest.mark.parametrize(
    ("setting", "is_allowed", "warning"),
    [("", True, ""), ("1", True, ""), ("1", False, "does not allow"), ("on", True, "takes 0 or 1")],
)
def test_amx_needs_the_variable_and_the_permission(
    setting, is_allowed, warning, monkeypatch, recwarn
):
    features = dict.fromkeys(MACHINES["AMX int8"].features.split(), True)
    monkeypatch.setattr(machines.llvm, "get_host_cpu_features", lambda: features)
    monkeypatch.setattr(machines, "request_amx", lambda: is_allowed)
    monkeypatch.setenv("AXLOOM_AMX", setting)
    target = machines._host.__wrapped__()
    is_on = setting == "1" and is_allowed
    assert any(each.matrix for each in target.multiply_adds) == target.has("amx-tile") == is_on
    assert [warning in str(each.message) for each in recwarn] == [True] * bool(warning)


ON_EVERY_THREAD = """
import numpy as np, axloom
from axloom.runtime.cpu.machines import host_target

assert any(each.matrix for each in host_target(2).multiply_adds)
rng = np.random.default_rng(0)
x, w = rng.integers(256, size=(333, 768), dtype="u1"), rng.integers(-128, 128, (200, 768), "i1")
product = lambda x, w: x.astype(np.int32) @ w.astype(np.int32).T
assert (axloom.jit(product, strict=True)(x, w) == product(x, w)).all()
"""


@pytest.mark.skipif(("AMX int8", "native") not in TARGETS, reason="this CPU has no AMX")
def test_the_variable_turns_amx_on_in_a_new_process():
    run_python("-c", ON_EVERY_THREAD, AXLOOM_AMX="1", AXLOOM_NUM_THREADS="2")


def random_case(draw):
    def size(most):
        """Often a multiple of a word, a vector or a tile, or next to one."""
        unit = draw.choice([1, 1, 4, 16, 32])
        return max(draw.randint(1, most) // unit * unit + draw.choice([0, 0, 0, 1, -1]), 3)

    def some(letters):
        return "".join(letter for letter in letters if draw.random() < 0.25)

    shared = {"frozen": draw.random() < 0.4, "cores": draw.choice([1, 2, 2, 8, 64])}
    kind = draw.choice([Matmul, Matmul, Matmul, Convolution, Convolution, Chain])
    if kind is Matmul:
        rows = draw.choice([1, 2, size(20), size(100), size(100), size(400)])
        depth, columns = size(draw.choice([100, 400, 5000])), size(draw.choice([40, 150, 700]))
        symbolic = some("m" if shared["frozen"] else "mkn") if rows > 2 else ""
        return Matmul(rows, depth, columns, some("xw"), symbolic, **shared)
    if kind is Chain:
        return Chain(size(100), size(150), size(70), some("qk"), cores=shared["cores"])
    taps, batch = draw.randint(1, 3), draw.randint(1, 3)
    window = taps, draw.randint(1, 2), draw.randrange(taps)
    layout = draw.random() < 0.5, some("bs" if batch == 3 else "s")
    return Convolution(batch, draw.randint(3, 18), size(80), size(70), *window, *layout, **shared)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300))
def test_random_contractions(seed):
    draw = random.Random(seed)
    name = draw.choice(list(MACHINES))
    case, dtypes = random_case(draw), MACHINES[name].dtypes
    if BF16 not in dtypes and draw.random() < 0.5:
        dtypes = draw.choices([S8, U8, S16], [4, 4, 1], k=2)
    print(name, case, *dtypes)
    check(case, dtypes, TARGETS.get((name, "native"), TARGETS[name, "twin"]))
