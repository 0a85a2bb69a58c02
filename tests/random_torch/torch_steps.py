"""The kinds of line. Each takes the draft and a value's name, and gives text that uses the value.

A line that eager refuses is dropped, so a step need not be valid for every shape and dtype.
"""

import math

import torch
from torch_undefined import Unsuitable

FLOATS = (*[torch.float32] * 4, torch.float64, torch.float16, torch.bfloat16, torch.bfloat16)
DTYPES = (*FLOATS, *FLOATS, torch.bool, torch.bool, torch.uint8, torch.int8, torch.int16,
          torch.int32, torch.int64, torch.int64)  # fmt: skip
_NUMBERS = ("2", "3", "-1", "0", "1", "7", "-3", "300", "True", "0.5", "0.1", "-2.5", "1.0", "1e-3",
            "0.0", "-0.0", "inf", "nan", "1e5", "2**33")  # fmt: skip
_EXACT = """neg abs floor ceil trunc round frac sign relu square reciprocal isnan isinf isfinite
    signbit logical_not bitwise_not nan_to_num clone"""
_FUNCTIONS = """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh
    erf erfc sqrt rsqrt sigmoid tanh sigmoid exp"""
_ACTIVATIONS = "gelu silu mish softplus elu leaky_relu hardswish hardsigmoid hardtanh"
_BINARY = """maximum minimum maximum fmax fmod atan2 hypot copysign pow logaddexp logical_and
    logical_xor xlogy add div"""
_SCATTERS = "index_copy index_add index_fill index_put scatter_add scatter_reduce scatter"


def _axis(d, x):
    return d.rng.randrange(d[x].dim())


def _axes(d, x):
    return sorted({_axis(d, x), *(axis for axis in range(d[x].dim()) if d.chance(0.3))})


def _with(shape, axis, extent):
    return [*shape[:axis], extent, *shape[axis + 1 :]]


def _number(d):
    if d.chance(0.1):
        return d.number(d.one_of("2", "5", "0.5", "-1.25"))
    return d.rng.choice(_NUMBERS)


def _partner(d, x, dtype=None):
    """A tensor that broadcasts with `x`."""
    shape = d[x].shape
    fitting = [
        name
        for name in d.values
        if dtype in (None, d[name].dtype) and d[name].dim() <= len(shape)
        if all(n in (1, m) for n, m in zip(d[name].shape[::-1], shape[::-1]))
    ]
    if fitting and d.chance(0.55):
        return d.rng.choice(fitting)
    kept = shape[d.rng.randint(0, len(shape)) if d.chance(0.3) else 0 :]
    return d.new([n if d.chance(0.8) else 1 for n in kept], dtype)


def _operand(d, x):
    if d[x].dim() and d.chance(0.05):
        return f"{x}.shape[{_axis(d, x)}]"
    return _number(d) if d.chance(0.3) else _partner(d, x)


def _mask(d, x):
    if d.chance(0.5):
        return _partner(d, x, torch.bool)
    return f"({x} {d.one_of('>', '<=', '==', '!=')} {_operand(d, x)})"


def _part(d, x):
    """A subscript."""
    axis = _axis(d, x)
    start = d.rng.randrange(max(d[x].shape[axis], 1))
    stop = d.one_of("", "", -1, start + d.extent(40))
    sliced = f"{start // 2}:{stop}:{d.one_of(1, 1, 2, 3)}"
    return f"[{':, ' * axis}{d.one_of(sliced, sliced, sliced, start, -1)}]"


def unary(d, x):
    return d.one_of(
        f"{x}.{d.rng.choice(_EXACT.split())}()",
        f"{x}.{d.rng.choice(_EXACT.split())}()",
        f"{x}.{d.rng.choice(_FUNCTIONS.split())}()",
        f"{x}.{d.rng.choice(_FUNCTIONS.split())}()",
        f"F.{d.rng.choice(_ACTIVATIONS.split())}({x})",
        d.one_of(
            f"{x} ** {d.one_of(2, 3, 0.5, -1, 0, 1.7, -2, 5)}",
            f"{x}.clamp({d.one_of(-1, 0, -0.3, None)}, {d.one_of(1, 2.5, 100)})",
            f"F.gelu({x}, approximate='tanh')",
            f"2 ** {x}",
        ),
    )


def cast(d, x):
    return f"{x}.to({d.rng.choice(DTYPES)})"


def arithmetic(d, x):
    sign = d.one_of(*"++--***//", "//", "%", "<", ">=", "==", "!=")
    sign = d.one_of("&", "|", "^", "<<", ">>") if d.chance(0.15) else sign
    pair = x, _operand(d, x)
    return f" {sign} ".join(pair if d.chance(0.7) else pair[::-1])


def binary(d, x):
    name = d.rng.choice(_BINARY.split())
    extra = {"add": f", alpha={d.one_of(2, -3, 0.3)}", "div": ", rounding_mode='trunc'"}
    return f"torch.{name}({x}, {_partner(d, x)}{extra.get(name, '')})"


def ternary(d, x):
    kind = d.rng.randrange(6)
    if kind < 3:
        return f"torch.where({_mask(d, x)}, {x}, {_operand(d, x)})"
    if kind < 5:
        return f"{x}.masked_fill({_mask(d, x)}, {d.one_of('-inf', _number(d))})"
    others = ", ".join(_partner(d, x, d[x].dtype) for _ in range(2))
    return f"torch.{d.one_of('lerp', 'addcmul', 'clamp')}({x}, {others})"


def reduction(d, x):
    keep = d.chance(0.6)
    along, across = (f"{axes}, keepdim={keep}" for axes in (_axis(d, x), _axes(d, x)))
    reduced = d.one_of(
        f"{x}.{d.one_of('sum', 'mean')}({across})",
        f"{x}.{d.one_of('sum', 'amax', 'amin')}({across})",
        f"{x}.{d.one_of('var', 'std', 'logsumexp', 'any', 'all', 'nansum')}({across})",
        f"{x}.{d.one_of('argmax', 'argmin', 'argmax', 'prod')}({along})",
        f"{x}.{d.one_of('max', 'min')}({along})[{d.one_of(0, 1)}]",
        f"{x}.{d.one_of('sum', 'mean', 'max', 'min', 'argmax', 'any', 'count_nonzero')}()",
        d.one_of(
            f"{x}.{d.one_of('sum', 'mean')}({across}, dtype={d.rng.choice(DTYPES)})",
            f"torch.linalg.vector_norm({x}, {d.one_of(1, 2, 2, 'inf')}, {across})",
            f"torch.var_mean({x}, {across}, correction=0)[{d.one_of(0, 1)}]",
        ),
    )
    return f"{x} {d.one_of(*'--*+')} {reduced}" if keep and d.chance(0.4) else reduced


def scan(d, x):
    kind, axis = d.rng.randrange(6), _axis(d, x)
    if kind == 0:
        return f"{x}.sort(dim={axis}, descending={d.one_of(False, True)}, stable=True).values"
    if kind == 1:
        return f"{x}.{d.one_of(f'cummax({axis})', f'cummin({axis})', f'topk(2, {axis})')}.values"
    return f"{x}.{d.one_of('cumsum', 'cumsum', 'cumsum', 'cumprod')}({axis})"


def normalisation(d, x):
    axis, kind, dtype = _axis(d, x), d.rng.randrange(8), d[x].dtype
    if kind < 4:
        return f"{x}.{d.one_of('softmax', 'softmax', 'log_softmax')}({axis})"
    if kind < 6:
        weight = d.new(d[x].shape[axis:], dtype) if d.chance(0.5) else None
        return f"F.{d.one_of('layer', 'layer', 'rms')}_norm({x}, {x}.shape[{axis}:], {weight})"
    if kind == 6:
        return f"F.group_norm({x}, {d.one_of(1, 2, 3, 4)})"
    # Eager folds the mean into the bias, so an infinite weight gives NaN there.
    weight = d.new([d[x].shape[1]], dtype, values="plain")
    return f"F.batch_norm({x}, None, None, {weight}, training=True)"


def view(d, x):
    axis, other, rank = _axis(d, x), _axis(d, x), d[x].dim()
    return d.one_of(
        f"{x}.transpose({axis}, {other})",
        f"{x}.permute({d.rng.sample(range(rank), rank)})",
        f"{x}.flatten({min(axis, other)}, {max(axis, other)})",
        f"{x}.unflatten({axis}, (-1, {d.one_of(2, 3, 4, 8)}))",
        f"{x}.reshape(-1, {x}.shape[{axis}])",
        f"{x}{_part(d, x)}",
        f"{x}{_part(d, x)}",
        f"{x}.unsqueeze({axis}).expand({_with([-1] * (rank + 1), axis, d.extent(9))})",
        f"{x}.diagonal({d.one_of(0, 1, -2)}, {axis}, {other})",
        f"{x}.unfold({axis}, {d.one_of(1, 2, 3, 5)}, {d.one_of(1, 2, 3)})",
        f"{x}.chunk({d.one_of(2, 3)}, {axis})[{d.one_of(0, 1, -1)}]",
        f"{x}.squeeze({axis})",
    )


def rearrangement(d, x):
    axis = _axis(d, x)
    before = ":, " * axis
    return d.one_of(
        f"{x}.transpose({axis}, -1).contiguous()",
        f"{x}.contiguous(memory_format=torch.channels_last)",
        f"{x}.flip({_axes(d, x)})",
        f"{x}.roll({d.rng.randint(-9, 40)}, {axis})",
        f"{x}.repeat_interleave({d.one_of(2, 3)}, {axis})",
        f"{x}.repeat({_with([1] * d[x].dim(), axis, d.one_of(2, 3))})",
        f"{x}.{d.one_of('tril', 'triu')}({d.one_of(0, 1, -2)})",
        f"{x}[{before}1:] {d.one_of(*'-+*')} {x}[{before}:-1]",
        f"{x} + torch.arange({x}.shape[-1], dtype={d.rng.choice(DTYPES)})",
        f"torch.full_like({x}, {d.rng.choice(_NUMBERS)})",
    )


def joining(d, x):
    axis, kind = _axis(d, x), d.rng.randrange(6)
    if kind < 2:
        widths = [d.rng.randint(-1, 9) for _ in range(2 * min(d[x].dim() - axis, 2))]
        return f"F.pad({x}, {widths}, value={d.one_of(0, 0, 1, '-inf')})"
    if kind == 2:
        return f"F.pad({x}, [1, 2], mode='{d.one_of('reflect', 'replicate', 'circular')}')"
    if kind == 3:
        return f"torch.stack([{x}, {_partner(d, x)}.expand_as({x})], {d.one_of(axis, -1)})"
    other = d.new(_with(d[x].shape, axis, d.extent(40)))
    pieces = d.one_of([other, x], [x, other, x], [other, x, f"{other} * 2"])
    return f"torch.cat([{', '.join(pieces)}], {axis})"


def gather(d, x):
    axis, kind, count = _axis(d, x), d.rng.randrange(6), d.extent(70)
    shape = d[x].shape
    if kind == 0:
        index = d.indices([count], shape[axis], dtype=d.one_of(torch.int32, torch.int64))
        return f"{x}.index_select({axis}, {index})"
    if kind == 1:
        return f"{x}.gather({axis}, {d.indices(_with(shape, axis, count), shape[axis])})"
    if kind == 2:
        return f"{x}.gather({axis}, {_partner(d, x)}.expand_as({x}).argmax({axis}, keepdim=True))"
    if kind == 3:
        return f"F.embedding({d.indices([d.extent(9), count], shape[0])}, {x})"
    indices = [d.indices([count], n, "signed index") for n in shape[axis : axis + kind - 3]]
    return f"{x}[{':, ' * axis}{', '.join(indices)}]"


def scatter(d, x):
    axis, kind, shape = _axis(d, x), d.rng.randrange(7), d[x].shape
    count = d.rng.randint(1, shape[axis]) if kind == 0 else d.extent(70)
    taken, suffix = _with(shape, axis, count), d.one_of("", "", "_")
    values = "distinct" if kind == 0 else "index"
    index = d.indices(taken if kind > 3 else [count], shape[axis], values)
    source = d.one_of(2, -1) if kind in (2, 6) else d.new(taken, d[x].dtype)
    name = _SCATTERS.split()[kind] + suffix
    if kind == 3:
        return f"{x}.movedim({axis}, 0).{name}([{index}], {source}.movedim({axis}, 0), True)"
    how = f", '{d.one_of('sum', 'amax', 'amin')}', include_self={d.chance(0.7)}" * (kind == 5)
    return f"{x}.{name}({axis}, {index}, {source}{how})"


def mutation(d, x):
    x = d.one_of("x0", d.rng.choice(d.values), x, x)
    if d.chance(0.15):
        return f"{x}[{_mask(d, x)}] = {_number(d)}"
    part = f"{x}{_part(d, x)}" if d.chance(0.5) else x
    d.scope[part] = eval(part, d.scope)
    if part != x and d.chance(0.5):
        return f"{part} = {d.one_of(_operand(d, part), f'{part}.flip(0)', f'{part} * 2')}"
    kind = d.rng.randrange(8)
    if kind < 4:
        return f"{part}.{d.one_of('add_', 'mul_', 'sub_', 'div_', 'copy_')}({_operand(d, part)})"
    if kind == 4:
        return f"{part}.masked_fill_({_mask(d, part)}, {_number(d)})"
    method = d.one_of("relu_()", "neg_()", "zero_()", "fill_(3)", "clamp_(-1, 1)", "tanh_()",
                      "floor_()", "cumsum_(-1)", "tril_()")  # fmt: skip
    return f"{part}.{method}"


def feedback(d, x):
    """An input takes values from other places in itself, which must all be the old ones."""
    axis, source = _axis(d, "x0"), x if d[x].shape == d["x0"].shape else "x0"
    moved = d.one_of(
        f"{source}.flip({axis})",
        f"{source}.roll({d.one_of(1, -1, 9)}, {axis})",
        f"{source}.amax({axis}, keepdim=True)",
        f"{source}.narrow({axis}, 0, 1).clone()",
        f"{source}.cumsum({axis})",
    )
    return f"x0.{d.one_of('add_', 'mul_', 'copy_')}({moved})"


def contraction(d, x):
    shape, dtype, width, kind = d[x].shape, d[x].dtype, d.extent(), d.rng.randrange(7)
    if math.prod(shape) * max(width, *shape[-2:-1], 1) > 2e7:
        raise Unsuitable("too large")
    if kind < 2:
        bias = d.new([width], dtype) if d.chance(0.6) else None
        return f"F.linear({x}, {d.new([width, shape[-1]], dtype)}, {bias})"
    if kind == 2:
        return f"{x} @ {d.new([*shape[:-2], shape[-1], width], dtype)}"
    if kind == 3:
        return f"{d.new([width, shape[-2]], dtype)} @ {x}"
    if kind == 4:
        return f"{x} @ {d.new([shape[-1]], dtype)}"
    if kind == 5:
        return f"torch.einsum('i...j,jk->k...i', {x}, {d.new([shape[-1], width], dtype)})"
    return f"{x} @ {x}.mT"


def attention(d, x):
    *batch, queries, depth = d[x].shape
    keys = d.extent(130)
    if math.prod(d[x].shape[:-1]) * keys > 1e6:
        raise Unsuitable("too large")
    k, v = (d.new([*batch, keys, depth], d[x].dtype, values="plain") for _ in range(2))
    mask = d.one_of("", "is_causal=True", torch.bool, d[x].dtype)
    mask = mask if isinstance(mask, str) else d.new([queries, keys], mask, requires_grad=False)
    return f"F.scaled_dot_product_attention({x}, {k}, {v}, {mask})"


def convolution(d, x):
    shape, rank = d[x].shape, d[x].dim() - 2
    window, stride, kind = d.one_of(1, 2, 3, 3, 5), d.one_of(1, 1, 2, 3), d.rng.randrange(10)
    if rank not in (1, 2) or math.prod(shape) > 50_000:
        raise Unsuitable("no image")
    if kind < 3:
        settings = f"{window}, {stride}, {window // 2}, ceil_mode={d.chance(0.3)}"
        return f"F.{d.one_of('max', 'avg')}_pool{rank}d({x}, {settings})"
    if kind == 3:
        return d.one_of(
            f"F.adaptive_avg_pool{rank}d({x}, {window})",
            f"F.interpolate({x}, scale_factor=2)",
        )
    groups = d.one_of(*(g for g in (1, 1, 1, 2, shape[1]) if g and shape[1] % g == 0))
    weight = [groups * d.extent(17), shape[1] // groups, *[window] * rank]
    # Whether padding times an infinite weight is NaN depends on the library that eager picks.
    weights = d.new(weight, d[x].dtype, values=d.one_of("plain", "whole"))
    bias = d.new(weight[:1], d[x].dtype) if d.chance(0.4) else None
    settings = f"{stride}, {d.rng.randint(0, 2)}, {d.one_of(1, 1, 2)}, {groups}"
    return f"F.conv{rank}d({x}, {weights}, {bias}, {settings})"


STEPS = (
    *[unary, arithmetic, reduction, view] * 5,
    *[mutation] * 4,
    *[cast, contraction] * 3,
    *[binary, ternary, normalisation, rearrangement, joining, gather, scatter, convolution] * 2,
    *[feedback, scan, attention],
)
