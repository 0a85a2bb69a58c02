"""Random numbers as two operators: one draws a seed, and the other is a pure function of it.

    y = rand(n)     =>     y = (random_words(seed(0), n)[0] & 0xFFFFFF) * 2**-24

So random values fuse like any others, do not depend on which thread makes them, and can be
recomputed in the backward pass from a saved seed. Each operator also runs in eager, where
`random_words` gives the same bits as native code.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from axloom.frontend.torch.aten.layouts import IR_DTYPES, is_compiled_for
from axloom.frontend.torch.aten.nodes import calls_of
from axloom.ops import Unsupported, require

aten = torch.ops.aten

Word = TypeVar("Word", bound=Any)
Sampler: TypeAlias = Callable[..., Any]

_ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA

_library = torch.library.Library("axloom", "FRAGMENT")
_library.define(
    "seed(int number, Device device) -> Tensor", tags=[torch.Tag.nondeterministic_seeded]
)
_library.define("random_words(Tensor seed, SymInt[] size, SymInt[] stride) -> (Tensor, Tensor)")
SEED = torch.ops.axloom.seed.default
"""Draws an int64. `number` tells it apart from the other seeds of its graph."""
RANDOM_WORDS = torch.ops.axloom.random_words.default
"""Gives two int32 tensors. Element `n` in row-major order depends on the seed and `n` alone."""


def threefry(
    key: tuple[Word, Word], counter: tuple[Word, Word], rotated: Callable[[Word, int], Word]
) -> tuple[Word, Word]:
    """Threefry-2x32-13, of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".

    It takes only additions, rotations and exclusive ors of uint32, which every vector unit has.
    """
    keys = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    low, high = counter[0] + key[0], counter[1] + key[1]
    for done in range(1, _ROUNDS + 1):
        low = low + high
        high = rotated(high, _ROTATIONS[(done - 1) % 8]) ^ low
        if done % 4 == 0:
            turn = done // 4
            low, high = low + keys[turn % 3], high + (keys[(turn + 1) % 3] + turn)
    return low, high


def seed_nodes(module: GraphModule) -> list[Node]:
    return calls_of(module.graph, SEED)


def number_seeds(module: GraphModule) -> None:
    """Number the seeds in program order, so that values do not depend on whether autograd is on."""
    nodes = seed_nodes(module)
    for number, node in enumerate(nodes):
        node.args = (number, node.meta["val"].device)
        # A seed is saved even inside a checkpoint, so that recomputed values come out the same.
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if nodes:
        module.recompile()


def seed_source(seeds: Sequence[tuple[int, torch.device]]) -> Callable[[], Sequence[torch.Tensor]]:
    """A function that gives one call's seeds, by one draw from each device's generator.

    Each seed is a tensor of its own, so that layers which differ only in their seed share code.
    """
    numbers, devices = [number for number, _ in seeds], [device for _, device in seeds]
    if all(device.type == "cpu" for device in devices):
        offsets = np.array(numbers, np.int64)
        return lambda: (torch.from_numpy(offsets) + _draw(0, torch.device("cpu"))).unbind()
    count, distinct = max(numbers) + 1, tuple(dict.fromkeys(devices))

    def draw() -> list[torch.Tensor]:
        drawn = {d: torch.randint(1 << 62, (count,), device=d).unbind() for d in distinct}
        return [drawn[device][number] for number, device in seeds]

    return draw


def _draw(number: int, device: torch.device) -> torch.Tensor:
    return torch.randint(1 << 62, (), device=device)


def _words_in_eager(
    seed: torch.Tensor, size: Sequence[int], stride: Sequence[int]
) -> tuple[torch.Tensor, ...]:
    def halves(values: Any) -> tuple[Any, Any]:
        return values.astype(np.uint32), (values >> 32).astype(np.uint32)

    key, counter = halves(np.array([seed.item()])), halves(np.arange(math.prod(size)))
    words = threefry(key, counter, lambda word, bits: word << bits | word >> 32 - bits)
    values = (torch.from_numpy(word.view(np.int32)).view(size) for word in words)
    return tuple(map(torch.Tensor.copy_, _blank_words(seed, size, stride), values))


def _blank_words(
    seed: torch.Tensor, size: Sequence[int], stride: Sequence[int]
) -> tuple[torch.Tensor, ...]:
    return tuple(seed.new_empty_strided(size, stride, dtype=torch.int32) for _ in range(2))


def _blank_seed(number: int, device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device=device)


_library.impl("seed", _draw, "CompositeExplicitAutograd")
_library.impl("random_words", _words_in_eager, "CPU")
_library.impl("random_words", _words_in_eager, "CUDA")
torch.library.register_fake(SEED, _blank_seed, lib=_library)
torch.library.register_fake(RANDOM_WORDS, _blank_words, lib=_library)


# A random permutation, as a function of each position alone, so that it needs no sort.
#
# It is the swap-or-not shuffle of Hoang, Morris and Rogaway. Each round pairs `x` with
# `pivot - x`, modulo the length, and a hash of the pair says whether the two change places.

ROUNDS = 48
"""Two positions keep their distance through a round with probability one half."""
LONGEST = 2**31 - 1

_library.define("permutation(Tensor pivots, Tensor salts, SymInt length) -> Tensor")
PERMUTATION = torch.ops.axloom.permutation.default
"""Gives int32 positions. Each round takes a pivot below `length`, and a salt for the hash."""


def after_round(
    position: Any,
    length: Any,
    pivot: Any,
    salt: Any,
    select: Callable[..., Any],
    shift_right: Callable[[Any, int], Any],
) -> Any:
    partner = pivot - position
    partner = select(partner < 0, partner + length, partner)
    mixed = (select(partner < position, position, partner) ^ salt) * 0x7FEB352D
    mixed = (mixed ^ shift_right(mixed, 15)) * 0x2C1B3C6D
    return select(mixed < 0, partner, position)


def _in_eager(pivots: torch.Tensor, salts: torch.Tensor, length: int) -> torch.Tensor:
    positions = torch.arange(length, dtype=torch.int32, device="cpu")
    for key in zip(pivots, salts):
        positions = after_round(positions, length, *key, torch.where, torch.bitwise_right_shift)
    return positions


def _blank(pivots: torch.Tensor, salts: torch.Tensor, length: int) -> torch.Tensor:
    return pivots.new_empty(length)


_library.impl("permutation", _in_eager, "CPU")
torch.library.register_fake(PERMUTATION, _blank, lib=_library)


DISTRIBUTIONS: dict[OpOverload, Callable[..., Any]] = {}
"""PyTorch's random operators as arithmetic on random words. They are applied while tracing, so that
the seeds are in the graph when it is split into its forward and backward passes. A decomposition
that declines leaves the operator to PyTorch, which raises for a bad argument."""


def _samples(*operators: OpOverload) -> Callable[[Sampler], Sampler]:
    def register(sampler: Sampler) -> Sampler:
        def decomposition(*args: Any, generator: object = None, **options: Any) -> Any:
            try:
                require(generator is None, "it has a generator of its own")
                return sampler(*args, **options)
            except Unsupported:
                return NotImplemented

        DISTRIBUTIONS.update(dict.fromkeys(operators, decomposition))
        return sampler

    return register


def _words(like: Tensor) -> tuple[Tensor, Tensor]:
    """Random words with the strides of `empty_like`, which elementwise operations then pass on."""
    is_plain = is_compiled_for(like.device) and like.layout is torch.strided and not like.is_nested
    require(is_plain and like.dtype in IR_DTYPES, "native code cannot write it")
    low, high = RANDOM_WORDS(SEED(0, like.device), like.shape, torch.empty_like(like).stride())
    return low, high


def _fraction(word: Tensor, digits: int = 24) -> Tensor:
    return (word & (1 << digits) - 1).float() * 2.0**-digits


def _unsigned(word: Tensor) -> Tensor:
    return word.long() & 0xFFFFFFFF


def _unit(like: Tensor) -> Tensor:
    """Uniform on [0, 1), in float64 if `like` is, and else in float32."""
    low, high = _words(like)
    if like.dtype is not torch.float64:
        return _fraction(low)
    return (high & (1 << 29) - 1).double() * 2.0**-29 + _fraction(low).double() * 2.0**-53


def _open_unit(like: Tensor) -> Tensor:
    """Uniform on (0, 1), so that its logarithm is neither infinite nor zero."""
    return _unit(like).clamp_min(2.0 ** (-54 if like.dtype is torch.float64 else -25))


def _standard_normal(like: Tensor) -> Tensor:
    """Normal values, by the Box-Muller transform."""
    require(like.is_floating_point(), "it is no float")
    if like.dtype is torch.float64:
        first, second = _unit(like), _unit(like)
    else:
        first, second = map(_fraction, _words(like))
    return ((1 - first).log() * -2).sqrt() * (second * math.tau).cos()


def _happens(like: Tensor, probability: float) -> Tensor:
    require(0 <= probability <= 1, "it is no probability")
    return _words(like)[0] & 0x7FFFFFFF <= round(probability * 2**31) - 1


def _checked(values: Tensor, valid: Tensor) -> Tensor:
    """`values`, after a check that all are `valid`. A failed check is an index out of range."""
    require(values.is_floating_point(), "it is no float")
    position = (~valid).any().long()
    return values * values.new_ones(1).index_select(0, position.view(1)).view(())


@_samples(aten.uniform.default)
def uniform(like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    require(like.is_floating_point(), "it is no float")
    limits = torch.finfo(like.dtype)
    require(limits.min <= low <= high <= limits.max and high - low <= limits.max, "a bad range")
    if (low, high) == (0, 1):
        digits = 1 - round(math.log2(limits.eps))
        return _unit(like) if digits >= 24 else _fraction(_words(like)[0], digits).to(like.dtype)
    values = (_unit(like) * (high - low) + low).to(like.dtype)
    return torch.where(values >= high, low, values)  # Rounding may reach the open end.


@_samples(aten.normal_functional.default)
def normal(like: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    require(std >= 0, "its deviation is negative")
    values = _standard_normal(like)
    return (values if (mean, std) == (0, 1) else values * std + mean).to(like.dtype)


@_samples(aten.normal.float_float)
def new_normal(mean: float, std: float, size: list[int], **options: Any) -> Any:
    return normal(torch.empty(size, **options), mean, std)


@_samples(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal_of_tensors(mean: Tensor | float, std: Tensor | float = 1.0) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    require(len({(each.dtype, each.device) for each in tensors}) == 1, "its operands differ")
    require(isinstance(std, Tensor) or std >= 0, "its deviation is negative")
    like = tensors[0].new_empty(torch.broadcast_shapes(*(each.shape for each in tensors)))
    values = _standard_normal(like) * (_checked(std, std >= 0) if isinstance(std, Tensor) else std)
    return (values + mean).to(like.dtype).contiguous()


@_samples(aten.log_normal.default)
def log_normal(like: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    require(std > 0, "its deviation is not positive")
    return (_standard_normal(like) * std + mean).exp().to(like.dtype)


@_samples(aten.exponential.default)
def exponential(like: Tensor, rate: float = 1.0) -> Tensor:
    require(like.is_floating_point() and rate > 0, "eager refuses it")
    return ((-_open_unit(like)).log1p() / -rate).to(like.dtype)


@_samples(aten.cauchy.default)
def cauchy(like: Tensor, median: float = 0.0, scale: float = 1.0) -> Tensor:
    require(like.is_floating_point() and scale > 0, "eager refuses it")
    return (((_open_unit(like) - 0.5) * math.pi).tan() * scale + median).to(like.dtype)


@_samples(aten.geometric.default)
def geometric(like: Tensor, probability: float) -> Tensor:
    require(0 < probability < 1 and like.dtype is not torch.bool, "eager refuses it")
    unit = _open_unit(torch.empty_like(like, dtype=torch.float64))
    return (unit.log() / math.log1p(-probability)).ceil().to(like.dtype)


@_samples(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli(like: Tensor, probability: Tensor | float) -> Tensor:
    if not isinstance(probability, Tensor):
        return _happens(like, probability).to(like.dtype)
    require(probability.device == like.device, "its operands differ")
    unit = _unit(torch.empty_like(like, dtype=probability.dtype))
    valid = (probability >= 0) & (probability <= 1)
    return (unit < _checked(probability, valid).to(unit.dtype).expand_as(like)).to(like.dtype)


@_samples(aten.bernoulli.default)
def new_bernoulli(probability: Tensor) -> Any:
    return bernoulli(probability.new_empty(probability.shape), probability)


@_samples(aten.native_dropout.default)
def dropout(x: Tensor, probability: float, train: bool | None) -> tuple[Tensor, Tensor]:
    require(x.is_floating_point() and x.numel() != 0, "eager treats it in its own way")
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _happens(x, 1 - probability)
    return x * kept * (0 if probability == 1 else 1 / (1 - probability)), kept


@_samples(aten.rrelu_with_noise_functional.default)
def random_relu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: object = None,
) -> tuple[Tensor, Tensor]:
    require(generator is None and x.is_floating_point(), "it is left to PyTorch")
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2).contiguous(), noise.clone()
    slopes = torch.where(x <= 0, uniform(x, lower, upper), 1).contiguous()
    return (x * slopes).contiguous(), slopes


def _integers(like: Tensor, low: int, high: int) -> Tensor:
    require(like.dtype in IR_DTYPES, "native code cannot write it")
    count, dtype = high - low, IR_DTYPES[like.dtype]
    exact = round(2 / torch.finfo(like.dtype).eps) if dtype.is_float else math.inf
    least, most = max(dtype.lowest, -exact), min(dtype.highest, exact)
    require(int(least) <= low < high <= int(most) + 1 and count < 2**63, "a bad range")
    lower, upper = map(_unsigned, _words(like))
    if count < 2**31:  # The top of a 64-bit fraction times `count`, which needs no division.
        values = upper * count + (lower * count >> 32) >> 32
    else:
        values = ((upper & 0x7FFFFFFF) << 32 | lower) % count
    return (values + low).to(like.dtype)


@_samples(aten.randint.default, aten.randint.low)
def new_integers(*args: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    low, high, size = (0, *args)[-3:]
    return _integers(torch.empty(size, dtype=dtype or torch.int64, **options), low, high)


@_samples(aten.randint_like.default, aten.randint_like.low_dtype)
def integers_like(x: Tensor, *bounds: int, **options: Any) -> Tensor:
    return _integers(torch.empty_like(x, **options), *(0, *bounds)[-2:])


@_samples(aten.randperm.default)
def permutation(length: int, dtype: torch.dtype | None = None, **options: Any) -> Any:
    like = torch.empty(ROUNDS, dtype=dtype or torch.int64, **options)
    require(like.dtype in IR_DTYPES and like.dtype is not torch.bool, "eager refuses it")
    require(like.is_cpu, "a GPU sorts quicker than it runs this many rounds")
    is_float = like.is_floating_point()
    most = 2 / torch.finfo(like.dtype).eps if is_float else torch.iinfo(like.dtype).max
    require(0 <= length <= min(int(most) + 1, LONGEST), "its positions may not fit")
    fractions, salts = _words(like)
    pivots = (_unsigned(fractions) * length >> 32).int()
    return PERMUTATION(pivots, salts, length).to(like.dtype)


def _filling(blank: Callable[..., Tensor], sampler: Sampler, model: Any, **options: Any) -> Any:
    return sampler(blank(model, **options))


_samples(aten.rand.default)(functools.partial(_filling, torch.empty, uniform))
_samples(aten.randn.default)(functools.partial(_filling, torch.empty, normal))
_samples(aten.rand_like.default)(functools.partial(_filling, torch.empty_like, uniform))
_samples(aten.randn_like.default)(functools.partial(_filling, torch.empty_like, normal))
