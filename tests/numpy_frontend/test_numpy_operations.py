"""Each unindented line starts a program. Most give several results, to share one compilation."""

import numpy as np
import pytest
from numpy_comparison import arrays, check_program, program

import axloom

PROMOTION = """
f + 1.5, f * s, f + x, f + z, f + np.float64(2), n + 1, n / 2, n * s, n + f, u + n, u + 200, b + b
h * 2 + h, h + f, h.sum(), h.mean(0), h @ h.T, np.exp(u // 64), np.sqrt(abs(n)), -u, ~b, b * 2.0
u < 300, u == -1, n > 2**40, u > k, n == 3.0, b == 1, b**2, b * np.float32(2), True + n
np.add(n, n, dtype=np.float32), np.multiply(f, 2, dtype=float),
    np.add(x, y, dtype=int, casting="unsafe")
z + 1, z * f, np.sqrt(z), z[()], z[...], z.T, z.copy(), x[0, 0] * f, x.sum().astype(np.float32)
np.float32(x), np.float64(n.sum()), np.int32(x[0, 0] * 9), np.float32(s) * f, np.sqrt(s) * f,
    x * float(k)
x.astype(np.int32), x.astype(bool), b.astype(np.float32), n.astype(np.uint8), np.astype(f, float)
np.result_type(f, s), np.result_type(n, u), x.dtype == float, f.dtype.type is np.float32,
    np.finfo(f.dtype).eps
isinstance(x, np.ndarray), isinstance(s, float), np.isscalar(s), np.isscalar(x.sum()),
    np.isscalar(x), type(x) is np.ndarray, type(s) is float
"""
POINTWISE = """
x.astype(getattr(np, "float32")), getattr(x, "steps", 0), getattr(s, "label", 0), getattr(x, "T"),
    np.sum.__name__, np.finfo(s).eps, pow(k, 2, 5), getattr(np, "int8") is np.int8
w = n.astype(np.uint64); w > n, n >= w, w == i[0], w != -1, w > -k, k <= w, w < 2**63 + k
np.maximum.reduce([x, y, t]), np.logical_or.reduce((b, x > 0)), np.add.reduce([x, y], axis=1)
np.where(b, x, 0), np.where(x > 0, 1, -1), np.where(b, f, s), np.where(n, n, 0.5),
    np.where(z > 0, z, 1)
np.clip(x, -1, 1), x.clip(0), x.clip(max=s), np.clip(n, None, 2), np.clip(u, -5, 300),
    np.clip(x, y, v), np.clip(n, 0.5, 3)
np.round(x), x.round(2), np.round(x * 100, -1), n.round(), np.round(f, 1), divmod(n, 4),
    divmod(x, 0.3)
x**2, x**3, abs(x) ** 0.5, x**-1, x**-2, abs(x) ** 1.5, abs(x) ** -1.5, 2**x, abs(x) ** s, n**3,
    2 ** abs(n), x**0
np.select([x > 1, x < 0], [x, -y], 7), np.isclose(x, x + 1e-9 * y), np.sinc(x),
    np.polyval([1, 2, 3], x), np.polyval(v, x)
w = x / (n != 0); np.nan_to_num(w * n), np.nan_to_num(w, posinf=9), np.isposinf(w), np.isneginf(w),
    np.nan_to_num(n)
np.add.outer(v, v), np.subtract.outer(x, i), np.maximum(x, v), np.radians(x), np.real(x), np.fix(x),
    np.iterable(x), x.conj()
"""
REDUCTIONS = """
x.var(ddof=1, where=b), f.std(0, where=b, keepdims=True), n.var(1, where=v > 0)
x.sum(), x.sum(0), x.sum(axis=-1, keepdims=True), c.sum((0, 2)), c.sum(()),
    np.sum(x, keepdims=True), z.sum()
n.sum(), u.sum(1), b.sum(), n.prod(0), f.sum(dtype=float), n.sum(dtype=np.int8), b.sum(0, bool),
    np.prod(x, 1)
x.max(), x.min(0), np.amax(c, (1, 2)), n.max(1), b.max(0), u.min(), np.ptp(x, 1), h.max(1), t.max(0)
x.sum(where=b), x.max(1, where=b, initial=-1), x.sum(0, initial=s), x.mean(0, where=x > -9),
    n.min(initial=-20)
x.mean(), x.mean(1), n.mean(0), b.mean(), f.mean(dtype=float), c.mean((0, 1), keepdims=True),
    np.average(x, 1, abs(v))
x.var(), x.std(0), f.var(1, ddof=1), n.std(), np.var(c, (0, 2), keepdims=True), (x + 1e3).var(0),
    np.std(x, correction=1)
x.argmax(), x.argmin(0), n.argmax(1), b.argmax(1), c.argmax(1, keepdims=True), np.argmin(t),
    x.argmax(keepdims=True)
b.any(), b.all(0), n.all(1), np.any(x > 2, 1, keepdims=True), np.count_nonzero(n),
    np.count_nonzero(b, 0)
x.cumsum(), x.cumsum(0), n.cumsum(1), b.cumsum(0), np.cumprod(x, -1), np.maximum.accumulate(x, 1),
    u.cumsum(0)
np.add.reduce(x), np.multiply.reduce(x, 1), np.maximum.reduce(c, None), np.logical_or.reduce(n),
    np.logical_and.reduce(b, 1)
e.sum(), e.sum(0), e.sum(1), e.prod(0), e.mean(0), e.var(0), e.any(0), e.all(), e.max(1),
    e.max(0, initial=0), e.cumsum(0), e.T @ e
w = np.where(b, x, np.nan); w.max(0), w.argmax(0), w.argmin(1), np.nansum(w), np.nanmean(w, 0),
    np.nanmax(w, 0), np.nanmin(w, 1), np.nanprod(w, 1)
np.linalg.norm(x), np.linalg.norm(x, axis=1, keepdims=True), np.linalg.norm(v, 1),
    np.linalg.norm(v, np.inf), np.linalg.norm(n, 3, 0), np.linalg.norm(v, 0)
np.linalg.norm(x, "fro"), np.linalg.norm(x, 1), np.linalg.norm(c, -np.inf, (1, 2)),
    np.linalg.norm(c), np.trace(x), c.trace(1, 1, 2)
np.cov(x), np.cov(f, rowvar=False), np.cov(v), np.cov(x, y, bias=True), np.corrcoef(x),
    np.cov(v, v * v, ddof=0)
np.diff(x), np.diff(n, 2, 0), np.diff(b), np.diff(x, prepend=0, append=y), np.gradient(x, s),
    np.gradient(v), np.trapezoid(x, v), np.trapezoid(x, dx=s, axis=0)
np.convolve(v, v[:3]), np.convolve(v, v[:4], "same"), np.convolve(v, [1, 2], "valid"),
    np.correlate(v, v[:3], "same"), np.correlate(v, v[1:3], "full"), np.correlate(v, v[:4], "same")
"""
VIEWS = """
x[1], x[-1, 2], x[1:], x[:, ::2], x[::-1, 4:1:-2], x[None, ..., None], x[9:], x[-99:99], c[..., 1],
    x[k], x[:k, -k:]
w = x + 1; w[1:-1, ::-1], w.T, w[0], w.reshape(-1)[3:], w, w[2, 3]
(x + 1)[1:-1, ::-2], (y + 1).T, (x * 2)[3:3], (c + 1)[1, :, None, -2], (x - 1).reshape(-1, 2)[::2]
x.reshape(-1), x.reshape(-1, 2), x.T.reshape(-1), t.reshape(-1), t.reshape(-1, order="F"),
    x.ravel(), t.ravel(), x.flatten(), x[:, ::2].reshape(-1), x[::2].ravel()
c.transpose(1, 0, 2), c.T, c.swapaxes(0, -1), np.moveaxis(c, 0, -1), c.mT,
    np.transpose(c, (2, 0, 1)) * 1
np.expand_dims(x, 1), np.expand_dims(x, (0, -1)), x[None].squeeze(), np.squeeze(x[:1, :1], 0),
    np.atleast_2d(v), np.atleast_3d(x), np.atleast_1d(z)
np.broadcast_to(v, x.shape), np.broadcast_to(v + 1, (2, *x.shape)), np.broadcast_to(z, 3) + 1,
    [a * 1 for a in np.broadcast_arrays(v, c)]
np.flip(x), np.flip(x, 1) + y, np.flipud(x), np.fliplr(x), np.rot90(x), np.rot90(c, 3, (1, 2)) * 1
np.diag(x), np.diag(x, 2) * 1, np.diag(v), np.diag(v, -1), np.diagonal(c, -1, 1, 2), x.diagonal(9)
np.lib.stride_tricks.sliding_window_view(x, 3, 1),
    np.lib.stride_tricks.sliding_window_view(x, (2, 3)).max((2, 3))
np.asarray(x), np.array(x), np.asarray(x, np.float32), np.ascontiguousarray(t),
    np.asfortranarray(t), x.astype(float, copy=False), np.array(v, ndmin=3), x.copy()
len(x), x.shape, x.size, x.ndim, x.nbytes, np.shape(v), np.size(x, 1), np.ndim(s),
    [row.sum() for row in c]
"""
INDEXING = """
x[i], x[:, i[:3] // 2], x[i, i // 2], x[i[:, None], [0, -1]], x[[0, 2], 1:], x[[]], x[i, None],
    x[np.arange(len(x)), 2]
c[0, :, i // 2], c[:, i, 0], c[[0, 1], :, [1, 2]], c[..., i, :], c[[0], ..., [1]],
    c[:, [1], None, [2]], c[1, i]
x[v.argmax() % 3] * 1, x[1, v.argmin()], v[v.argmax()], x[u % 4], x[np.ix_(i, [0, 1])],
    v[np.array([True, False] * (len(v) // 2))]
np.take(x, i), x.take(i, 0), np.take(x, 1, 1), np.take(v, n, mode="wrap"),
    np.take(v, n, mode="clip"), np.take(x, 3), np.take_along_axis(x, x.argmax(1)[:, None], 1)
np.eye(4)[u % 4], np.array([1.5, 2.5])[b.astype(int)], np.bincount(u[0] % 4, minlength=4),
    np.bincount(u[0] % 3, v, 5)
"""
JOINING = """
np.pad(e, 1), np.pad(x, 1, "reflect", reflect_type="even"), np.repeat(c, [2, 0, 1], 0)
np.concatenate([x, y]), np.concatenate((x, n, f), 1), np.concatenate([x, e]),
    np.concatenate([v, x], None), np.concatenate([v, [1, 2]]), np.concatenate(c)
np.stack([x, y]), np.stack([x, y, f], -1), np.vstack([x, v]), np.hstack([x, y]), np.hstack([v, 1]),
    np.dstack([x, y]), np.column_stack([v, x.T]), np.append(v, s)
np.split(x, 2, 1), np.split(x + 1, [1, 3]), np.array_split(v * 2, 4), np.hsplit(x, [2]),
    np.vsplit(x, [k])
np.pad(x, 1), np.pad(n, ((1, 0), (2, 3)), constant_values=7), np.pad(v, (0, k), constant_values=s),
    np.pad(x, 1, constant_values=((1, 2), (3, 4)))
np.pad(x, 2, "edge"), np.pad(x, (1, 2), "wrap"), np.pad(x, ((0, 2), (3, 0)), "reflect"),
    np.pad(x, 2, mode="symmetric")
np.roll(x, 1, 0), np.roll(x, -2, 1), np.roll(x, (1, -1), (0, 1)), np.roll(x, 7), np.roll(v, 100),
    np.roll(v, k), np.roll(x, 0, 0), np.roll(x, 1, (0, 1))
np.tril(x), np.triu(c, 1), np.tril(b, -k), np.tile(v, 2), np.tile(x, (2, 1, 2)), np.repeat(x, 2, 0),
    x.repeat(3), np.kron(x[:2, :2], y)
np.r_[0, f[0], s], np.r_[x, y], np.c_[x, np.ones(len(x))], np.c_[v, v], np.delete(x, -1, 1),
    np.delete(v, k), np.insert(x, 0, 1, axis=1), np.insert(n, k, s), np.insert(v, len(v), z)
"""
PRODUCTS = """
np.einsum(x, [0, 1], y, [30, 1]), np.einsum(c, [..., 1], v, [1], [...]), np.einsum(x, [1, 0])
x @ y.T, x @ v, v @ x.T, v @ v, c @ x.T, c @ c.mT, c[:, None] @ c.mT, v @ c.mT, f @ f.T, f @ v
n @ n.T, b @ b.T, u @ u.T, n @ x.T, np.dot(x, v), x.dot(y.T), np.dot(c, c.mT), np.dot(x, 2),
    np.vdot(x, y), np.inner(x, y)
np.outer(v, x), np.tensordot(c, x), np.tensordot(c, x, ([2], [1])), np.tensordot(v, v, 1),
    np.tensordot(v, x, 0), np.vecdot(x, v), np.cross(x[:, :3], v[:3]),
    np.linalg.matrix_power(x @ x.T, 3), np.linalg.multi_dot([x, y.T, x[:, :2]])
np.einsum("ij,kj->ik", x, y), np.einsum("ij,ij", x, y), np.einsum("ij->j", x),
    np.einsum("ij->ji", x), np.einsum("ii", x[:4, :4]), np.einsum("...j,j", c, v),
    np.einsum("ji,jk", x, n)
np.einsum("ij,kj,kl->il", x, y, f), np.einsum("bij,ij,j,b->", c, x, v, c[:, 0, 0], optimize=True),
    np.einsum("ij,kl->ik", x, y), np.einsum("...i,...i->...", c, x[:1])
"""
CONSTRUCTORS = """
w = np.ndarray(x.shape, dtype=f.dtype); w[:] = x; w
np.zeros(x.shape), np.ones((2, len(x)), np.int8), np.full(3, s), np.full(x.shape, v), np.zeros(()),
    np.zeros(0), np.full(2, 7), np.ones(x.shape, order="F")
np.zeros_like(n), np.ones_like(t), np.full_like(n, 2.5), np.zeros_like(x, bool),
    np.ones_like(x, shape=3), np.empty_like(x).shape
np.arange(len(x)), np.arange(2, x.size, 3), np.arange(9, 0, -2), np.arange(0),
    np.arange(4, dtype=np.float32), np.arange(0, 1, 0.25) + z, np.arange(len(v)) * v
np.eye(len(x)), np.eye(3, 4, 1, int), np.identity(2), np.tri(3, k=-1),
    np.linspace(0, s, len(v)) * v, np.linspace(0, 1, 4), np.indices((2, 3)), np.meshgrid(v, i),
    np.meshgrid(v, i, indexing="ij", sparse=True)
np.array([s, 1]), np.array([x.sum(), z, 2]), np.array([[v[0], -v[1]], [k, 0]], np.float32),
    np.array([v, v]), np.array(s) * f, np.array([1, 2]), np.r_[1:4] * z
x.reshape(np.prod(x.shape)) * 1, x / np.sqrt(x.shape[1]), x * np.pi, x[: int(len(x) / 2)] + 1,
    x @ np.linalg.inv(2 * np.eye(6, 6))[: x.shape[1]] if x.shape[1] == 6 else None
sum(x[j] for j in np.arange(3)), x[np.triu_indices(3)], np.fromfunction(lambda p, q: p * q, (2, 3)),
    x * int(np.ones(3).sum())
np.linspace(x.min(), x.max(), len(v)), np.linspace(0, f.max(), 4, endpoint=False),
    np.mgrid[0 : len(x), 0 : len(v)] * x, np.ogrid[0 : len(x), 0:s:3j][0] * x
"""
WRITES = """
x[1:] = x[:-1]; x[:, ::2] = 0; x[0, 0] = s; x[-1] = v; x[::-2, 1] = y[::2, 0]; x
x += y; x *= 2; x[1:] -= x[:-1]; n //= 2; n <<= 1; b ^= True; f += x; x **= 2; None
w = x[1:]; q = w.T; q[0] = 5; before = x * 1; x[2] += 1; before, w * 1, q
w = x.reshape(-1); w[3:9] = 1; q = x.T.reshape(-1); q[0] = 99; p = t.ravel(); p[:] = 0; w, q
w = x + y; q = w.reshape(2, -1); q[0] = 0; p = w[:, 1:].reshape(-1); p += 1; w, p
w = np.zeros(x.shape); w[1:] = x[:-1]; w[0, [1, 2]] = 4; w[..., -1] += 1; q = np.empty_like(n);
    q[...] = x; q.fill(3); w, q
x[x < 0] = 0; y[b] = s; n[n > 3] = n.max(); c[:, b] = 1; t[b[:, 0]] = v; f[1, v > 0] = 2; None
x[i] = y[i]; y[[0, 1], [2, 3]] = [7, 8]; c[:, i, 0] = 1; n[i] += 1; v[v.argmax()] = 0; t[i[0]] *= 2;
    None
np.add.at(x, i, 1); np.add.at(v, i // 2, y[0]); np.maximum.at(n, (i, 0), n[0, 1]);
    np.subtract.at(y, [0, 0], v); None
np.add(x, y, out=y); np.multiply(v, 2, x); np.exp(t, out=t, where=b); np.sum(y, 0, out=v);
    np.clip(n, 0, 1, out=n); np.add(1, 2, out=f)
w = np.empty((len(x), len(x))); np.matmul(x, y.T, out=w); np.cumsum(x, 1, out=y);
    np.fill_diagonal(w, 0); np.copyto(x, v, where=b); np.putmask(t, b, y); w
total = x.sum(); kept = total; total += 1; first = x[0, 0]; x[0, 0] = 9; z += 1; total, kept, first,
    z
w = x.copy(); x[:] = y; y[:] = w; x[[0, 1]] = x[[1, 0]];
    np.put_along_axis(y, y.argmax(1)[:, None], 0, 1); n[0] = 2.9; u[0] = -n[0]; w
n[0, 0] = x.sum(); n[1] = i.min(); i[0] = np.sqrt(s) * 9; u[0] = n.min(); n[2].fill(h.min());
    round(x.sum(), 2), np.arange(3)[2] * [1, 2]
w = axloom.barrier(x * 2); w[0] = 1; q = axloom.barrier(y); q += 1; w + 1, w, q
"""
TABLES = PROMOTION, POINTWISE, REDUCTIONS, VIEWS, INDEXING, JOINING, PRODUCTS, CONSTRUCTORS, WRITES
PROGRAMS = [line for table in TABLES for line in table.strip().replace("\n    ", " ").splitlines()]


@pytest.mark.parametrize("source", PROGRAMS)
def test_it_agrees_with_numpy_at_constant_and_at_symbolic_sizes(source):
    check_program(source, (5, 6), (7, 8), (9, 12))


@pytest.mark.parametrize(
    "source",
    [
        "t + 1, t * t, np.exp(t), t + x, t + v, np.where(t > 0, t, 0), t.astype(int), np.copy(t)",
        "x.T * 2, t.copy(), np.zeros_like(t), np.roll(t, 1, 0), np.pad(t, 1), t @ t.T, t.cumsum(0)",
        "w = c.transpose(1, 2, 0); w + 1, w.sum(0), w.max(1), w[::-1] * 2, np.concatenate([t, t])",
    ],
)
def test_results_are_laid_out_as_numpy_lays_them_out(source):
    function, names = program(source)
    given = [arrays()[name] for name in names]
    for actual, expected in zip(axloom.jit(function)(*given), function(*given), strict=True):
        assert actual.strides == expected.strides


@pytest.mark.parametrize(
    "source",
    [
        "x + y.T",
        "x @ y",
        "x.reshape(7)",
        "x.reshape(np.array([4, 4]))",
        "x.sum(2)",
        "x[5]",
        "x[0, 0, 0]",
        "x[1.5]",
        "x[i * 100]",
        "x[[9]]",
        "x[1:] = y; x",
        "n += x; n",
        "u + 300",
        "u + k * 200",
        "n ** -1",
        "2**n",
        "-b",
        "e.max()",
        "e.argmin(0)",
        "x & 1",
        "np.concatenate([x, v])",
        "np.split(x, 2)",
        "np.zeros(-1) + x",
        "np.broadcast_to(v, x.shape)[0] = 1; v",
        "np.einsum('ij,jk', x, y)",
        "np.bincount(-abs(i) - 1, minlength=3)",
        "np.average(v, weights=v * 0)",
        "x * (1 / (s - s))",
        "x.missing",
        "n[0, 0] = x.sum() * np.nan; n",
        "n[0] = i.max() + 2**40; n",
        "n[0] = np.int64(2**40); n",
        "n.fill(x.max() * 1e20); n",
        "np.array([x.max() * 1e4, 1], np.int8)",
        "n[0, :2] = [1, 2**40]; n",
        "np.array([1, 300], np.uint8) + u[0, 0]",
    ],
)
@pytest.mark.filterwarnings("error", "default::RuntimeWarning")
def test_an_error_is_numpys_own_at_the_users_line(source):
    function, names = program(source)
    with pytest.raises(Exception) as expected:
        function(*(arrays()[name] for name in names))
    with pytest.raises(expected.type) as actual:
        axloom.jit(function)(*(arrays()[name] for name in names))
    assert str(actual.value) == str(expected.value)
    assert "function" in [entry.name for entry in actual.traceback]


def test_an_index_out_of_range_under_strict_writes_nothing():
    @axloom.jit(strict=True)
    def pick(x, i):
        x += 1
        return x[i]

    x = np.zeros(4)
    with pytest.raises(IndexError, match=r"return x\[i\]"):
        pick(x, np.array([-5]))
    assert not x.any()


@pytest.mark.parametrize("mode", ["wrap", "reflect", "symmetric"])
def test_a_margin_may_be_wider_than_its_axis(mode):
    source = f"np.pad(x, ((13, 0), (7, 17)), '{mode}'), np.pad(v, (k + 20, 1), '{mode}')"
    check_program(source, (5, 6), (4, 3), (2, 2), (1, 1), (7, 9))
