"""The text of graphs."""

from axloom.ir import combiners
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, call, const, lookup, when
from axloom.ir.graph import Origin
from axloom.ir.index import Var
from axloom.ir.printer import Printer, format_graph


def test_each_kind_of_node():
    build = GraphBuilder()
    build.origin = Origin("sort")
    n = build.symbol("n", 4)
    x, ids = build.input("x", (n, 8), DType.FLOAT32), build.input("ids", (3,), DType.INT64)
    (total,) = build.reduce((n,), (8,), combiners.SUM, lambda i, r: [x[i + r]])
    (running,) = build.scan((n,), 0, combiners.MAX, lambda i: [total[i]])
    marked = build.scatter(running, (3,), lambda u: ((lookup(ids[u], n),), const(1, x.dtype)))
    (shifted,) = build.composite(
        "shift", lambda: [build.map((n,), lambda i: when([i[0] - 1], marked[i[0] - 1], 0))]
    )
    (ordered,) = build.external([ids], [((3,), ids.dtype, (1,))], sorted, "sorts")
    build.update(ids, ordered)
    assert format_graph(build.finish([build.pin(shifted)])).splitlines() == [
        "input x: float32[n, 8] strides(8, 1)",
        "input ids: int64[3] strides(1)",
        "t1: float32[n] at (i0) = sum over (r0 < 8) of x[i0, r0]",
        "t2: float32[n] at (i0) = running max along i0 of t1[i0]",
        "t3: float32[n] at (i0) = t2[i0] then for (u0 < 3) set [lookup(ids[u0] < n)] with 1",
        "t4: float32[n] = composite shift(t3)",
        "  region (t3):",
        "    t4: float32[n] at (i0) = (t3[i0 - 1] if i0 - 1 >= 0 else 0)",
        "    yield t4",
        "t5: int64[3] strides(1) = external sort(ids)",
        "t6: int64[3] strides(1) at (i0) = t5[i0]",
        "t7: float32[n] strides(1) at (i0) = t4[i0]",
        "update ids = t6",
        "return t7",
    ]


def test_expressions():
    x, i = Tensor("x", (4,), DType.FLOAT32), Var("i", 4)
    shared = call("exp", x[i] * 0.5)
    text = Printer().exprs([shared / (shared + 1)])
    assert text == "($0 / ($0 + 1)) where $0 = exp((x[i] * 0.5))"
    text = Printer().exprs([when([i - 1], x[i - 1].to(DType.INT32), 0)])
    assert text == "(int32(x[i - 1]) if i - 1 >= 0 else 0)"


def test_namesakes_are_told_apart():
    first, second = (Tensor("x", (), DType.FLOAT32) for _ in range(2))
    assert Printer().exprs([first[()] - second[()] * first[()]]) == "(x[] - (x'1[] * x[]))"


def test_anonymous_text_depends_on_the_computation_alone():
    def text(name, scale):
        x, i = Tensor(name, (4,), DType.FLOAT64), Var(f"{name}_row", 4)
        return Printer(anonymous=True).exprs([x[i] * scale])

    assert text("a", 1.0) == text("b", 1.0)
    assert text("a", 1.0) != text("a", 1.0 + 2**-52)
    assert text("a", 0.0) != text("a", -0.0)
