"""The steps that random programs are made of.

Each takes a draft `d` and the name of an array `x`, and returns the name of its result. All are
well conditioned: nothing divides by, or takes the logarithm or root of, a value near zero.
"""

import math

from graph_reference import Unsuitable, is_float
from graph_source import Rounding

FEW_ULP, SUM = Rounding.FEW_ULP, Rounding.SUM
MOST_PRODUCTS = 20_000_000


def any_axis(d, x):
    return d.rng.randrange(d[x].ndim)


def along(axis, index):
    return f"[{':, ' * axis}{index}]"


def companion(d, x):
    """A value that broadcasts with `x`: an earlier one, which makes a diamond, or a new one."""
    shape = d[x].shape
    for name in d.rng.sample(d.names, len(d.names)) if d.chance(0.65) else ():
        pairs = zip(reversed(shape), reversed(d[name].shape))
        if name != x and all(n == m or 1 in (n, m) for n, m in pairs):
            d.require_room(shape, d[name].shape)
            return name
    trailing = shape[d.one_of(0, 0, d.rng.randrange(len(shape))) :] if shape else (1,)
    return d.argument([n if d.chance(0.75) else 1 for n in trailing])


def cheap(d, x):
    if d[x].dtype == bool:
        return d.let(d.one_of("~{0}", "{0} * 3", "np.where({0}, 1.5, -1.0)").format(x))
    forms = [
        "-{0}",
        "{0} + 1",
        "{0} * 3",
        "np.abs({0})",
        "np.maximum({0}, 1)",
        "np.clip({0}, 0, 2)",
    ]
    if is_float(d[x]):
        forms += ["{0} * 0.5", "{0} * {0}"]
    else:
        forms += ["{0} // 3", "{0} % 5", "{0} & 6", "{0} >> 1"]
    return d.let(d.one_of(*forms).format(x))


def costly(d, x):
    forms = ("np.tanh({0})", "np.sin({0})", "np.cos({0})", "np.exp(-np.abs({0}))",
             "np.log1p(np.abs({0}))", "np.sqrt({0} * {0} + 1)", "{0} / (1 + np.abs({0}))",
             "1 / (1 + np.exp(-np.tanh({0})))", "np.where({0} > 0, {0}, 0.1 * {0})")  # fmt: skip
    return d.let(d.one_of(*forms).format(d.floating(x)), FEW_ULP)


def pointwise(d, x):
    return d.one_of(cheap, costly)(d, x)


def cast(d, x):
    dtype = d.one_of("float32", "float64", "float32", "float64", "int32", "int64", "bool_")
    return d.let(f"{x}.astype(np.{dtype})")


def combine(d, x, y):
    d.require_room(d[x].shape, d[y].shape)
    forms = ("{} + {}", "{} + {}", "{} - {}", "{} * {}", "np.maximum({}, {})", "np.minimum({}, {})")
    return d.let(d.one_of(*forms).format(*d.rng.sample((x, y), 2)))


def binary(d, x):
    return combine(d, x, companion(d, x))


def select(d, x):
    exact = x if d.is_exact(x) else d.argument(d[x].shape)
    mask = d.let(f"{exact} {d.one_of('>', '<=', '==')} {d.one_of(0, 1)}")
    return d.let(f"np.where({mask}, {x}, {companion(d, x) if d.chance(0.6) else 0})")


def view(d, x):
    rank, axis = d[x].ndim, any_axis(d, x)
    extent = d[x].shape[axis]
    start = d.rng.randrange(extent)
    forms = (
        x + along(axis, f"{start // 2}:"),
        x + along(axis, f"{d.one_of('', 1)}:{d.one_of('', -1)}:{d.one_of(1, 2, 3)}"),
        x + along(axis, f"::{d.one_of(-1, -2)}"),
        x + along(axis, d.one_of(0, -1, start)),
        x + along(axis, None),
        f"np.flip({x}, {axis})",
        f"{x}.T",
        f"{x}.transpose{tuple(d.rng.sample(range(rank), rank))}",
        f"np.broadcast_to({x}, ({d.one_of(2, 3, 8)}, *{x}.shape))",
    )
    return d.let(d.one_of(*forms))


def reshape(d, x):
    axis = any_axis(d, x)
    factor = d.one_of(*(n for n in (1, 2, 3, 4, 8) if d[x].shape[axis] % n == 0))
    split = d.one_of(f"-1, {factor}", f"{factor}, -1")
    shapes = (
        "-1",
        f"*{x}.shape[:{axis}], -1",
        f"-1, {x}.shape[{axis}]",
        f"*{x}.shape[:{axis}], {split}, *{x}.shape[{axis + 1}:]",
        f"{x}.shape[::-1]",
    )
    return d.let(f"{x}.reshape({d.one_of(*shapes)})")


def reduce(d, x, keepdims=None):
    rank = d[x].ndim
    several = tuple(d.rng.sample(range(rank), d.rng.randint(1, rank)))
    axis = d.one_of(any_axis(d, x), any_axis(d, x), 0, -1, several, None)
    kinds = ("sum", "sum", "mean", "mean", "max", "min", "var", "std")
    kind = d.one_of("any", "all", "sum", "mean") if d[x].dtype == bool else d.one_of(*kinds)
    keepdims = d.chance(0.4) if keepdims is None else keepdims
    rounding = Rounding.EXACT if kind in ("max", "min") else SUM
    return d.let(f"{x}.{kind}(axis={axis}{', keepdims=True' * keepdims})", rounding)


def two_reductions(d, x):
    reduce(d, x)
    return reduce(d, x)


def reduce_and_broadcast_back(d, x):
    return combine(d, x, reduce(d, x, keepdims=True))


def softmax(d, x):
    x, over = d.floating(x), f"axis={d.one_of(-1, any_axis(d, x))}, keepdims=True"
    powers = d.let(f"np.exp({x} - {x}.max({over}))", FEW_ULP)
    total = d.let(f"{powers}.sum({over})", SUM)
    return d.let(f"{powers} / {total}", FEW_ULP)


def position(d, x):
    if not d.is_exact(x):
        x = d.one_of(*(name for name in d.names if d.is_exact(name) and d[name].ndim), x)
    axis, keepdims = d.one_of(any_axis(d, x), -1, None), d.chance(0.5)
    return d.let(f"{x}.{d.one_of('argmax', 'argmin')}(axis={axis}, keepdims={keepdims})")


def cumsum(d, x):
    return d.let(f"np.cumsum({x}, axis={any_axis(d, x)})", SUM)


def diamond(d, x):
    x = pointwise(d, x)
    reordered = [f"np.flip({x}, {any_axis(d, x)})", x + along(any_axis(d, x), ":1")]
    if d[x].shape == d[x].shape[::-1]:
        reordered += [f"{x}.T"] * 3
    return combine(d, x, d.let(d.one_of(*reordered)) if d.chance(0.6) else pointwise(d, x))


def shifted_sum(d, x):
    """Two to five windows of `x`, each moved along some of its axes."""
    reach = [d.one_of(0, 1, 2, 2, 4) if n > 4 else 0 for n in d[x].shape]
    if not any(reach):
        raise Unsuitable("too short")

    def window():
        starts = [d.rng.randint(0, r) for r in reach]
        slices = (f"{s or ''}:{s - r or ''}" for s, r in zip(starts, reach))
        return f"{x}[{', '.join(slices)}]"

    return d.let(" + ".join(window() for _ in range(d.rng.randint(2, 5))), FEW_ULP)


def stencil(d, x):
    producer = d.one_of(cheap, costly, costly, shifted_sum, reduce_and_broadcast_back, pad, None)
    return shifted_sum(d, producer(d, x) if producer else x)


def tall_argument(d, least, most):
    """One long axis, mostly the first, and up to two short ones."""
    shape = [d.one_of(1, 2, 3, 5, 8, 17, 33) for _ in range(d.one_of(0, 1, 1, 1, 2))]
    rows = max(d.rng.randint(least, most) // math.prod(shape), 24)
    shape.insert(d.one_of(0, 0, 0, len(shape)), rows)
    return d.argument(shape, d.one_of("float32", "float64"))


def tiled_stencil(d, x):
    """Long enough for tiles, with producers too costly to recompute for each window."""
    x = tall_argument(d, *d.one_of((30, 2000), (30, 2000), (20_000, 120_000)))
    x = d.let(f"np.tanh({x}) + np.sin({x})", FEW_ULP)
    for _ in range(d.one_of(1, 1, 2)):
        x = shifted_sum(d, d.one_of(costly, binary, pad)(d, x) if d.chance(0.3) else x)
    return x


def long_reduction(d, x):
    """Long enough to be cut into chunks, with the siblings and readers that may share them."""
    x = tall_argument(d, *d.one_of((1000, 8000), (40_000, 150_000)))
    x = pointwise(d, x) if d.chance(0.3) else x
    axis = d.one_of(None, *[d[x].shape.index(max(d[x].shape))] * 3)
    kind = d.one_of("var", "std", "var", "mean", "sum", "max", "argmin")
    reduced = d.let(
        f"{x}.{kind}(axis={axis}, keepdims=True)", SUM if kind != "max" else Rounding.EXACT
    )
    if d.chance(0.4):
        reduce(d, x)
    return combine(d, x, reduced) if d.chance(0.4) else reduced


def pad(d, x):
    widths = tuple((d.one_of(0, 1, 1, 3), d.one_of(0, 1, 1, 2)) for _ in d[x].shape)
    mode = d.one_of("", "", ", constant_values=1", ", 'edge'", ", 'wrap'", ", 'reflect'")
    return d.let(f"np.pad({x}, {widths}{mode})")


def roll(d, x):
    rolled = d.let(f"np.roll({x}, {d.one_of(1, -1, 2, 5, -11)}, {any_axis(d, x)})")
    return combine(d, x, rolled) if d.chance(0.5) else rolled


def join(d, x):
    shape, axis = d[x].shape, any_axis(d, x)
    if d.chance(0.25):
        return d.let(f"np.stack([{x}, {pointwise(d, x)}], {d.one_of(axis, -1)})")
    parts = [x, d.argument([*shape[:axis], d.extent(), *shape[axis + 1 :]])]
    parts += [pointwise(d, d.one_of(*parts))] if d.chance(0.5) else []
    return d.let(f"np.concatenate([{', '.join(d.rng.sample(parts, len(parts)))}], {axis})")


def gather(d, x):
    axis = any_axis(d, x)
    index = d.let(f"{d.argument([d.extent()], 'int64')} % {x}.shape[{axis}]")
    return d.let(x + along(axis, index))


def scatter(d, x):
    rows = d.extent()
    index = d.let(f"{d.argument([rows], 'int64')} % {x}.shape[0]")
    target, values = writable(d, x), d.argument([rows, *d[x].shape[1:]], d[x].dtype)
    forms = ("{}[{}] = {}", "np.add.at({}, {}, {})")
    return d.write(target, d.one_of(*forms).format(target, index, values), FEW_ULP)


def writable(d, x):
    """`x` itself, which may be an argument or a view of one, or else a copy."""
    if d[x].flags.writeable and d.chance(0.6):
        return x
    return d.let(d.one_of(f"{x}.copy()", f"np.zeros_like({x})", f"np.ones({x}.shape, {x}.dtype)"))


def assign(d, x):
    """Writes some slices of `x`, or values made from them, to others of the same shape."""
    moves = (("1:-1", "2:"), ("1:-1", "1:-1"), ("1:", ":-1"), (":-1", "1:"), ("::2", "::2"),
             (":", "::-1"), (":", ":"), (":", ":"), ("0", "-1"))  # fmt: skip
    chosen = [d.one_of(*moves) if n > 2 else (":", ":") for n in d[x].shape]
    written, read = (", ".join(side) for side in zip(*chosen))
    target, value = writable(d, x), d.one_of("1", *[f"{x}[{read}]"] * 4)
    if value != "1" and is_float(d[x]) and d.chance(0.5):
        value = pointwise(d, d.let(value))
    return d.write(target, f"{target}[{written}] {d.one_of('=', '=', '+=', '*=')} {value}")


def update(d, x):
    target = d.one_of(x, *(name for name in d.arguments if d[name].shape == d[x].shape))
    value = companion(d, x) if target == x else x
    forms = ["{0} += {1}", "{0} -= {1}", "{0} *= {1}", "np.maximum({0}, {1}, out={0})"]
    forms += ["{0}[...] = {1}"] if is_float(d[target]) else []
    return d.write(target, d.one_of(*forms).format(target, value))


def product(d, left, right):
    a, b = d[left], d[right]
    depth, width = a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
    d.require_room((*a.shape[:-1], width))
    if a.size * width > MOST_PRODUCTS:
        raise Unsuitable("too slow")
    scale = f" * {depth**-0.5:.2g}" if is_float(a) and depth > 16 else ""
    return d.let(f"{left} @ {right}{scale}", SUM)


def times_weight(d, x):
    shape, dtype = d[x].shape, d[x].dtype if d.chance(0.9) else None
    kind = d.one_of("right", "right", "transposed", "vector", "batched", "left")
    if kind == "left":
        return product(d, d.argument([d.extent(), shape[-2:][0]], dtype), x)
    if kind == "transposed":
        return product(d, x, d.let(f"{d.argument([d.extent(), shape[-1]], dtype)}.T"))
    batch = shape[:-2] if kind == "batched" else ()
    width = [] if kind == "vector" else [d.extent()]
    return product(d, x, d.argument([*batch, shape[-1], *width], dtype))


def matmul(d, x):
    x = d.floating(x) if d.chance(0.8) else x
    x = times_weight(d, pointwise(d, x) if d.chance(0.35) else x)
    return d.one_of(pointwise, binary)(d, x) if d.chance(0.6) else x


def sibling_matmuls(d, x):
    x, width = d.floating(x), d.extent()
    shapes = [
        [d[x].shape[-1], d.one_of(width, width, d.extent())] for _ in range(d.one_of(2, 2, 3))
    ]
    *_, first, second = (product(d, x, d.argument(shape, d[x].dtype)) for shape in shapes)
    return combine(d, first, second) if d.chance(0.5) else second


def gram(d, x):
    if d[x].ndim < 2:
        return product(d, x, x)
    flipped = d.let(f"np.swapaxes({x}, -1, -2)")
    return product(d, *d.rng.sample((x, flipped), 2))


def large_matmul(d, x):
    """Far deeper than it is wide, as a covariance is, or else large enough for cache blocks."""
    dtype = d.one_of("float32", "float64")
    if d.chance(0.5):
        x = d.argument([d.rng.randint(1000, 6000), d.one_of(2, 5, 16, 33)], dtype)
        x = d.one_of(pointwise, reduce_and_broadcast_back)(d, x) if d.chance(0.5) else x
        other = x if d.chance(0.5) else d.argument([len(d[x]), d.one_of(1, 3, 17)], dtype)
        return product(d, d.let(f"{x}.T"), other)
    rows, depth, width = (d.one_of(33, 67, 130, 256, 600) for _ in range(3))
    return product(d, d.argument([rows, depth], dtype), d.argument([depth, width], dtype))


def attention(d, x):
    x, keys = d.floating(x), d.extent()
    *batch, depth = d[x].shape
    scores = product(d, x, d.argument([*batch[:-1], depth, keys], d[x].dtype))
    weights = softmax(d, d.one_of(pointwise, binary)(d, scores) if d.chance(0.4) else scores)
    return product(d, weights, d.argument([*batch[:-1], keys, d.extent()], d[x].dtype))


def barrier(d, x):
    return pointwise(d, d.let(f"axloom.barrier({pointwise(d, x)})"))


def independent_branch(d, x):
    shape = d.shape() if d.chance(0.6) else [d.rng.randint(1, math.prod(d[x].shape))]
    return d.one_of(pointwise, pointwise, reduce)(d, d.argument(shape))


STEPS = (
    *[binary, view, reduce] * 4,
    *[pointwise, stencil, matmul] * 3,
    *[reshape, reduce_and_broadcast_back, diamond, assign, update, independent_branch] * 2,
    *[cast, select, two_reductions, softmax, position, cumsum, pad, roll, join, gather],
    *[sibling_matmuls, gram, large_matmul, attention, barrier, scatter],
    *[tiled_stencil, long_reduction],
)
