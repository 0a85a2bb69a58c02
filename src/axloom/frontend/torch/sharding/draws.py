"""Random operations that start from the same state of the generator give the same numbers.

A checkpoint relies on that: it restores the generator, and runs its dropout again. Traced
operations never touch the generator, so here its seed counts them instead.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx import traceback as fx_traceback
from torch.utils._python_dispatch import TorchDispatchMode

from axloom.errors import ShardingError
from axloom.frontend.torch.operators.seeds import SEED

_MARK = "axloom_draw"
_START = 0x5EED_0FF_5EED_0FF
"""No seed that a user would choose."""
_WITHOUT_DROPOUT = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


class _Draw(NamedTuple):
    state: int
    number: int
    is_recomputed: bool


def is_random(operator: Any) -> bool:
    tags = getattr(operator, "tags", ())
    return torch.Tag.nondeterministic_seeded in tags and operator is not _WITHOUT_DROPOUT


@contextlib.contextmanager
def marking_draws() -> Iterator[None]:
    """The generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_START)
        with _Marker() as marker:
            yield
        marker.state()


def merge_repeated_draws(module: GraphModule) -> None:
    earlier: dict[Hashable, Node] = {}
    parts: Counter[int] = Counter()
    for node in list(module.graph.nodes):
        draw = node.meta.get("custom", {}).get(_MARK)
        if draw is None or not is_random(node.target):
            continue
        parts[draw.number] += 1  # One operation may take several seeds.
        first = earlier.setdefault((draw.state, parts[draw.number], node.target), node)
        if first is not node:
            # Anything but a seed has operands, which only a recomputation is known to repeat.
            if node.target is not SEED and not draw.is_recomputed:
                raise ShardingError(
                    f"the call restores the random generator to repeat {node.target}, which a "
                    "sharded call cannot do.\nDraw the numbers once, and keep them."
                )
            node.replace_all_uses_with(first)
            module.graph.erase_node(node)


class _Marker(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws = 0
        self._outer_node = torch._C._current_autograd_node()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(func):
            return func(*args, **kwargs)
        if any(isinstance(x, torch.Generator) for x in itertools.chain(args, kwargs.values())):
            raise ShardingError(
                f"{func} is given a generator, which may differ between the ranks.\nLeave it out, "
                "or draw the numbers outside the model."
            )
        is_recomputed = torch._C._current_autograd_node() is not self._outer_node
        draw = _Draw(self.state(), self._draws, is_recomputed)
        self._draws += 1
        torch.default_generator.manual_seed(draw.state + 1)
        with fx_traceback.annotate({_MARK: draw}):
            return func(*args, **kwargs)

    def state(self) -> int:
        state = torch.default_generator.initial_seed()
        if not _START <= state <= _START + self._draws:
            raise ShardingError(
                "the call seeds the random generator, which a sharded call cannot repeat.\nCall "
                "torch.manual_seed outside the model."
            )
        return state
